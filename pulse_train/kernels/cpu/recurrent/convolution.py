"""Calls the kernels in `convolution.c`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.kernels.cpu.library import LANES, call
from pulse_train.kernels.cpu.recurrent import PACKAGE
from pulse_train.kernels.recurrent.plans import taps_of
from pulse_train.kernels.segments import Segments


def convolution(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    channels, width = weight.shape
    weights = weight.float().T
    padding = -channels % LANES
    if padding:
        x, weights = F.pad(x, (0, padding)), F.pad(weights, (0, padding))
    x = x if x.stride(1) == 1 else x.contiguous()
    output = _Convolution.apply(x, weights.contiguous(), segments.planned(taps_of, width))
    return output[:, :channels] if padding else output


def _run(name: str, x: Tensor, weights: Tensor, *tensors: Tensor) -> None:
    sizes = len(x), x.stride(0), x.shape[1], len(weights), torch.get_num_threads()
    call(name, x, weights, *tensors, *sizes, package=PACKAGE)


class _Convolution(torch.autograd.Function):
    """Both passes of the C convolution."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, taps: Tensor) -> Tensor:
        output = x.new_empty(x.shape)
        _run("convolution_forward", x, weights, taps, output)
        ctx.save_for_backward(x, weights, taps)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weights, taps = ctx.saved_tensors
        gradients = x.new_empty(x.shape), torch.zeros_like(weights)
        _run("convolution_backward", x, weights, taps, gradient.contiguous(), *gradients)
        return *gradients, None
