"""RMS norm, rotary embedding and SwiGLU, with few passes over memory and few saved tensors.

Without a gradient they skip autograd, whose call takes longer than a decode step's kernel.
"""

from typing import Any

import torch
from torch import Tensor

from pulse_train.kernels.choice import kernels_for
from pulse_train.kernels.main_grad import main_grad_of

#: Up to this many tokens, as in a decode step, one launch less matters more than memory.
_FEW_TOKENS = 256


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize the last dimension of `hidden`, which is `[T, H]` or `[T, heads, D]`.

    The result has `hidden`'s dtype. `weight` has that too, or is fp32.
    """
    if not torch.is_grad_enabled():
        return kernels_for(hidden).rms_norm(hidden, None, weight, eps)[0]
    return _RMSNorm.apply(hidden, None, weight, eps)


def add_rms_norm(
    hidden: Tensor, update: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the normalized sum `hidden + update` and the sum itself, both `[T, H]`."""
    if not torch.is_grad_enabled():
        return kernels_for(hidden).rms_norm(hidden, update, weight, eps)[:2]
    return _RMSNorm.apply(hidden, update, weight, eps)


class _RMSNorm(torch.autograd.Function):
    """Both passes of the norm, with or without the residual's addition."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Any:
        normed, summed, scales = kernels_for(hidden).rms_norm(hidden, update, weight, eps)
        ctx.save_for_backward(summed, weight, scales)
        # The sum is unused after the last norm. Its gradient is then None, and not zeros.
        ctx.set_materialize_grads(False)
        ctx.main_grad = main_grad_of(weight)
        return normed if update is None else (normed, summed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, residual: Tensor | None = None) -> Any:
        summed, weight, scales = ctx.saved_tensors
        _, has_update, train_weight, _ = ctx.needs_input_grad
        grad_sum, grad_weight = kernels_for(summed).rms_norm_backward(
            gradient, residual, summed, weight, scales, train_weight
        )
        if grad_weight is not None and ctx.main_grad is not None:
            ctx.main_grad += grad_weight
            grad_weight = None
        return grad_sum, grad_sum if has_update else None, grad_weight, None


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to `heads [T, heads, D]`. `cos`, `sin`: fp32 `[T, 1, R / 2]`.

    The first `R` of a head's `D` values rotate, and the others pass unchanged.
    """
    if not torch.is_grad_enabled():
        return _rotate(heads, cos, sin, 1, None)
    return _Rotate.apply(heads, cos, sin)


def split_and_rotate(qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Split `qkv [T, heads + 2 * kv_heads, D]` into q, k and v, and rotate q and k."""
    if not torch.is_grad_enabled() and qkv.shape[0] <= _FEW_TOKENS:
        queries = qkv.shape[1] - 2 * kv_heads
        qk, v = qkv.split_with_sizes([queries + kv_heads, kv_heads], 1)
        q, k = _rotate(qk, cos, sin, 1, None).split_with_sizes([queries, kv_heads], 1)
        return q, k, v
    return _SplitAndRotate.apply(qkv, kv_heads, cos, sin)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: int, out: Tensor | None) -> Tensor:
    out = heads.new_empty(heads.shape) if out is None else out
    width = 2 * cos.shape[2]
    if width < heads.shape[2]:
        out[..., :width] = _rotate(heads[..., :width], cos, sin, direction, None)
        out[..., width:] = heads[..., width:]
        return out
    # Queries and keys are column slices of one matmul's output. The kernel needs no copy of them.
    if heads.stride()[1:] != (heads.shape[2], 1):
        heads = heads.contiguous()
    return kernels_for(heads).rotate(heads, cos.contiguous(), sin.contiguous(), direction, out)


class _Rotate(torch.autograd.Function):
    """The rotary embedding. Its backward pass rotates the other way."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _rotate(heads, cos, sin, 1, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        cos, sin = ctx.angles
        return _rotate(gradient, cos, sin, -1, None), None, None


class _SplitAndRotate(torch.autograd.Function):
    """The backward pass writes the three gradients into one tensor, which saves a `cat`."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor) -> Any:
        ctx.angles, ctx.counts = (cos, sin), [qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads]
        q, k, v = qkv.split(ctx.counts, 1)
        # A view of v would keep all of `qkv` in memory.
        v = v.clone(memory_format=torch.contiguous_format)
        return _rotate(q, cos, sin, 1, None), _rotate(k, cos, sin, 1, None), v

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> Any:
        cos, sin = ctx.angles
        grad_qkv = grad_q.new_empty(len(grad_q), sum(ctx.counts), grad_q.shape[2])
        q, k, v = grad_qkv.split(ctx.counts, 1)
        _rotate(grad_q, cos, sin, -1, q)
        _rotate(grad_k, cos, sin, -1, k)
        v.copy_(grad_v)
        return grad_qkv, None, None, None


def swiglu(gate_up: Tensor) -> Tensor:
    """Return `silu(gate) * up` `[T, I]`. `gate_up [T, 2 * I]` holds gate, then up."""
    if not torch.is_grad_enabled():
        return kernels_for(gate_up).swiglu(gate_up)
    return _SwiGLU.apply(gate_up)


class _SwiGLU(torch.autograd.Function):
    """SwiGLU, which keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return kernels_for(gate_up).swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("pulse-train's layers have no second derivative: drop create_graph.")
        (gate_up,) = ctx.saved_tensors
        return kernels_for(gate_up).swiglu_backward(gate_up, gradient)
