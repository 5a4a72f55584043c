"""Gated activations beside SwiGLU. Each keeps only its input for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.kernels.choice import kernels_for


def geglu(gate_up: Tensor) -> Tensor:
    """Return `gelu(gate) * up` `[T, I]`, with the tanh form of GELU. The input is `[T, 2 * I]`."""
    return _GeGLU.apply(gate_up)


class _GeGLU(torch.autograd.Function):
    """Gemma's gated activation. It keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, 1)
        return F.gelu(gate, approximate="tanh").mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        gate, up = ctx.saved_tensors[0].chunk(2, 1)
        grad_gate = torch.ops.aten.gelu_backward(gradient * up, gate, approximate="tanh")
        return torch.cat([grad_gate, F.gelu(gate, approximate="tanh").mul_(gradient)], 1)


def clamped_swiglu(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    """gpt-oss's activation, from `[T, 2 * I]` to `[T, I]`. `reference` has its formula."""
    return _ClampedSwiGLU.apply(gate_up, alpha, limit)


class _ClampedSwiGLU(torch.autograd.Function):
    """gpt-oss's gated activation. It keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, alpha: float, limit: float) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.settings = alpha, limit
        return kernels_for(gate_up).clamped_swiglu(gate_up, alpha, limit)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (gate_up,) = ctx.saved_tensors
        kernel = kernels_for(gate_up).clamped_swiglu_backward
        return kernel(gate_up, gradient, *ctx.settings), None, None
