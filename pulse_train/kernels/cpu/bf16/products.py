"""Prepares the arguments of the products in `products.c`, and calls them.

`kernels/reference.py` documents each kernel under the same name.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.kernels.cpu.grouped import check_groups
from pulse_train.kernels.cpu.library import Argument, call, library

PACKAGE = "bf16"


class Term(NamedTuple):
    """`a [M, K] @ b [K, N]`, for the result's `N` columns from `first` on."""

    a: Tensor
    b: Tensor
    first: int = 0


class _Product(ctypes.Structure):
    """One product for `products.c`, laid out as its struct is."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("terms", "sums", "output", "scratch")),
        *((name, ctypes.c_int64) for name in ("count", "height", "width", "stride")),
        *((name, ctypes.c_int64) for name in ("adds", "threads")),
        ("scale", ctypes.c_float),
    )


def product(a: Tensor, b: Tensor) -> Tensor:
    return multiply(a.new_empty(len(a), b.shape[1]), [Term(a, b)])


def add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return multiply(total, [Term(a, b)], adds=True)


def logits(hidden: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """These logits are fp32. In bf16, one of 16 would be off by up to 0.06."""
    result = hidden[0].new_empty(len(hidden[0]), len(weights[0]), dtype=torch.float32)
    return multiply(result, [Term(a, b.T) for a, b in zip(hidden, weights, strict=True)])


def grouped_product(
    rows: Tensor, matrices: Tensor, ends: Tensor, extra: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    terms, steps = [], []
    for a, stack in [(rows, matrices)] if extra is None else [(rows, matrices), extra]:
        check_groups(a, stack, (len(ends), a.shape[1], matrices.shape[2]), ends)
        stack = stack if 1 in stack.stride()[1:] else stack.contiguous()
        terms.append(Term(a.contiguous(), stack[0]))
        steps.append(stack.stride(0))
    output = rows.new_empty(len(rows), matrices.shape[2])
    groups = ends.contiguous(), len(ends), torch.tensor(steps)
    return _run("multiply_groups", output, terms, False, 1.0, *groups)


def grouped_weight_gradient(
    gradient: Tensor, rows: Tensor, ends: Tensor, total: Tensor | None
) -> Tensor:
    shape = len(ends), gradient.shape[1], rows.shape[1]
    sums = rows.new_zeros(shape, dtype=torch.float32) if total is None else total
    check_groups(rows, sums, shape, ends)
    assert sums.is_contiguous() and sums.dtype == torch.float32
    # A single column has two strides of 1. The kernel would take it for a row, and not copy it.
    columns = F.pad(gradient, (0, 1))[:, :1] if shape[1] == 1 else gradient.contiguous()
    term = Term(columns.T, rows.contiguous())
    _run("sum_groups", sums[0], [term], True, 1.0, ends.contiguous(), len(ends))
    return sums.to(rows.dtype) if total is None else total


def multiply(
    result: Tensor, terms: Sequence[Term], adds: bool = False, scale: float = 1.0
) -> Tensor:
    """Write the sum of the `terms` to `result [M, N]`, whose rows are contiguous.

    An fp32 result may be added to. A bf16 result is multiplied by `scale` before it is rounded.
    """
    return _run("multiply", result, terms, adds, scale)


def _run(
    name: str, result: Tensor, terms: Sequence[Term], adds: bool, scale: float, *extra: Argument
) -> Tensor:
    if not result.numel():
        return result
    rounds = result.dtype == torch.bfloat16
    # With wrong arguments, the C kernel would go out of bounds and raise no error.
    assert (rounds and not adds) or (result.dtype == torch.float32 and scale == 1)
    assert result.stride(1) == 1 or result.shape[1] == 1
    operands, table, depth = [], [], 0
    for a, b, first in terms:
        assert a.dtype == b.dtype == torch.bfloat16 and a.shape == (len(result), len(b))
        assert 0 <= first <= result.shape[1] - b.shape[1]
        a, b = _left_operand(a, alone=len(terms) == 1), b if 1 in b.stride() else b.contiguous()
        operands.append((a, b))
        table += [a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride()]
        table += [len(b), first, first + b.shape[1]]
        depth += len(b) + len(b) % 2
    built, threads = library(PACKAGE, torch.bfloat16), torch.get_num_threads()
    sums = None if rounds else result
    copied = operands[0][0].stride(1) != 1
    if rounds and built.takes_passes(*map(ctypes.c_int64, (depth, len(terms), copied))):
        sums = result.new_empty_strided(result.shape, result.stride(), dtype=torch.float32)
    scratch = result.new_empty(threads, built.scratch_size(), dtype=torch.float32)
    c_terms = (ctypes.c_int64 * len(table))(*table)
    arguments = _Product(
        ctypes.addressof(c_terms),
        None if sums is None else sums.data_ptr(),
        result.data_ptr() if rounds else None,
        scratch.data_ptr(),
        *(len(terms), *result.shape, result.stride(0), adds, threads, scale),
    )
    call(name, arguments, *extra, package=PACKAGE, dtype=torch.bfloat16)
    return result


def _left_operand(a: Tensor, alone: bool) -> Tensor:
    """Return `a` in a form that the kernel reads. Only a term that is `alone` may be transposed."""
    if alone and a.stride(0) == 1 and a.stride(1) != 1:
        return a
    if a.stride(1) != 1:
        a = a.clone(memory_format=torch.contiguous_format)
    # The kernel reads two values at a time.
    return F.pad(a, (0, 1)).contiguous() if a.shape[1] % 2 else a
