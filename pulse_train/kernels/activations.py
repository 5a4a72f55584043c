"""Gated activations beside SwiGLU. Each keeps only its input for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def geglu(gate_up: Tensor) -> Tensor:
    """Return `gelu(gate) * up` `[T, I]`, with the tanh form of GELU. The input is `[T, 2 * I]`."""
    return _GeGLU.apply(gate_up)


class _GeGLU(torch.autograd.Function):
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
    """Return `gate * sigmoid(alpha * gate) * (up + 1)`, with both held within `limit`.

    Gate and up take turns in the columns of `gate_up [T, 2 * I]`. The gate has no lower limit.
    """
    return _ClampedSwiGLU.apply(gate_up, alpha, limit)


class _ClampedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, alpha: float, limit: float) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.settings = alpha, limit
        gate, up = gate_up[:, ::2].clamp(max=limit), gate_up[:, 1::2].clamp(-limit, limit)
        return gate.mul(alpha).sigmoid_().mul_(gate).mul_(up.add_(1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (gate_up,), (alpha, limit) = ctx.saved_tensors, ctx.settings
        gate, up = gate_up[:, ::2], gate_up[:, 1::2]
        scaled = gate.clamp(max=limit).mul_(alpha)
        grad_gate = torch.ops.aten.silu_backward(gradient * (up.clamp(-limit, limit) + 1), scaled)
        grad_up = F.silu(scaled).div_(alpha).mul_(gradient)
        both = [grad_gate.mul_(gate <= limit), grad_up.mul_(up.abs() <= limit)]
        return torch.stack(both, 2).flatten(1), None, None
