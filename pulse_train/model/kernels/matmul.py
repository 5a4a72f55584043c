"""Matrix products, by the fastest library for the processor."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pulse_train.errors import UserError


@cache
def prefers_onednn() -> bool:
    """Whether fp32 products on the CPU should go to oneDNN rather than to torch's BLAS.

    MKL leaves AVX-512 unused on AMD's processors, where oneDNN is up to twice as fast. The choice
    is a rule and not a timing, since a resumed run must round as the first one did.
    """
    choice = os.environ.get("PULSE_TRAIN_MATMUL") or "auto"
    if choice not in ("auto", "onednn", "blas"):
        raise UserError(f"PULSE_TRAIN_MATMUL must be auto, onednn or blas, not {choice!r}.")
    if choice == "blas" or not torch.backends.mkldnn.is_available():
        return False
    processor = Path("/proc/cpuinfo")
    return choice == "onednn" or (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and processor.exists()
        and "AuthenticAMD" in processor.read_text()
    )


def _by_onednn(a: Tensor) -> bool:
    return a.is_cpu and a.dtype == torch.float32 and a.numel() > 0 and prefers_onednn()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices, outside autograd."""
    if not _by_onednn(a):
        return a @ b
    # oneDNN takes `b` in either order but `a` only by rows: transpose whatever is smaller.
    if not a.is_contiguous() and a.numel() > b.numel() + len(a) * b.shape[1]:
        return _by_rows(_onednn(b.T, a.T).T)
    return _onednn(a, b)


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(_by_rows(a), weight, None, "none", [], "")


def _by_rows(matrix: Tensor) -> Tensor:
    # With a third dimension, torch transposes on all threads instead of one.
    return matrix[None].contiguous()[0]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs [T, in]` times `weight [out, in]` transposed, plus `bias [out]`."""
    return _Linear.apply(inputs, weight, bias)


def grouped_linear(
    inputs: Tensor, stored: Tensor, counts: list[int], matrix: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """The first `counts[0]` rows of `inputs` times `matrix(stored, 0)` transposed, and so on.

    The matrices are made again for the backward pass, so quantized ones stay small meanwhile.
    """
    return _GroupedLinear.apply(inputs, stored, counts, matrix)


# Both keep the parameter itself and no view of it, so that ZeRO 3 can free it meanwhile.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        outputs = matmul(inputs, weight.T)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            matmul(gradient, weight) if for_inputs else None,
            matmul(gradient.T, inputs) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, stored: Tensor, counts: list[int], matrix: Any) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, stored)
        ctx.counts, ctx.matrix = counts, matrix
        groups = enumerate(inputs.split(counts))
        return _joined([matmul(rows, matrix(stored, n).T) for n, rows in groups if len(rows)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs, stored = ctx.saved_tensors
        groups, for_inputs, for_stored = gradient.split(ctx.counts), None, None
        if ctx.needs_input_grad[0]:
            busy = [(n, rows) for n, rows in enumerate(groups) if len(rows)]
            for_inputs = _joined([matmul(rows, ctx.matrix(stored, n)) for n, rows in busy])
        if ctx.needs_input_grad[1]:
            pairs = zip(groups, inputs.split(ctx.counts), strict=True)
            for_stored = _joined([matmul(rows.T, seen) for rows, seen in pairs])
        return for_inputs, for_stored, None, None


def _joined(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks)
