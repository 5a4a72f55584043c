"""The matmul of a linear layer (plain, quantized or a stack of experts), and the embedding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.kernels.choice import kernels_for
from pulse_train.kernels.main_grad import main_grad_of
from pulse_train.kernels.quantized import ALIGNMENT, QuantizedLayout


def linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    ends: Tensor | None = None,
    packing: QuantizedLayout | None = None,
) -> Tensor:
    """Return `inputs [T, in] @ weight [out, in].T + bias [out]`, of shape `[T, out]`.

    With `ends [E]`, `weight` stacks `E` matrices, and matrix `e` takes the rows up to `ends[e]`.
    With `packing`, `weight` holds quantized bytes. Each pass dequantizes them and keeps no copy.
    """
    return _Linear.apply(inputs, weight, bias, ends, packing)


class _Linear(torch.autograd.Function):
    """Both passes of `linear`."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ends: Tensor | None,
        packing: QuantizedLayout | None,
    ) -> Tensor:
        # Save the parameter and not a view of it, so that ZeRO 3 can free it until backward.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight, ends)
        ctx.packing, ctx.main_grad = packing, main_grad_of(weight)
        outputs = _product(inputs, matrices_of(weight, ends, packing, inputs).mT, ends)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs, weight, ends = ctx.saved_tensors
        grad_inputs = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_inputs = _product(gradient, matrices_of(weight, ends, ctx.packing, gradient), ends)
        if ctx.needs_input_grad[1]:
            grad_weight = weight_gradient(gradient, inputs, ends, ctx.main_grad)
        if ctx.needs_input_grad[2]:
            grad_bias = gradient.sum(0)
        return grad_inputs, grad_weight, grad_bias, None, None


def matrices_of(
    weight: Tensor, ends: Tensor | None, packing: QuantizedLayout | None, like: Tensor
) -> Tensor:
    """Return the dequantized weight: `[out, in]`, or `[E, out, in]` for experts."""
    if packing is not None:
        # ZeRO 3 gathers parameters into one buffer, at any offset.
        stored = weight.clone() if weight.storage_offset() % ALIGNMENT else weight
        weight = kernels_for(like).dequantize(stored, packing, like.dtype)
    return weight if ends is None else weight.unflatten(0, (len(ends), -1))


def _product(rows: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return kernels_for(rows).product(rows, matrices)
    return kernels_for(rows).grouped_product(rows, matrices, ends)


def weight_gradient(
    gradient: Tensor, inputs: Tensor, ends: Tensor | None, main_grad: Tensor | None
) -> Tensor | None:
    """Return the weight's gradient or, given its `main_grad`, add it to that."""
    kernels = kernels_for(inputs)
    if main_grad is None:
        if ends is None:
            return kernels.product(gradient.T, inputs)
        return kernels.grouped_weight_gradient(gradient, inputs, ends, None).flatten(0, 1)
    if ends is None:
        kernels.add_product(main_grad, gradient.T, inputs)
    else:
        total = main_grad.unflatten(0, (len(ends), -1))
        kernels.grouped_weight_gradient(gradient, inputs, ends, total)
    return None


def embedding(tokens: Tensor, table: Tensor, pad: int | None, sparse: bool) -> Tensor:
    """Look up `tokens [T]` in `table [V, H]`. Returns `[T, H]`. The row `pad` gets no gradient."""
    if main_grad_of(table) is None:
        return F.embedding(tokens, table, pad, sparse=sparse)
    return _Embedding.apply(tokens, table, pad)


class _Embedding(torch.autograd.Function):
    """Adds to the used rows of `main_grad`. Torch would allocate a whole `[V, H]` gradient."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor, pad: int | None) -> Tensor:
        ctx.tokens, ctx.pad, ctx.main_grad = tokens, pad, main_grad_of(table)
        return table.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if ctx.pad is not None:
            gradient = gradient.masked_fill((ctx.tokens == ctx.pad)[:, None], 0)
        ctx.main_grad.index_add_(0, ctx.tokens, gradient.float())
        return None, None, None
