"""Computes attention with one call of torch's fused CPU kernel for each span of tokens."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pulse_train.kernels.segments import Segments, visible
from pulse_train.kernels.sinks import merge_sinks, sinks_gradient

#: Queries in one call where a sliding window needs a mask.
_BAND = 512


class Span(NamedTuple):
    """Some queries and the keys they attend to, in one call of the CPU's fused kernel."""

    queries: slice
    keys: slice
    #: The keys include the queries' own tokens. Each query is in exactly one such span.
    own: bool
    #: Set if a window hides some keys: the first query's position minus the first key's.
    lead: int | None = None


def attend(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, sinks: Tensor | None
) -> Tensor:
    return _SpanAttention.apply(q, k, v, sinks, segments.planned(_spans, window), window)


def _spans(segments: Segments, window: int | None) -> list[Span]:
    """Return spans that cover each (query, key) pair once. A query's `own` span comes first."""
    spans: list[Span] = []
    descendants_of: dict[int, list[int]] = {}
    for segment, rows in enumerate(segments.rows):
        if window is None or len(rows) <= window:
            spans.append(Span(slice(rows.start, rows.stop), slice(rows.start, rows.stop), own=True))
        else:
            spans += _bands(segments, segment, segment, window)
        for ancestor in segments.ancestors(segment):
            descendants_of.setdefault(ancestor, []).append(segment)
    for ancestor, descendants in descendants_of.items():
        rows, longest = (
            segments.rows[ancestor],
            max(segments.positions[d].stop for d in descendants),
        )
        if window is None or longest - segments.positions[ancestor].start <= window:
            # In depth-first order, the descendants directly follow their ancestor.
            queries = slice(rows.stop, segments.rows[descendants[-1]].stop)
            spans.append(Span(queries, slice(rows.start, rows.stop), own=False))
        else:
            for segment in descendants:
                spans += _bands(segments, segment, ancestor, window)
    return spans


def _bands(segments: Segments, q_segment: int, k_segment: int, window: int) -> Iterator[Span]:
    """Yield the spans in which segment `q_segment` attends to segment `k_segment` in a window."""
    queries, keys = segments.positions[q_segment], segments.positions[k_segment]
    query_row = segments.rows[q_segment].start - queries.start
    key_row = segments.rows[k_segment].start - keys.start
    end = min(queries.stop, keys.stop + window - 1)
    for first in range(queries.start, end, _BAND):
        last = min(first + _BAND, end)
        low, high = max(keys.start, first - window + 1), min(keys.stop, last)
        band = slice(query_row + first, query_row + last)
        yield Span(band, slice(key_row + low, key_row + high), q_segment == k_segment, first - low)


def _heads_first(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[None]


def _tokens_first(batch: Tensor) -> Tensor:
    return batch[0].transpose(0, 1)


def _settings(span: Span, window: int | None, like: Tensor) -> dict[str, Any]:
    if span.lead is None:
        return {"dropout_p": 0.0, "is_causal": span.own}
    shape = (span.queries.stop - span.queries.start, span.keys.stop - span.keys.start)
    masked = ~visible(*shape, span.lead, window, like.device)
    mask = like.new_zeros(shape).masked_fill_(masked, -torch.inf)
    return {"dropout_p": 0.0, "is_causal": False, "attn_mask": mask}


class _SpanAttention(torch.autograd.Function):
    """Runs the fused kernel on each span, and merges the outputs by their log-sum-exp.

    Given the merged output and log-sum-exp, the kernel's backward pass on a span returns exactly
    that span's share of the gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        spans: list[Span],
        window: int | None,
    ) -> Tensor:
        output = q.new_empty(q.shape)
        log_sums = q.new_empty(q.shape[:2], dtype=torch.float32)
        for span in spans:
            rows = span.queries
            inputs = map(_heads_first, (q[rows], k[span.keys], v[span.keys]))
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *inputs, **_settings(span, window, q)
            )
            part, log_sum = map(_tokens_first, results)
            if span.own:
                output[rows], log_sums[rows] = part, log_sum
            else:
                output[rows].lerp_(
                    part, (log_sum - log_sums[rows]).sigmoid_()[..., None].to(q.dtype)
                )
                log_sums[rows] = torch.logaddexp(log_sums[rows], log_sum)
        if sinks is not None:
            merge_sinks(output, log_sums, sinks)
        ctx.save_for_backward(q, k, v, output, log_sums, sinks)
        ctx.spans, ctx.window = spans, window
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        q, k, v, output, log_sums, sinks = ctx.saved_tensors
        # Each thread gets whole key-value heads. If they do not divide evenly, repeat the heads.
        copies = q.shape[1] // k.shape[1] if k.shape[1] % torch.get_num_threads() else 1
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        totals = [t.new_zeros(t.shape, dtype=torch.float32) for t in (q, k, v)]
        for span in ctx.spans:
            rows, keys = span.queries, span.keys
            inputs = (gradient[rows], q[rows], k[keys], v[keys], output[rows], log_sums[rows])
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *map(_heads_first, inputs), **_settings(span, ctx.window, q)
            )
            for total, at, part in zip(totals, (rows, keys, keys), parts, strict=True):
                total[at] += _tokens_first(part)
        totals[1:] = (total.unflatten(1, (-1, copies)).sum(2) for total in totals[1:])
        grad_sinks = None if sinks is None else sinks_gradient(gradient, output, log_sums, sinks)
        return *(total.to(q.dtype) for total in totals), grad_sinks, None, None
