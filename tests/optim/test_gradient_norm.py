"""The norm that clipping uses."""

import pytest
import torch

from pulse_train.optim.step import squared_norm

CPU = torch.device("cpu")


def test_the_norm_of_a_large_gradient_loses_no_digits():
    """One sum in fp32 would be 0.3% short here."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(30_000_001,), (3, 5000), (7,), (0,)]
    gradients = [torch.randn(shape, generator=generator) for shape in shapes]
    expected = sum(gradient.double().square().sum() for gradient in gradients)
    assert squared_norm(gradients, CPU).item() == pytest.approx(expected.item(), rel=1e-6)


def test_a_rank_without_gradients_adds_nothing():
    assert squared_norm([], CPU) == 0
