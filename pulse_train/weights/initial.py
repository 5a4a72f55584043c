"""The initial values of weights that no file holds."""

import zlib

import torch
from torch import Tensor

from pulse_train.model.config import ModelConfig
from pulse_train.model.placement import TensorSlice, slices
from pulse_train.model.roles import ParameterRole
from pulse_train.model.tensors import tensor_specs


class InitialWeights:
    """Random initial weights. Each tensor is drawn whole from its own seed, so layouts agree."""

    def __init__(self, config: ModelConfig, seed: int) -> None:
        self.tensors, self._seed = tensor_specs(config), seed

    def read(self, part: TensorSlice) -> Tensor:
        if self.tensors[part.name].role is ParameterRole.LORA_B:
            # Build only the slice: the B factor of a stack of experts is large.
            return torch.zeros(tuple(map(len, part.box)))
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {part.name}".encode()))
        return self.tensors[part.name].init(torch.empty(part.shape), generator)[slices(part.box)]
