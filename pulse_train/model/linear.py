"""Linear layers that fuse several of Hugging Face's, and are split by columns or by rows."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from pulse_train.model.batch import Batch
from pulse_train.model.blueprint import Blueprint
from pulse_train.model.kernels.matmul import linear
from pulse_train.model.placement import Part


class Output(NamedTuple):
    """One of Hugging Face's linear layers: its name, its width, and this rank's part of that."""

    name: str
    width: int
    share: range


class Copies(NamedTuple):
    """A layer that several ranks hold alike: which of how many such, and if this rank owns it."""

    slot: int
    slots: int
    owner: bool


class ColumnLinear(nn.Module):
    """From all of the hidden size `[T, H]` to this rank's part of each output, side by side."""

    def __init__(
        self, plan: Blueprint, outputs: Sequence[Output], bias: bool, copies: Copies | None = None
    ) -> None:
        super().__init__()
        self.tp, self.copies = plan.tp, copies
        hidden, owner = plan.architecture.hidden, copies is None or copies.owner
        weights = [
            Part(f"{name}.weight", (width, hidden), (share, range(hidden)))
            for name, width, share in outputs
        ]
        biases = [Part(f"{name}.bias", (width,), (share,)) for name, width, share in outputs]
        self.weight = plan.parameter(*weights, owner=owner)
        self.bias = plan.parameter(*biases, owner=owner) if bias else None

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        bias = None if self.bias is None else self._held(self.bias)
        return linear(hidden, self._held(self.weight), bias)

    def _held(self, parameter: Tensor) -> Tensor:
        if self.copies is None:
            return parameter
        return self.tp.sum_gradient_among(parameter, self.copies.slot, self.copies.slots)


class RowLinear(nn.Module):
    """From this rank's `share` of `width` inputs to the hidden size, summed over the ranks."""

    def __init__(self, plan: Blueprint, name: str, width: int, share: range, bias: bool) -> None:
        super().__init__()
        self.tp, hidden = plan.tp, plan.architecture.hidden
        self.weight = plan.parameter(
            Part(f"{name}.weight", (hidden, width), (range(hidden), share))
        )
        self.bias = plan.replicated(f"{name}.bias", hidden) if bias else None

    def forward(self, inputs: Tensor, batch: Batch) -> Tensor:
        outputs = self.tp.leave(linear(inputs, self.weight))
        return outputs if self.bias is None else outputs + self.tp.outside(self.bias)
