"""Chooses the recurrent kernels for a device and a dtype."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_train.kernels.recurrent import reference


class RecurrentKernels(NamedTuple):
    name: str = "torch"
    remark: str = "torch's"
    convolution: Callable[..., Tensor] = reference.convolution
    delta_rule: Callable[..., Tensor] = reference.delta_rule


@cache
def choose_recurrent(device: torch.device, dtype: torch.dtype) -> RecurrentKernels:
    return RecurrentKernels()
