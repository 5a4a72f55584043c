import math
import random

import pytest
import torch
from transformers import get_scheduler

from pulse_train import TrainConfig, UserError, train
from pulse_train.data.dataset.batch_sizes import BatchSizes
from pulse_train.optim.schedule import Schedule
from pulse_train.planning.run_length import fixed_length
from tests.support.runs import assert_same_run, column


def configured(**options):
    usual = {"model": "any", "seq_length": 100, "global_batch_size": 8, "lr": 2e-5}
    return TrainConfig(**usual | options)


def learning_rate(config, step, total):
    return Schedule(config, BatchSizes.of(config), total).learning_rate(step)


def length_of(config):
    return fixed_length(config, config)


def rates(total, **options):
    return [learning_rate(configured(**options), n, total) for n in range(1, total + 1)]


@pytest.mark.parametrize("style", ["constant", "linear", "cosine"])
def test_the_decay_is_that_of_transformers(style):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    name = "constant_with_warmup" if style == "constant" else style
    (factor,) = get_scheduler(name, optimizer, num_warmup_steps=4, num_training_steps=20).lr_lambdas
    ours = rates(20, lr=1.0, lr_decay_style=style, lr_warmup_fraction=0.2)
    assert ours == pytest.approx([0.25, 0.5, 0.75, 1.0, *map(factor, range(4, 20))])


def test_the_rate_rests_at_its_minimum_after_the_decay():
    ours = rates(5, lr=1.0, min_lr=0.5, lr_decay_style="linear", lr_decay_iters=2)
    assert ours == [1.0, 0.75, 0.5, 0.5, 0.5]


def test_samples_and_tokens_become_steps():
    assert length_of(configured(train_samples=35)) == 4
    assert length_of(configured(train_iters=9, train_tokens=1601)) == 3
    with pytest.raises(UserError, match="less than one step"):
        length_of(configured(train_samples=5))
    assert length_of(configured(epochs=2)) is None


def megatrons_sizes(full, start, increment, length, samples):
    """The sizes of the steps of `--train-samples`, by the rule of Megatron's `microbatches.py`."""
    sizes, per_increment = [], length / ((full - start) // increment)
    while True:
        done = sum(sizes)
        size = full if done > length else start + increment * int(done / per_increment)
        if done + size > samples:
            return sizes
        sizes.append(size)


def test_a_ramp_up_has_megatrons_sizes_and_length():
    chance = random.Random(0)
    for _ in range(300):
        ramp = [chance.randint(1, 6), chance.randint(1, 4), chance.randint(1, 300)]
        full, samples = ramp[0] + ramp[1] * chance.randint(1, 20), chance.randint(6, 600)
        config = configured(global_batch_size=full, rampup_batch_size=ramp, train_samples=samples)
        sizes = [BatchSizes.of(config).of_step(n + 1) for n in range(length_of(config))]
        assert sizes == megatrons_sizes(full, *ramp, samples)


def test_in_a_ramp_up_the_rate_follows_the_samples():
    flags = {"rampup_batch_size": [2, 2, 30], "train_samples": 100, "lr": 1.0}
    sizes = megatrons_sizes(8, 2, 2, 30, 100)
    expected = []
    for number, size in enumerate(sizes):
        done = sum(sizes[:number])
        decayed = (1 + math.cos(math.pi * (done - 10) / 90)) / 2
        expected.append((done + size) / 10 if done < 10 else decayed)
    assert rates(len(sizes), lr_warmup_samples=10, **flags) == pytest.approx(expected)
    assert rates(len(sizes), lr_warmup_fraction=0.1, **flags) == pytest.approx(expected)
    by_samples = rates(9, lr_warmup_samples=16, lr_decay_samples=56)
    assert by_samples == rates(9, lr_warmup_iters=2, lr_decay_iters=7)


@pytest.mark.parametrize(
    ("ramp", "message"),
    [([2, 2], "three"), ([0, 2, 9], "three"), ([2, 4, 9], "do not lead"), ([9, 1, 9], "do not")],
)
def test_a_ramp_up_that_cannot_be_is_refused(ramp, message):
    with pytest.raises(UserError, match=message):
        BatchSizes.of(configured(rampup_batch_size=ramp))


def test_a_run_resumes_exactly_within_its_ramp_up(tiny, tmp_path, capsys):
    settings = tiny | {"train_iters": None, "epochs": 1.5, "rampup_batch_size": [1, 2, 12]}
    train(TrainConfig(**settings, save=tmp_path / "whole", log_format="megatron"))
    log = capsys.readouterr().out.split("global batch size: ")[1:]
    assert [int(line[0]) for line in log[:9]] == [1, 1, 1, 1, 1, 1, 3, 3, 5]
    train(TrainConfig(**settings, save=tmp_path / "parts", exit_interval=7))
    with pytest.raises(UserError, match=r"--rampup-batch-size \(\[1, 2, 12\] to None"):
        train(TrainConfig(**settings | {"rampup_batch_size": None}, save=tmp_path / "parts"))
    train(TrainConfig(**settings, save=tmp_path / "parts"))
    assert_same_run(tmp_path / "parts", tmp_path / "whole", tolerance=0)
    assert (
        max(column(tmp_path / "whole", "tokens")[:6])
        <= 97
        < column(tmp_path / "whole", "tokens")[6]
    )
