"""What users stored with a release opens whole, and its commands compute what they did."""

import shutil

import pytest

from pulse_train import UserError
from pulse_train.data.store.token_store import TokenStore
from tests.compatibility.releases import (
    assert_keeps,
    assert_weights,
    contents,
    each_release,
    json_lines,
    logs,
    pulse_train,
    read_json,
)

pytestmark = each_release


def assert_trains_as_recorded(stored, case):
    pulse_train(stored, case["command"], case["ranks"])
    assert_keeps(case["logs"], logs(stored / "out"))


def stores_in(folder):
    """Each token store's files, and when they were written."""
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/*")}


def test_checkpoints_export_bit_for_bit(stored, cases):
    for output, case in cases["export"].items():
        pulse_train(stored, case["command"])
        found = contents(stored / output)
        # The release wrote a class that transformers 4 does not know. This is its other name.
        recorded = case["contents"]["tokenizer_config.json"]
        if recorded["tokenizer_class"] == "TokenizersBackend":
            recorded["tokenizer_class"] = "PreTrainedTokenizerFast"
        if "adapter_config.json" in found:
            # An adapter's card now also says how vLLM serves it.
            case["contents"].pop("README.md", None)
        assert_keeps(case["contents"], found)
        for name in filter(lambda name: name.endswith(".safetensors"), found):
            assert found[name] == case["contents"][name]


@pytest.mark.parametrize("name", ["merged-lora", "merged-qlora"])
def test_an_adapter_merges_into_the_same_model(release, stored, cases, name):
    pulse_train(stored, cases["merge"][name])
    assert_weights(stored / name, release / "weights" / f"{name}.safetensors")


def test_an_adapter_is_scored_on_the_quantized_base_that_its_note_names(stored, cases):
    case = cases["eval"]
    assert_keeps(case["scores"], json_lines(pulse_train(stored, case["command"])))


def test_an_adapters_note_still_tells_another_base_from_its_own(stored, cases):
    pulse_train(stored, "export full --output other")
    with pytest.raises(UserError, match="trained on"):
        pulse_train(stored, f"{cases['merge']['merged-qlora']} --model other")


@pytest.mark.parametrize("name", ["prepared", "prepared-chat"])
def test_a_prepared_folder_trains_without_its_sources(stored, cases, name):
    shutil.rmtree(stored / "data")
    assert_trains_as_recorded(stored, cases["train"][name])


def test_preparing_again_into_a_prepared_folder_leaves_it_whole(stored, cases):
    """As when one shard of a job array is run again after an upgrade."""
    pulse_train(stored, cases["prepare"]["prepared"][-1])
    assert_trains_as_recorded(stored, cases["train"]["prepared"])


def test_a_run_on_the_token_cache_gets_the_same_samples(stored, cases):
    assert_trains_as_recorded(stored, cases["train"]["cache"])


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        ("--data-cache-path cache/pulse-train", {}),
        ("", {"PULSE_TRAIN_CACHE": "cache/pulse-train"}),
        ("", {"PULSE_TRAIN_CACHE": "", "XDG_CACHE_HOME": "cache"}),
    ],
    ids=["flag", "PULSE_TRAIN_CACHE", "XDG_CACHE_HOME"],
)
def test_the_cache_is_where_it_was_and_its_stores_stay_whole(stored, flags, environment):
    cache = stored / "cache/pulse-train"
    before = stores_in(cache)
    pulse_train(
        stored, f"data inspect --model base --data-path data/a.jsonl {flags}", **environment
    )
    # A new release tokenizes once more, because it may have corrected how a record is read.
    assert stores_in(cache).items() > before.items()
    for folder in {path.parent for path in before}:
        TokenStore(folder).verify()


def test_the_inspect_report_has_all_that_it_had(stored, cases):
    (stored / "now.json").write_text(pulse_train(stored, cases["inspect"]))
    assert_keeps(read_json(stored / "inspect.json"), read_json(stored / "now.json"))


@pytest.mark.parametrize("name", ["one source", "another seed", "mixture", "split"])
def test_a_seed_gives_each_step_the_same_samples(stored, cases, name):
    assert_trains_as_recorded(stored, cases["train"][name])


@pytest.mark.parametrize("name", ["tp2 pp2", "defaults"])
def test_a_new_run_has_the_same_loss_curves(stored, cases, name):
    case = cases["train"][name]
    if "--lr " not in case["command"]:
        # The changelog's upgrade step: the default rate now depends on the method.
        case["command"] += " --lr 2e-5"
    assert_trains_as_recorded(stored, case)
