"""All that the layers are built from."""

from dataclasses import dataclass, field

import torch
from torch import nn

from pulse_train.model.architecture import Architecture
from pulse_train.model.placement import Part, Placement, new_parameter, whole
from pulse_train.parallel.tensor import TensorParallel


@dataclass(frozen=True)
class Blueprint:
    architecture: Architecture
    tp: TensorParallel = field(default_factory=TensorParallel)
    dtype: torch.dtype = torch.float32
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    #: Keep only each block's input, and compute the block again in the backward pass.
    recompute: bool = False

    def parameter(self, *parts: Part, owner: bool = True) -> nn.Parameter:
        return new_parameter(Placement(parts, owner), self.dtype, self.device)

    def replicated(self, name: str, *shape: int) -> nn.Parameter:
        """A parameter that every tensor-parallel rank holds whole."""
        return self.parameter(Part(name, shape, whole(shape)), owner=self.tp.rank == 0)

    @property
    def narrows_early(self) -> bool:
        """Whether the last block drops the tokens without a label, which nothing reads after it."""
        return not self.tp.sequence

    @property
    def noisy(self) -> bool:
        """Whether training draws noise for each sample, so that no two may share a prefix."""
        return bool(self.attention_dropout or self.hidden_dropout)
