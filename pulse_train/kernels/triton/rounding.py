"""Rounds master weights to bf16 in one pass over memory. `kernels/rounding.py` explains how."""

import triton
import triton.language as tl
from torch import Tensor

from pulse_train.kernels.rounding import SPREAD

#: The number of values for one Triton program.
_VALUES = 2048


def round_weights(master: Tensor, weights: Tensor) -> Tensor:
    assert master.shape == weights.shape and master.is_contiguous() and weights.is_contiguous()
    size = master.numel()
    _round[(triton.cdiv(size, _VALUES),)](master, weights, size, SPREAD, _VALUES)
    return weights


@triton.jit
def _round(
    master: tl.tensor,
    weights: tl.tensor,
    size: tl.tensor,
    SPREAD: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    values = tl.load(master + at, at < size)
    bits = values.to(tl.int32, bitcast=True)
    dither = ((bits >> 16) * SPREAD) & 0xFFFF
    upper_half = ((bits + dither) & -0x10000).to(tl.float32, bitcast=True)
    tl.store(weights + at, tl.where(values == values, upper_half, values), at < size)
