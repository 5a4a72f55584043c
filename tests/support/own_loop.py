"""`examples/own_loop.py`, and the run of `train` that it must equal."""

import runpy
from pathlib import Path

import torch
import yaml

from pulse_train import TrainConfig, train
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.runs import column, exported, spelt_out

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loop.py"
#: Fewer than a step of the example has, so each step is an epoch. Its two calls are uneven.
RECORDS = random_dialogues(21)


def without_data(tiny):
    """The settings of `tiny` for a `Trainer`, with room for every record."""
    settings = {key: value for key, value in tiny.items() if "data_path" not in key}
    return settings | {"seq_length": 256, "train_iters": 3, "global_batch_size": len(RECORDS)}


def example_arguments(folder, tiny, **layout):
    config = spelt_out(without_data(tiny) | layout) | {"save": str(folder / "run")}
    (folder / "train.yaml").write_text(yaml.safe_dump(config))
    data = write_jsonl(folder / "data.jsonl", RECORDS)
    return str(folder / "train.yaml"), str(data), str(folder / "model")


def run_example(*arguments):
    runpy.run_path(str(EXAMPLE))["main"](*arguments)


def built_in_run(folder, tiny):
    train(TrainConfig(**without_data(tiny), save=folder), train_data=RECORDS)
    return folder


def assert_equals_built_in(folder, built_in):
    for key in ("loss", "grad_norm", "lr", "supervised_tokens"):
        ours, theirs = column(folder / "run", key)[:3], column(built_in, key)
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    weights = exported(built_in / "model")
    torch.testing.assert_close(exported(folder / "model"), weights, atol=1e-5, rtol=1e-5)
