"""Computes attention over a tree of segments with several calls of a flash kernel.

Each call returns an output and its log-sum-exp (`log_sums`), which is its weight when the outputs
are merged. Given the merged output and log-sum-exp, the kernel's backward pass returns exactly one
call's share of the gradients. So nothing is saved for each call, and nothing is computed again.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pulse_train.kernels import reference
from pulse_train.kernels.segments import Segments
from pulse_train.kernels.sinks import sinks_gradient
from pulse_train.kernels.triton import flash_versions
from pulse_train.kernels.triton.flash_calls import FlashCall, Rows, flash_calls
from pulse_train.kernels.triton.flash_versions import Flash, takes_head_size

#: The number of values that one Triton program merges.
_VALUES = 2048


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    window: int | None,
    sinks: Tensor | None,
    version: int = 2,
) -> Tensor:
    """As `reference.attend`, with that `version` of FlashAttention."""
    if not takes_head_size(q.shape[-1]):
        return reference.attend(q, k, v, segments, window, sinks)
    calls = segments.planned(flash_calls, window)
    return _Attention.apply(q, k, v, sinks, calls, flash_versions.load(version))


class _Attention(torch.autograd.Function):
    """Runs the flash calls of a micro-batch, and merges their outputs or gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        calls: list[FlashCall],
        flash: Flash,
    ) -> Tensor:
        if len(calls) == 1 and sinks is None:
            output, log_sums, *ctx.random_state = _flash(flash, calls[0], q, k, v)
        else:
            merged = q.new_zeros(q.shape, dtype=torch.float32)
            log_sums = merged.new_full((q.shape[1], len(q)), -torch.inf)
            if sinks is not None:
                # A sink is like an earlier call whose output was zero.
                log_sums.copy_(sinks[:, None])
            for call in calls:
                part, part_log_sums, *ctx.random_state = _flash(flash, call, q, k, v)
                merge(merged, log_sums, call.queries, part, part_log_sums)
            output = merged.to(q.dtype)
        ctx.save_for_backward(q, k, v, output, log_sums, sinks)
        ctx.calls, ctx.flash = calls, flash
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (*saved, sinks), calls, grad_sinks = ctx.saved_tensors, ctx.calls, None
        if ctx.needs_input_grad[3]:
            grad_sinks = sinks_gradient(gradient, saved[3], saved[4].T, sinks)
        of_call = partial(_flash_backward, ctx.flash, ctx.random_state)
        if len(calls) == 1:
            return *of_call(calls[0], gradient, *saved), grad_sinks, None, None
        totals = [t.new_zeros(t.shape, dtype=torch.float32) for t in saved[:3]]
        for call in calls:
            parts = of_call(call, gradient, *saved)
            places = call.queries, call.keys, call.keys
            for total, rows, part in zip(totals, places, parts, strict=True):
                if isinstance(rows, slice):
                    total[rows].add_(part)
                else:
                    total.index_add_(0, rows, part.float())
        return *(total.to(gradient.dtype) for total in totals), grad_sinks, None, None


def _flash(flash: Flash, call: FlashCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Return the output `[Q, heads, D]`, its log-sum-exp `[heads, Q]`, and two RNG tensors."""
    return flash.forward(
        q[call.queries], k[call.keys], v[call.keys], **_settings(call), return_debug_mask=False
    )[:4]


def _flash_backward(
    flash: Flash, random_state: list[Tensor], call: FlashCall, gradient: Tensor, *saved: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, output, log_sums = saved
    rows, keys = call.queries, call.keys
    return flash.backward(
        *(gradient[rows], q[rows], k[keys], v[keys], output[rows], log_sums[:, rows].contiguous()),
        **_settings(call),
        rng_state=random_state[0],
        unused=random_state[1],
    )


def _settings(call: FlashCall) -> dict[str, Any]:
    return {
        "cum_seq_q": call.query_edges,
        "cum_seq_k": call.key_edges,
        "max_q": call.most_queries,
        "max_k": call.most_keys,
        "dropout_p": 0.0,
        "is_causal": (call.before, call.after) == (-1, 0),
        "window_size_left": call.before,
        "window_size_right": call.after,
    }


def merge(
    output: Tensor, log_sums: Tensor, rows: Rows, part: Tensor, part_log_sums: Tensor
) -> None:
    """Merge a call's results into `rows` of the fp32 `output [T, heads, D]` and `log_sums`."""
    count, heads, width = part.shape
    first, numbers = (rows.start, None) if isinstance(rows, slice) else (0, rows)
    columns = triton.next_power_of_2(width)
    _merge[(triton.cdiv(count * heads, _VALUES // columns),)](
        *(output, output, log_sums, part.contiguous(), part_log_sums.contiguous(), numbers),
        *(first, count, len(output), heads, width, _VALUES // columns, columns),
    )


@triton.jit(do_not_specialize=["first", "count", "tokens"])
def _merge(
    before: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    part: tl.tensor,
    part_log_sums: tl.tensor,
    numbers: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    query, head, column = row // HEADS, row % HEADS, tl.arange(0, COLUMNS)[None, :]
    token = first + query if numbers is None else tl.load(numbers + query, query < count, 0)
    old = tl.load(log_sums + head * tokens + token, query < count, 0.0)
    new = tl.load(part_log_sums + head * count + query, query < count, 0.0)
    peak = tl.maximum(old, new)
    old, new = tl.exp(old - peak), tl.exp(new - peak)
    at, inside = (token * HEADS + head) * WIDTH + column, (query < count) & (column < WIDTH)
    values = tl.load(before + at, inside) * (old / (old + new))
    values += tl.load(part + row * WIDTH + column, inside).to(tl.float32) * (new / (old + new))
    tl.store(output + at, values, inside)
    # Several threads read each log-sum-exp, and all must have done so before one replaces it.
    tl.debug_barrier()
    tl.store(log_sums + head * tokens + token, peak + tl.log(old + new), query < count)
