"""Copies master weights to the model. In bf16 the copy is dithered: see `kernels/rounding.py`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pulse_train.kernels.choice import kernels_for


def copy_to_model(master: Tensor, weights: Tensor) -> Tensor:
    """Write the fp32 `master` to the model's `weights`, which may be on another device."""
    if weights.dtype != torch.bfloat16:
        return weights.copy_(master)
    if master.device == weights.device:
        return kernels_for(weights).round_weights(master, weights)
    rounded = torch.empty_like(master, dtype=torch.bfloat16)
    return weights.copy_(kernels_for(rounded).round_weights(master, rounded))


class DitheredCopies(TorchFunctionMode):
    """In this context, each copy from fp32 to bf16 is `copy_to_model`.

    It is for DeepSpeed's optimizer steps, which copy the master weights in many places.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.copy_:
            target, source = args[:2]
            if (source.dtype, target.dtype) == (torch.float32, torch.bfloat16):
                return copy_to_model(source, target)
        return function(*args, **kwargs or {})
