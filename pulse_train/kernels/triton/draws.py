"""Draws the next token without sorting the vocabulary. `decoding.draws` defines the draw.

For top-p, we take the winner among all tokens, and add up the probability of those that are
likelier. If that is too much, the winner and all below it are out, and we try again. That ends with
the winner among the kept tokens, usually at the first try.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pulse_train.kernels.decoding import draws

#: The number of logits that a program takes at a time.
_VALUES = 4096
_MIX_FIRST = tl.constexpr(draws.MIX_FIRST)
_MIX_SECOND = tl.constexpr(draws.MIX_SECOND)
_GOLDEN = tl.constexpr(draws.GOLDEN)


def choose_tokens(
    logits: Tensor, keys: Tensor, positions: Tensor, filters: draws.Filters
) -> tuple[Tensor, Tensor]:
    rows, width = logits.shape
    tokens, log_probs = keys.new_empty(rows), logits.new_empty(rows, dtype=torch.float32)
    _choose[(rows,)](
        *(logits.contiguous(), keys.contiguous(), positions.contiguous()),
        *(draws.top_k_floors(logits, filters), tokens, log_probs),
        *(filters.scale, float(filters.top_p), filters.log_min_p),
        WIDTH=width,
        GREEDY=not filters.temperature,
        TOP_P=bool(filters.temperature) and filters.top_p < 1,
        COLUMNS=min(triton.next_power_of_2(width), _VALUES),
        num_warps=16,
        # Left to itself, the assembler takes half as many and spills.
        maxnreg=128,
    )
    return tokens, log_probs


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _MIX_FIRST
    bits = (bits ^ (bits >> 13)) * _MIX_SECOND
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(bits: tl.tensor) -> tl.tensor:
    uniform = ((bits >> 1).to(tl.int32).to(tl.float32) + 0.5) * (1 / 2147483648)
    uniform = tl.minimum(uniform, 1 - 1 / 16777216)
    # Near 0, `1 - uniform` would lose the low bits, so the logarithm comes from its series.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _choose(
    logits: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    floors: tl.tensor,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    scale: tl.tensor,
    top_p: tl.tensor,
    log_min_p: tl.tensor,
    WIDTH: tl.constexpr,
    GREEDY: tl.constexpr,
    TOP_P: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    logits += row * WIDTH
    floor = -float("inf")
    if floors is not None:
        floor = tl.load(floors + row)

    peaks = tl.full((COLUMNS,), -float("inf"), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        values = tl.load(logits + first + lane, first + lane < WIDTH, -float("inf")).to(tl.float32)
        peaks = tl.maximum(peaks, values)
    peak = tl.max(peaks, 0)

    sums, top_k_sums = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        values = tl.load(logits + first + lane, first + lane < WIDTH, -float("inf")).to(tl.float32)
        weights = tl.exp((values - peak) * scale)
        sums += weights
        top_k_sums += tl.where(values >= floor, weights, 0.0)
    total, limit = tl.sum(sums, 0), top_p * tl.sum(top_k_sums, 0)

    key, position = tl.load(keys + row), tl.load(positions + row).to(tl.uint32)
    first_seed = _mix(key.to(tl.uint32) ^ _mix(position + _GOLDEN))
    second_seed = _mix((key >> 32).to(tl.uint32) + first_seed)
    token = -1
    chosen = -float("inf")
    while token < 0:
        best = tl.full((COLUMNS,), -float("inf"), tl.float32)
        winners = tl.zeros((COLUMNS,), tl.int32)
        for first in range(0, WIDTH, COLUMNS):
            ids = first + lane
            values = tl.load(logits + ids, ids < WIDTH, -float("inf")).to(tl.float32)
            scores = values
            if not GREEDY:
                scaled = (values - peak) * scale
                noise = _gumbel(_mix(_mix(ids.to(tl.uint32) ^ first_seed) + second_seed))
                kept = (values >= floor) & (scaled >= log_min_p) & (values > chosen)
                scores = tl.where(kept, scaled + noise, -float("inf"))
            winners = tl.where(scores > best, ids, winners)
            best = tl.where(scores > best, scores, best)
        top_score = tl.max(best, 0)
        token = tl.min(tl.where(best == top_score, winners, WIDTH - 1), 0)
        chosen = tl.load(logits + token).to(tl.float32)
        if TOP_P:
            above = tl.zeros((COLUMNS,), tl.float32)
            for first in range(0, WIDTH, COLUMNS):
                ids = first + lane
                values = tl.load(logits + ids, ids < WIDTH, -float("inf")).to(tl.float32)
                above += tl.where(values > chosen, tl.exp((values - peak) * scale), 0.0)
            likelier = tl.sum(above, 0)
            # Logits that are not finite leave no candidate. The loop must end then too.
            rejected = (likelier >= limit) & (chosen < peak) & (top_score > -float("inf"))
            token = tl.where(rejected, -1, token)
    tl.store(tokens + row, token)
    tl.store(log_probs + row, (chosen - peak) * scale - tl.log(total))
