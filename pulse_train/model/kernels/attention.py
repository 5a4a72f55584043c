"""Causal attention within each sample of a micro-batch, with no mask over the whole of it."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pulse_train.model.kernels.compiled import attention as compiled
from pulse_train.model.kernels.compiled.library import serves

#: Queries in one call where a sliding window needs a mask.
_BAND = 512


class Span(NamedTuple):
    """Some queries and the keys they attend to, in one call of the CPU's fused kernel."""

    queries: slice
    keys: slice
    #: The keys include the queries' own tokens. Each query is in exactly one such span.
    own: bool
    #: Where a window hides some keys: the first query's position less the first key's.
    lead: int | None = None


class Segments:
    """Who attends to whom: a token sees its segment's ancestors, and its segment up to itself.

    `edges` and `parents` are those of `MicroBatch`.
    """

    def __init__(self, edges: list[int], parents: list[int], device: torch.device) -> None:
        self._bounds, self._parents, self._device = list(pairwise(edges)), parents, device
        self._depths: list[int] = []
        for parent in parents:
            self._depths.append(0 if parent < 0 else self._reach(parent))
        self._reaches = [self._reach(segment) for segment in range(len(parents))]
        self._spans: dict[int | None, list[Span]] = {}
        self._tilings: dict[int, compiled.Tiling] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
        """`q [T, heads, D]` over `k` and `v` `[T, kv_heads, D]`, giving `[T, heads, D]`."""
        longest = max(self._reaches)
        if window is not None and window >= longest:
            window = None
        if not dropout and serves(q, k, v):
            if (group := q.shape[1] // k.shape[1]) not in self._tilings:
                tiling = compiled.Tiling.of(self._path_rows, self._depths, self._reaches, group)
                self._tilings[group] = tiling
            return compiled.attend(q, k, v, self._tilings[group], window or longest)
        if q.is_cpu and not dropout:
            if window not in self._spans:
                self._spans[window] = list(self._cut(window))
            return _SpanAttention.apply(q, k, v, self._spans[window], window)
        if max(self._parents) < 0 or not torch.is_grad_enabled():
            return self._along_paths(q, k, v, window, dropout, longest)
        # Each branch gets a copy of its prefix's keys: far too much to keep for every layer.
        return checkpoint(self._along_paths, q, k, v, window, dropout, longest, use_reentrant=False)

    def _along_paths(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float, longest: int
    ) -> Tensor:
        """Each segment as a sequence of its own, with the keys of its whole path."""
        if max(self._parents) >= 0:
            k, v = k[self._path_rows], v[self._path_rows]
        if has_flash(q) and not dropout:
            from torch.nn.attention.varlen import varlen_attn

            # The kernel aligns each segment's last query with its path's last key.
            most = max(stop - start for start, stop in self._bounds)
            sight = (-1 if window is None else window - 1, 0)
            query_edges, key_edges = self._flash_edges
            output = varlen_attn(
                q, k, v, query_edges, key_edges, most, longest, window_size=sight, enable_gqa=True
            )
            return cast(Tensor, output)
        return self._one_by_one(q, k, v, window, dropout)

    def _reach(self, segment: int) -> int:
        """The length of the path from a root to the segment's end."""
        start, stop = self._bounds[segment]
        return self._depths[segment] + stop - start

    @cached_property
    def _path_rows(self) -> Tensor:
        """For each segment in turn, the rows of its ancestors and its own."""
        paths: list[Tensor] = []
        for bounds, parent in zip(self._bounds, self._parents, strict=True):
            own = torch.arange(*bounds)
            paths.append(own if parent < 0 else torch.cat([paths[parent], own]))
        return to_device(torch.cat(paths), self._device)

    @cached_property
    def _flash_edges(self) -> Tensor:
        queries = [0, *(stop for _, stop in self._bounds)]
        keys = [0, *accumulate(self._reaches)]
        return to_device(torch.tensor([queries, keys], dtype=torch.int32), self._device)

    def _one_by_one(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float
    ) -> Tensor:
        """For dropout, and for GPUs and types that the flash kernel does not serve."""
        groups = q.shape[1] // k.shape[1]
        keys, values = (t.repeat_interleave(groups, 1).split(self._reaches) for t in (k, v))
        queries = q.split([stop - start for start, stop in self._bounds])
        outputs = []
        for depth, *tensors in zip(self._depths, queries, keys, values, strict=True):
            mask = None
            if depth or window is not None:
                mask = visible(len(tensors[0]), len(tensors[1]), depth, window, q.device)
            query, key, value = map(_heads_first, tensors)
            output = F.scaled_dot_product_attention(query, key, value, mask, dropout, mask is None)
            outputs.append(_tokens_first(output))
        return torch.cat(outputs)

    def _cut(self, window: int | None) -> Iterator[Span]:
        """Spans that cover each visible pair once. A query's own span comes before its others."""
        below: list[list[int]] = [[] for _ in self._bounds]
        for segment, (start, stop) in enumerate(self._bounds):
            if window is None or stop - start <= window:
                yield Span(slice(start, stop), slice(start, stop), own=True)
            else:
                yield from self._bands(segment, segment, window)
            ancestor = self._parents[segment]
            while ancestor >= 0:
                below[ancestor].append(segment)
                ancestor = self._parents[ancestor]
        for ancestor, segments in enumerate(below):
            if not segments:
                continue
            if window is None or max(map(self._reach, segments)) - self._depths[ancestor] <= window:
                # In depth-first order, all descendants lie together behind their ancestor.
                start, stop = self._bounds[ancestor]
                yield Span(slice(stop, self._bounds[segments[-1]][1]), slice(start, stop), False)
            else:
                for segment in segments:
                    yield from self._bands(segment, ancestor, window)

    def _bands(self, asking: int, asked: int, window: int) -> Iterator[Span]:
        """The spans of one segment's queries over one segment's keys, worked out in positions."""
        query_row = self._bounds[asking][0] - self._depths[asking]
        key_row = self._bounds[asked][0] - self._depths[asked]
        end = min(self._reach(asking), self._reach(asked) + window - 1)
        for first in range(self._depths[asking], end, _BAND):
            last = min(first + _BAND, end)
            low, high = max(self._depths[asked], first - window + 1), min(self._reach(asked), last)
            queries = slice(query_row + first, query_row + last)
            yield Span(queries, slice(key_row + low, key_row + high), asking == asked, first - low)


def has_flash(q: Tensor) -> bool:
    return (
        q.is_cuda
        and q.dtype != torch.float32
        and q.shape[-1] % 8 == 0
        and q.shape[-1] <= 256
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def visible(queries: int, keys: int, lead: int, window: int | None, device: torch.device) -> Tensor:
    """`[queries, keys]`, true where a query may look. The first query is `lead` past key 0."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(lead)
    return mask if window is None else mask.triu_(lead - window + 1)


def _heads_first(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[None]


def _tokens_first(batch: Tensor) -> Tensor:
    return batch[0].transpose(0, 1)


def _settings(span: Span, window: int | None, like: Tensor) -> dict[str, Any]:
    if span.lead is None:
        return {"dropout_p": 0.0, "is_causal": span.own}
    shape = (span.queries.stop - span.queries.start, span.keys.stop - span.keys.start)
    hidden = ~visible(*shape, span.lead, window, like.device)
    mask = like.new_zeros(shape).masked_fill_(hidden, -torch.inf)
    return {"dropout_p": 0.0, "is_causal": False, "attn_mask": mask}


class _SpanAttention(torch.autograd.Function):
    """The CPU's fused kernel on each span, merged by the logarithms of the softmax sums.

    Given the merged output and logarithm, the kernel's backward pass on a span yields exactly
    that span's share of the gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: list[Span], window: int | None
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
        ctx.save_for_backward(q, k, v, output, log_sums)
        ctx.spans, ctx.window = spans, window
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        q, k, v, output, log_sums = ctx.saved_tensors
        # The kernel gives each thread whole key-value heads, and three do not keep two busy.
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
        return *(total.to(q.dtype) for total in totals), None, None
