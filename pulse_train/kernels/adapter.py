"""The LoRA adapters of one fused linear layer, and their kernels in plain torch.

A layer computes `inputs @ matrix.T`, and each adapter adds `narrow @ b.T` to its own columns of
that. `narrow` is `scale * inputs @ a.T`, which has only `rank` columns.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_train.kernels.matmul import matmul


class AdapterPart(NamedTuple):
    """Where one adapter is."""

    #: Its rows of `a`, which are also its columns of `narrow`.
    ranks: slice
    #: Its rows of `b`, and its columns of the layer's outputs.
    rows: slice
    columns: slice


class Adapter(NamedTuple):
    """The stacked factors of all LoRA adapters on one fused layer."""

    #: The factors of all `P` adapters, one below the other: `[P * rank, in]`, `[outputs, rank]`.
    a: Tensor
    b: Tensor
    #: Each adapter's columns of the layer's outputs. Other columns have no adapter.
    columns: tuple[range, ...]
    #: With dropout, this includes its `1 / (1 - rate)`.
    scale: float
    #: With dropout: bool `[P, T, in]`, the inputs that each adapter sees.
    kept: Tensor | None = None

    def parts(self) -> Iterator[AdapterPart]:
        rank, row = self.b.shape[1], 0
        for number, columns in enumerate(self.columns):
            ranks = slice(number * rank, (number + 1) * rank)
            rows = slice(row, row + len(columns))
            yield AdapterPart(ranks, rows, slice(columns.start, columns.stop))
            row = rows.stop

    def seen(self, inputs: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield rows of `a` with the inputs that they see. Without dropout, all see the same."""
        if self.kept is None:
            yield slice(None), inputs
            return
        for part, kept in zip(self.parts(), self.kept, strict=True):
            yield part.ranks, inputs * kept


def lora_product(inputs: Tensor, matrix: Tensor, adapter: Adapter) -> tuple[Tensor, Tensor]:
    """Return the layer's outputs `[T, out]`, and `narrow [T, P * rank]` for the backward pass."""
    pieces = [matmul(seen, adapter.a[ranks].T) for ranks, seen in adapter.seen(inputs)]
    narrow = torch.cat(pieces, 1).mul_(adapter.scale)
    outputs = matmul(inputs, matrix.T)
    for part in adapter.parts():
        outputs[:, part.columns].addmm_(narrow[:, part.ranks], adapter.b[part.rows].T)
    return outputs, narrow


def lora_input_gradient(
    gradient: Tensor, matrix: Tensor | None, adapter: Adapter
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of `inputs @ a.T` and, if `matrix` is given, that of the inputs."""
    pieces = [gradient[:, part.columns] @ adapter.b[part.rows] for part in adapter.parts()]
    grad_narrow = torch.cat(pieces, 1).mul_(adapter.scale)
    if matrix is None:
        return grad_narrow, None
    grad_inputs = matmul(gradient, matrix)
    if adapter.kept is None:
        return grad_narrow, grad_inputs.addmm_(grad_narrow, adapter.a)
    for part, kept in zip(adapter.parts(), adapter.kept, strict=True):
        grad_inputs.addcmul_(grad_narrow[:, part.ranks] @ adapter.a[part.ranks], kept)
    return grad_narrow, grad_inputs


def lora_factor_gradients(
    inputs: Tensor,
    gradient: Tensor,
    narrow: Tensor,
    grad_narrow: Tensor,
    adapter: Adapter,
    total_a: Tensor,
    total_b: Tensor,
) -> tuple[Tensor, Tensor]:
    """Add the gradients of `a` and `b` to their fp32 totals, and return those."""
    for ranks, seen in adapter.seen(inputs):
        total_a[ranks].add_(matmul(grad_narrow[:, ranks].T, seen))
    for part in adapter.parts():
        total_b[part.rows].add_(gradient[:, part.columns].T @ narrow[:, part.ranks])
    return total_a, total_b
