"""RMS norm, rotary embedding and SwiGLU, with few passes over memory and few tensors kept."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.model.kernels.compiled import elementwise as compiled


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize the last dimension of `hidden`."""
    if hidden.is_cpu and hidden.dtype == torch.float32:
        return _RMSNorm.apply(hidden, weight, eps)
    return F.rms_norm(hidden, weight.shape, weight, eps)


class _RMSNorm(torch.autograd.Function):
    """For the CPU, where torch's RMS norm is a chain of separate operations."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        scale = norm.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, weight, scale = ctx.saved_tensors
        # Layer norm's fused kernel, given a mean of zero, is off by just the mean's own term.
        wanted = [True, ctx.needs_input_grad[1], False]
        for_hidden, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return (
            for_hidden.add_((gradient @ weight)[..., None] * scale / len(weight)),
            for_weight,
            None,
        )


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn `heads [T, heads, D]` by the angles whose fp32 `cos` and `sin` are `[T, 1, D / 2]`."""
    return _Rotate.apply(heads, cos, sin)


def _turn(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    if compiled.can_turn(heads, cos, sin):
        return compiled.turn(heads, cos, sin, direction)
    turned = heads.unflatten(-1, (2, -1)) * cos[:, :, None]
    first, second = heads.chunk(2, -1)
    turned[:, :, 0].addcmul_(second, sin, value=-direction)
    turned[:, :, 1].addcmul_(first, sin, value=direction)
    return turned.flatten(2).to(heads.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _turn(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        cos, sin = ctx.angles
        return _turn(gradient, cos, sin, -1), None, None


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up` `[T, I]`, from the two side by side `[T, 2 I]`."""
    return _SwiGLU.apply(gate_up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        if compiled.can_gate(gate_up):
            return compiled.swiglu(gate_up)
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (gate_up,) = ctx.saved_tensors
        if compiled.can_gate(gate_up):
            return compiled.swiglu_backward(gate_up, gradient)
        result = torch.empty_like(gate_up)
        (gate, up), (for_gate, for_up) = gate_up.chunk(2, -1), result.chunk(2, -1)
        torch.ops.aten.silu.out(gate, out=for_up).mul_(gradient)
        torch.mul(gradient, up, out=for_gate)
        torch.ops.aten.silu_backward.grad_input(for_gate, gate, grad_input=for_gate)
        return result
