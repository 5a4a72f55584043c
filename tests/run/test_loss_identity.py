"""A resume notices another loss function, however the change came about."""

import os

import dill
import pytest

from pulse_train import TrainConfig, UserError, train
from pulse_train.run.loss_identity import loss_fingerprint
from tests.support.ranks import on_ranks
from tests.support.runs import column

PROGRAM = """
import functools, types, torch

SCALE = 2.0
seen = []
huber = torch.nn.HuberLoss(delta=1.5)
args = types.SimpleNamespace(power=1, nproc=1)

def helper(values):
    return values.sum() * SCALE if len(values) else helper(torch.ones(1))

class Weigher(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.tensor([1.0, 0.5]))
        self.shift = 0.25

    def forward(self, value):
        return self.shifted(value) * self.table[1]

    def shifted(self, value):
        return value + self.shift

def make(floor):
    weigher = Weigher()

    @torch.enable_grad()
    def loss(reply, sign=-1, *, mode):
        "A docstring."
        values = [value.clamp(min=floor) for value in reply.log_probs]
        seen.append(huber(values[0], values[1]))
        return weigher(sign * helper(torch.stack(values)) ** args.power) * (mode in {"a", "b"})

    return loss

loss = functools.partial(make(-9.0), mode="a")
"""


def function_of(program):
    exec(program, names := {"__name__": "script"})
    return names["loss"]


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("SCALE = 2.0", "\n\n# A comment.\nSCALE = 2.0", True),
        ("A docstring.", "Another.", True),
        ("nproc=1", "nproc=2", True),
        ("SCALE = 2.0", "SCALE = 3.0", False),
        ("seen = []", "seen = [1]", True),
        ("power=1", "power=2", False),
        ("delta=1.5", "delta=5.0", False),
        ("values.sum()", "values.mean()", False),
        ("0.5]", "0.75]", False),
        ("0.25", "0.3", False),
        ("value + self", "value - self", False),
        ("sign=-1", "sign=1", False),
        ("min=floor", "max=floor", False),
        ("-9.0", "-8.0", False),
        ('mode="a"', 'mode="c"', False),
        ('"b"}', '"c"}', False),
    ],
)
def test_the_fingerprint_follows_what_the_function_computes(old, new, same):
    assert PROGRAM.count(old) == 1
    before, after = (loss_fingerprint(function_of(p)) for p in (PROGRAM, PROGRAM.replace(old, new)))
    assert (before == after) == same


def test_the_ranks_of_nproc_get_a_function_with_the_same_fingerprint():
    function = function_of(PROGRAM.replace("@torch.enable_grad()", ""))
    assert loss_fingerprint(dill.loads(dill.dumps(function))) == loss_fingerprint(function)


def test_a_resume_refuses_another_function_unless_it_is_allowed(tiny, tmp_path):
    def scaled(factor):
        return lambda reply: -factor * reply.log_probs.mean()

    config = TrainConfig(**tiny, save=tmp_path, exit_interval=1)
    for _ in range(2):
        train(config, loss=scaled(1))
    with pytest.raises(UserError, match=r"another loss function.*allow_loss_change=True"):
        train(config, loss=scaled(10))
    config.allow_loss_change = True
    train(config, loss=scaled(10))
    _, second, third = column(tmp_path, "loss")
    assert third > 5 * second


def resume_with_a_function_that_knows_its_rank(settings):
    rank = int(os.environ["RANK"])
    config = TrainConfig(**settings)
    return train(config, loss=lambda reply: -reply.log_probs.mean() + 0 * rank).iteration


def test_the_ranks_agree_although_the_function_reads_the_rank(tiny, tmp_path):
    settings = tiny | {"save": tmp_path, "exit_interval": 1}
    for step in (1, 2):
        assert on_ranks(2, resume_with_a_function_that_knows_its_rank, settings) == [step] * 2
