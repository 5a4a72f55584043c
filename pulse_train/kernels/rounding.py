"""Rounds fp32 master weights to bf16 in a way that keeps small updates.

A pretrained weight lies exactly on a bf16 value. Rounding to the nearest value would hide all its
updates until they add up to half a gap between two values, which at a low learning rate takes
hundreds of steps. The model would lag behind its master weights, and Adam would overshoot.

So the rounding is dithered. Each gap has a threshold of its own, above which a weight rounds up,
and the thresholds are spread evenly. If many weights move by a tenth of their gap, a tenth of them
take the next value. The threshold depends only on the value, so the result is the same on every
layout and after a resume.
"""

import torch
from torch import Tensor

#: 2^16 over the golden ratio. Its multiples spread most evenly over 16 bits.
SPREAD = 40503
#: Elements to round at a time. On a CPU the number is for each thread, so that all threads have
#: work and their temporaries stay in the cache.
_CPU_PIECE, _GPU_PIECE = 1 << 16, 1 << 26


def round_weights(master: Tensor, weights: Tensor) -> Tensor:
    """Write the fp32 `master` to the bf16 `weights`, and return those. Both are contiguous."""
    size = _CPU_PIECE * torch.get_num_threads() if master.is_cpu else _GPU_PIECE
    pieces = zip(master.detach().view(-1).split(size), weights.view(-1).split(size), strict=True)
    for values, rounded in pieces:
        # A bf16 number is the upper half of a float. The dither may carry into that half.
        bits = values.view(torch.int32)
        dither = (bits >> 16).mul_(SPREAD).bitwise_and_(0xFFFF)
        upper_half = dither.add_(bits).bitwise_and_(~0xFFFF).view(torch.float32)
        # The carry could turn a NaN into a number.
        rounded.copy_(torch.where(values.isnan(), values, upper_half))
    return weights
