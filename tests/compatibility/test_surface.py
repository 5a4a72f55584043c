"""Programs that were written against a release keep working: the public surface only grows."""

import json
import math
import shutil

import pytest

from pulse_train import UserError
from pulse_train.cli import dispatch
from tests.compatibility.releases import (
    RELEASES,
    assert_keeps,
    each_release,
    json_lines,
    pulse_train,
    read_json,
)
from tests.compatibility.surface import packed, surface

pytestmark = each_release

#: The changelog has the upgrade step for each of these options.
REMOVED = {"compatible_with"}


@pytest.fixture(scope="module")
def now(tmp_path_factory):
    folder = tmp_path_factory.mktemp("surface") / "stored"
    return surface(shutil.copytree(RELEASES[0] / "stored", folder))


@pytest.fixture
def then(release):
    return read_json(release / "surface.json")


def broken_options(old, new):
    for name, option in old.items():
        if name in REMOVED:
            continue
        if name == "lr":
            # The changelog has this change: the default rate now depends on the method.
            option = option | {"default": None}
        if name == "overlong":
            # And this one: by default, no reply is trained without its prompt.
            option = option | {"default": "auto"}
        if name == "compare_with":
            # And this one: it takes several models, and still one.
            option = option | {"many": True}
        if name not in new:
            yield f"{name} is gone"
        else:
            yield from (f"{name}: {fault}" for fault in broken_option(option, new[name]))
    yield from (f"{n} is new and required" for n in new.keys() - old if "default" not in new[n])


def broken_option(old, new):
    for key in ("default", "nullable", "positional"):
        if key in old and (key not in new or new[key] != old[key]):
            yield f"{key} was {old[key]!r} and is {new.get(key, 'gone')!r}"
    for key in ("type", "many"):
        if old.get(key) != new.get(key):
            yield f"{key} was {old.get(key)} and is {new.get(key)}"
    if lost := set(old.get("aliases", ())) - set(new.get("aliases", ())):
        yield f"the aliases {lost} are gone"
    if "choices" in new and (lost := set(old.get("choices", ["any"])) - set(new["choices"])):
        yield f"the choices {lost} are gone"
    (old_low, old_high), (low, high) = limits(old), limits(new)
    if low > old_low or high < old_high:
        yield "its range is narrower"


def limits(option):
    """The least and the greatest value that it takes."""
    above = math.nextafter(option.get("above", -math.inf), math.inf)
    below = math.nextafter(option.get("below", math.inf), -math.inf)
    return max(option.get("minimum", above), above), min(option.get("maximum", below), below)


def broken_parameters(old, new):
    # No caller spells the name of `*args` or `**kwargs`.
    old, new = (
        [each | {"name": each["kind"]} if "VAR_" in each["kind"] else each for each in parameters]
        for parameters in (old, new)
    )
    by_name = {each["name"]: each for each in new}
    for place, was in enumerate(old):
        name, found = was["name"], by_name.get(was["name"])
        if found is None:
            yield f"{name} is gone"
            continue
        if found["kind"] not in (was["kind"], "POSITIONAL_OR_KEYWORD"):
            yield f"{name} has become {found['kind']}"
        if was["kind"].startswith("POSITIONAL") and new.index(found) != place:
            yield f"{name} has moved"
        if "default" in was and found.get("default", ...) != was["default"]:
            yield f"{name} has lost its default of {was['default']!r}"
    for name in by_name.keys() - {each["name"] for each in old}:
        if "default" not in by_name[name] and not by_name[name]["kind"].startswith("VAR_"):
            yield f"{name} is new and required"


def broken_names(old, new):
    return [f"{name} is gone" for name in old if name not in new]


CHECKS = {
    "options": broken_options,
    "parameters": broken_parameters,
    "forward": broken_parameters,
    "attributes": broken_names,
    "bases": broken_names,
}


@pytest.mark.parametrize("part", ["python", "megatron"])
def test_every_name_takes_the_calls_that_it_took(then, now, part):
    assert broken_names(then[part], now[part]) == []
    # The changelog has this change: by default, no reply is trained without its prompt.
    for parameter in then["python"]["packing_map"]["parameters"]:
        if parameter["name"] == "overlong":
            parameter["default"] = "auto"
    faults = [
        f"{name}: {fault}"
        for name, aspects in then[part].items()
        for aspect, old in aspects.items()
        for fault in CHECKS[aspect](old, now[part][name][aspect])
    ]
    assert faults == []


def test_every_command_keeps_its_options_and_their_defaults(then, now):
    assert broken_names(then["commands"], now["commands"]) == []
    faults = [
        f"{command}: {fault}"
        for command, options in then["commands"].items()
        for fault in broken_options(options, now["commands"][command])
    ]
    assert faults == []


def spellings(name, option):
    names = [name, *option.get("aliases", ())]
    return names + [f"no_{each}" for each in names if option["type"] == "bool"]


def test_every_flag_parses_with_dashes_and_with_underscores(then):
    for command, options in then["commands"].items():
        words = command.split()
        for name, option in options.items():
            value = [] if option["type"] == "bool" else ["1"]
            no_flag = option.get("positional") or name in REMOVED
            for spelling in [] if no_flag else spellings(name, option):
                words += [f"--{spelling}", *value, f"--{spelling.replace('_', '-')}", *value]
        # The first unknown flag is reported, and nothing runs.
        with pytest.raises(UserError, match="Unknown flag --the-last-one"):
            dispatch([*words, "--the-last-one"])


def test_every_config_key_is_read(then, tmp_path):
    file = tmp_path / "config.yaml"
    for command, options in then["commands"].items():
        if command == "convert-config":
            continue  # It takes no config of its own.
        keys = {name: spellings(name, option) for name, option in options.items()}
        # A file sets an option once, so the nth file has each option's nth spelling.
        for nth in range(max(map(len, keys.values()))):
            values = {
                names[nth]: options[name].get("default", 1)
                for name, names in keys.items()
                if nth < len(names)
            }
            lines = [f"{key}: {json.dumps(value)}\n" for key, value in values.items()]
            file.write_text("".join(lines) + "the_last_one: 1\n")
            with pytest.raises(UserError, match="unknown key the_last_one"):
                dispatch([*command.split(), "--config", str(file)])


def test_a_megatron_script_finds_the_same_arguments_groups_and_tokenizer(then, now):
    # Without --lr, a script now gets the usual rate for full tuning: 0.04 over the width, 16.
    then["script"]["args"]["lr"] = 3e-3
    then["script"]["args"]["overlong"] = "auto"
    for name in REMOVED:
        then["script"]["args"].pop(name, None)
    assert_keeps(then["script"], now["script"])


def test_packing_map_gives_the_same_rows(stored, cases):
    assert_keeps(cases["packing_map"], packed(stored))


@pytest.mark.parametrize(
    ("variable", "values"),
    [
        ("PULSE_TRAIN_KERNELS", ["auto", "torch"]),
        ("PULSE_TRAIN_MATMUL", ["auto", "blas", "onednn"]),
    ],
    ids=["kernels", "matmul"],
)
def test_an_environment_variable_is_read_and_keeps_its_values(stored, cases, variable, values):
    command, scores = cases["eval"]["command"], cases["eval"]["scores"]
    for value in values:
        assert_keeps(scores, json_lines(pulse_train(stored, command, **{variable: value})))
    with pytest.raises(UserError, match=variable):
        pulse_train(stored, command, **{variable: "nonsense"})
