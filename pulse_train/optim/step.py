"""The optimizer step: reduce the gradients, take their norm, clip them and update the weights.

A model's weights may lie in several sets, since experts have other data-parallel peers than dense
weights have. All sets share one norm. Nothing here makes the host wait for a GPU.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor, nn

#: On a CPU, a norm is taken of so many elements at a time.
_NORM_ROW = 4096


class TrainedWeights(Protocol):
    """A set of weights whose gradients are reduced in the same way."""

    def reduce_gradients(self) -> None:
        """Bring each gradient to the rank that updates its weight."""

    def gradient_norm(self) -> Tensor:
        """The norm of the set's gradient over all ranks."""

    def update(self, factor: Tensor, norm: Tensor) -> None:
        """Step by `factor` times the gradient, unless the model's whole `norm` is not finite."""


@torch.no_grad()
def optimizer_step(
    sets: Sequence[TrainedWeights],
    max_norm: float,
    gradient_scale: float,
    other_norm: Tensor | None = None,
) -> Tensor:
    """Update the `sets` of weights, and return the gradient's norm before clipping.

    All ranks must call this together, after the step's last backward pass.

    Args:
        max_norm: The gradient is clipped to this norm. 0 turns clipping off.
        gradient_scale: The gradient is multiplied by this before its norm is taken.
        other_norm: The unscaled norm of any gradients that DeepSpeed applies itself.
    """
    norms = [] if other_norm is None else [other_norm]
    for weights in sets:
        weights.reduce_gradients()
        norms.append(weights.gradient_norm())
    norm = reduce(torch.hypot, norms) * gradient_scale
    for weights in sets:
        weights.update(clip_factor(norm, max_norm) * gradient_scale, norm)
    return norm


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """The factor that brings a gradient of this `norm` down to at most `max_norm`."""
    if not max_norm:
        return torch.ones_like(norm)
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def squared_norm(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """The sum of all squares in `gradients`, as an fp32 number on the `device`."""
    if device.type != "cpu" and gradients:
        return nn.utils.get_total_norm(gradients).square()
    # A CPU adds one square after another, which loses 4% of the norm of 260 million elements.
    total = torch.zeros((), dtype=torch.float64, device=device)
    for gradient in gradients:
        flat = gradient.flatten()
        in_rows = len(flat) - len(flat) % _NORM_ROW
        for rows in (flat[:in_rows].view(-1, _NORM_ROW), flat[in_rows:]):
            total += torch.linalg.vector_norm(rows, dim=-1).double().square().sum()
    return total.float()
