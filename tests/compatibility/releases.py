"""The folders in `recorded/`, and running commands in a copy of what a release stored.

A release's folder has `stored/`, as a user would have left it; `cases.json`, with commands and what
the release made of `stored/` under each; `weights/`, the models that those ended with; and
`surface.json`. `record.py` writes all four. They are never edited.
"""

import contextlib
import hashlib
import io
import json
import os
import shlex
from pathlib import Path

import pytest
import torch
from safetensors import deserialize
from safetensors.torch import load_file

from pulse_train.cli import dispatch
from tests.support.ranks import on_ranks

RECORDED = Path(__file__).parent / "recorded"
RELEASES = sorted(path.parent for path in RECORDED.glob("*/cases.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def each_run(kind):
    """Parametrize over each release and the `name` of each of its cases of this `kind`."""
    runs = [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in json.loads((release / "cases.json").read_text()).get(kind, {})
    ]
    return pytest.mark.parametrize(("release", "name"), runs)


#: The release ran on one processor, and the tests run on many.
TOLERANCE = 1e-5
#: Losses round less than gradient norms and weights do, and are held to this.
LOSS_TOLERANCE = 1e-6
LOGS = ("metrics.jsonl", "eval.jsonl")
#: Their values depend on the machine or on how a step is arranged, and are free to change.
UNPINNED = ("step_time_s", "tflops", "computed_tokens")


def pulse_train(folder, command, ranks=1, **environment):
    """What `pulse-train COMMAND` prints in `folder`. Forked ranks spare each call the imports."""
    environment = {"PULSE_TRAIN_CACHE": "scratch-cache"} | environment
    return on_ranks(ranks, _dispatch, folder, shlex.split(command), ranks, environment)[0]


def _dispatch(folder, words, ranks, environment):
    os.chdir(folder)
    os.environ.update(environment)
    if ranks == 1:
        # With it, `eval` would hand its scores to a parent, and print nothing.
        os.environ.pop("PULSE_TRAIN_WORKSPACE", None)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        dispatch(words)
    return printed.getvalue()


def read_json(path):
    return json.loads(path.read_text())


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def logs(run):
    """The lines of a run's logs, with `...` for each value that is not pinned."""
    return {
        name: [
            line | {key: "..." for key in UNPINNED if key in line}
            for line in json_lines((run / name).read_text())
        ]
        for name in LOGS
    }


def assert_weights(folder, expected):
    (file,) = folder.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), load_file(expected), atol=TOLERANCE, rtol=TOLERANCE)


def contents(folder):
    """What an exported folder holds: each tensor's type, shape and bits, and each other file."""
    found = {}
    for path in sorted(folder.iterdir()):
        data = path.read_bytes()
        if path.suffix == ".safetensors":
            found[path.name] = {
                name: f"{tensor['dtype']} {tensor['shape']} {_digest(tensor['data'])}"
                for name, tensor in sorted(deserialize(data))
            }
        elif path.suffix == ".json" and path.name != "tokenizer.json":
            found[path.name] = json.loads(data)
        else:
            found[path.name] = _digest(data)
    return found


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def differences(old, new, place=""):
    """Whatever of the JSON value `old` is missing or different in `new`. Objects may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from differences(value, new[key], f"{place}/{key}")
            else:
                yield f"{place}/{key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place}/{number}")
    elif not _agrees(old, new, LOSS_TOLERANCE if place.endswith("/loss") else TOLERANCE):
        yield f"{place} was {old!r} and is {new!r}"


def _agrees(old, new, tolerance):
    if type(old) is float:
        return new == pytest.approx(old, rel=tolerance, abs=tolerance)
    return new == old


def assert_keeps(old, new):
    lost = list(differences(old, new))
    assert not lost, "\n".join(lost)
