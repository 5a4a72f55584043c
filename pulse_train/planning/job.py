"""What is to be trained, and a choice of how."""

import math
from dataclasses import dataclass

from pulse_train.model.blueprint import Blueprint
from pulse_train.parallel.layout import Layout


@dataclass(frozen=True)
class Choice:
    """A layout, and the flags that trade time for memory."""

    layout: Layout
    checkpoint_activations: bool = False
    sequence_parallel: bool = False
    offload_optimizer: bool = False
    offload_param: bool = False

    def switches(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is True]

    @property
    def token_shares(self) -> int:
        """The number of ranks that divide the hidden states between the split layers."""
        return self.layout.tensor if self.sequence_parallel else 1


@dataclass(frozen=True)
class Job:
    """The worst case: every pack is full, every token has a label, and no prefix is shared."""

    blueprint: Blueprint
    device: str
    seq_length: int
    micro_batch_size: int
    global_batch_size: int

    @property
    def width(self) -> int:
        """The bytes of a weight or an activation."""
        return self.blueprint.dtype.itemsize

    def micro_batches(self, layout: Layout) -> int:
        return math.ceil(self.global_batch_size / (layout.data * self.micro_batch_size))

    def tokens(self, layout: Layout) -> int:
        """The most in one micro-batch. A step is spread evenly over its micro-batches."""
        packs = self.global_batch_size / (layout.data * self.micro_batches(layout))
        return math.ceil(packs) * self.seq_length
