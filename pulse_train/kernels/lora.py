"""A frozen linear layer and its LoRA adapters, as one step of autograd.

As separate steps, each would write a whole tensor of outputs, and another of input gradients, for
autograd to add up. Only the narrow product of the inputs and `a` is kept beside the inputs.
"""

from typing import Any

import torch
from torch import Tensor

from pulse_train.kernels.adapter import Adapter
from pulse_train.kernels.choice import kernels_for
from pulse_train.kernels.linear import matrices_of, weight_gradient
from pulse_train.kernels.main_grad import main_grad_of
from pulse_train.kernels.quantized import QuantizedLayout


def lora_linear(
    inputs: Tensor, weight: Tensor, packing: QuantizedLayout | None, adapter: Adapter
) -> Tensor:
    """Return `inputs [T, in] @ weight [out, in].T` plus the adapters' terms, `[T, out]`.

    With `packing`, `weight` holds quantized bytes.
    """
    assert not weight.requires_grad
    return _LoraLinear.apply(inputs, weight, packing, *adapter)


class _LoraLinear(torch.autograd.Function):
    """Both passes of `lora_linear`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, packing: QuantizedLayout | None, *fields: Any
    ) -> Tensor:
        adapter = Adapter(*fields)
        matrix = matrices_of(weight, None, packing, inputs)
        outputs, narrow = kernels_for(inputs).lora_product(inputs, matrix, adapter)
        ctx.save_for_backward(inputs, weight, narrow, adapter.a, adapter.b, adapter.kept)
        ctx.packing, ctx.columns, ctx.scale = packing, adapter.columns, adapter.scale
        ctx.main_grads = main_grad_of(adapter.a), main_grad_of(adapter.b)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs, weight, narrow, a, b, kept = ctx.saved_tensors
        adapter, kernels = Adapter(a, b, ctx.columns, ctx.scale, kept), kernels_for(inputs)
        # The first block's inputs need no gradient, and its weight is then not even dequantized.
        matrix = matrices_of(weight, None, ctx.packing, inputs) if ctx.needs_input_grad[0] else None
        grad_narrow, grad_inputs = kernels.lora_input_gradient(gradient, matrix, adapter)
        totals = [
            factor.new_zeros(factor.shape, dtype=torch.float32) if main_grad is None else main_grad
            for factor, main_grad in zip((a, b), ctx.main_grads, strict=True)
        ]
        kernels.lora_factor_gradients(inputs, gradient, narrow, grad_narrow, adapter, *totals)
        grad_a, grad_b = (
            total.to(a.dtype) if main_grad is None else None
            for total, main_grad in zip(totals, ctx.main_grads, strict=True)
        )
        return grad_inputs, None, None, grad_a, grad_b, None, None, None


def lora_experts(
    rows: Tensor, weight: Tensor, packing: QuantizedLayout | None, ends: Tensor, adapter: Adapter
) -> Tensor:
    """As `lora_linear`, for a stack of `E` experts whose rows end at `ends`.

    Each expert has one adapter over all its outputs. `a` is `[E * rank, in]`. `b` is
    `[rank * out, E]`, because PEFT's stack has the experts in its last dimension.
    """
    assert not weight.requires_grad
    return _LoraExperts.apply(rows, weight, packing, ends, *adapter)


class _LoraExperts(torch.autograd.Function):
    """Both passes of `lora_experts`."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        packing: QuantizedLayout | None,
        ends: Tensor,
        *fields: Any,
    ) -> Tensor:
        a, b, _, scale, kept = fields
        grouped, experts = kernels_for(rows).grouped_product, len(ends)
        seen = rows if kept is None else rows * kept[0]
        narrow = grouped(seen, a.unflatten(0, (experts, -1)).mT, ends).mul_(scale)
        # The kernels need each expert's factor in one piece: [E, rank, out]. A checkpoint cannot
        # hold it so, as its slices have no stride. The copy is rank / in of the weight's size.
        by_expert = b.T.contiguous().unflatten(1, (narrow.shape[1], -1))
        ctx.save_for_backward(seen, weight, ends, narrow, a, by_expert, kept)
        ctx.packing, ctx.scale, ctx.main_grad = packing, scale, main_grad_of(a)
        return grouped(rows, matrices_of(weight, ends, packing, rows).mT, ends, (narrow, by_expert))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        seen, weight, ends, narrow, a, by_expert, kept = ctx.saved_tensors
        grouped, grad_rows = kernels_for(seen).grouped_product, None
        grad_narrow = grouped(gradient, by_expert.mT, ends).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            matrices = matrices_of(weight, ends, ctx.packing, seen)
            term = grad_narrow, a.unflatten(0, (len(ends), -1))
            if kept is None:
                grad_rows = grouped(gradient, matrices, ends, term)
            else:
                grad_rows = grouped(gradient, matrices, ends).addcmul_(
                    grouped(*term, ends), kept[0]
                )
        grad_a = weight_gradient(grad_narrow, seen, ends, ctx.main_grad)
        grad_b = kernels_for(seen).grouped_weight_gradient(narrow, gradient, ends, None)
        return grad_rows, None, None, None, grad_a, grad_b.flatten(1).T, None, None, None
