"""Rounds master weights to bf16 in one pass over memory. `kernels/rounding.py` explains how."""

import triton
import triton.language as tl
from torch import Tensor

from pulse_train.kernels import rounding

#: The number of values for one Triton program.
_VALUES = 2048


def round_weights(master: Tensor, weights: Tensor) -> Tensor:
    assert master.shape == weights.shape and master.is_contiguous() and weights.is_contiguous()
    # Triton loads whole vectors only if the size is a multiple of 16. Torch takes the rest.
    size = master.numel() - master.numel() % 16
    if size:
        _round[(triton.cdiv(size, _VALUES),)](master, weights, size, rounding.SPREAD, _VALUES)
    if size < master.numel():
        rounding.round_weights(master.view(-1)[size:], weights.view(-1)[size:])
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
