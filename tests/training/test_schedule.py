import pytest
import torch
from transformers import get_scheduler

from pulse_train import UserError
from pulse_train.config.optimizer import OptimizerOptions
from pulse_train.training.schedule import fixed_length, learning_rate


def rates(total, **options):
    return [learning_rate(OptimizerOptions(**options), n, total) for n in range(1, total + 1)]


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
    assert fixed_length(OptimizerOptions(train_samples=35), 8, 100) == 4
    assert fixed_length(OptimizerOptions(train_iters=9, train_tokens=1601), 8, 100) == 3
    with pytest.raises(UserError, match="less than one step"):
        fixed_length(OptimizerOptions(train_samples=5), 8, 100)
    assert fixed_length(OptimizerOptions(epochs=2), 8, 100) is None
