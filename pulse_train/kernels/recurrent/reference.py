"""The recurrent kernels in torch, for any device. They compute in fp32.

Both keep only their inputs for the backward pass, since their intermediate tensors would take
more memory than all the rest of a layer.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pulse_train.kernels.recurrent.plans import Level, cut, levels_of, take_rows, taps_of
from pulse_train.kernels.segments import Segments, to_device

#: Added to the squared length of a query or a key.
EPSILON = 1e-6
#: A decay below exp of this counts as zero. Denormal products are very slow on a CPU.
_FORGOTTEN = -44.0


class _Layout(NamedTuple):
    """The tokens in another order, with more rows between them."""

    #: The token in each row, counted from 1. A 0 stands for a row of zeros.
    sources: Tensor
    #: For each token, the row that holds its result.
    results: Tensor

    def arrange(self, rows: Tensor) -> Tensor:
        padded = torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])
        return take_rows(padded, self.sources).float()


def convolution(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    layout = segments.planned(_with_contexts, weight.shape[1])
    return checkpoint(_convolve, x, weight, layout, use_reentrant=False, preserve_rng_state=False)


def _with_contexts(segments: Segments, width: int) -> _Layout:
    """Put in front of each segment the rows that its first token reads."""
    taps, sources, results = taps_of(segments, width), [], []
    for number, rows in enumerate(segments.rows):
        own = torch.arange(rows.start, rows.stop)
        sources += [taps[rows.start, :-1], own]
        results.append(own + number * (width - 1))
    indices = torch.cat(sources) + 1, torch.cat(results)
    return _Layout(*(to_device(index, segments.device) for index in indices))


def _convolve(x: Tensor, weight: Tensor, layout: _Layout) -> Tensor:
    rows, weights = layout.arrange(x), weight.float().T.contiguous()
    count = len(rows) - len(weights) + 1
    total = rows[:count] * weights[0]
    for tap in range(1, len(weights)):
        total = torch.addcmul(total, rows[tap : tap + count], weights[tap])
    return F.silu(total).to(x.dtype).index_select(0, layout.results)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments
) -> Tensor:
    arguments = q, k, v, g, beta, *segments.planned(_in_chunks)
    return checkpoint(_chunked, *arguments, use_reentrant=False, preserve_rng_state=False)


def _in_chunks(segments: Segments) -> tuple[_Layout, list[Level]]:
    """Lay the tokens out as `[chunks, size]`, one level of the tree of chunks after the other."""
    # Each segment's last chunk is padded, so short segments get short chunks.
    size = next((size for size in (16, 32) if segments.tokens <= size * len(segments)), 64)
    levels = levels_of(*cut(segments, size), segments.device)
    bounds = torch.tensor([(run.start, run.stop) for level in levels for run in level.runs])
    rows = bounds[:, :1] + torch.arange(size)
    sources = torch.where(rows < bounds[:, 1:], rows + 1, 0)
    results = sources.flatten().argsort()[-segments.tokens :]
    return _Layout(*(to_device(index, segments.device) for index in (sources, results))), levels


def _chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, layout: _Layout, levels: list[Level]
) -> Tensor:
    """Within a chunk, the rank-one updates of the state solve a triangular system."""
    dtype, group = v.dtype, v.shape[1] // q.shape[1]
    # Each becomes [chunks, heads, size, width]. A row of zeros leaves the state as it is.
    q, k, v, g, beta = (
        layout.arrange(tensor).transpose(1, 2).contiguous()
        for tensor in (q, k, v, g[..., None], beta[..., None])
    )
    q, k = _unit(q) * q.shape[-1] ** -0.5, _unit(k)
    q, k, qk, kk = (t.repeat_interleave(group, 1) for t in (q, k, q @ k.mT, k @ k.mT))

    # Sum each span of g on its own. A difference of running sums would cancel in a fast decay.
    g, lower = g.clamp(min=2 * _FORGOTTEN), g.new_ones(g.shape[2], g.shape[2]).tril()
    between, since_start = _decay(lower @ (g * lower.tril(-1))) * lower, _decay(lower @ g)
    identity = torch.eye(len(lower), device=g.device)
    system = (beta * between * kk).tril(-1)
    solver = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    terms = (
        solver * beta.mT,
        v,
        since_start * q,
        since_start * k,
        between * qk,
        between[:, :, -1:] * k.mT,
        since_start[:, :, -1:],
    )

    outputs, state = [], None
    pieces = (term.split([len(level.runs) for level in levels]) for term in terms)
    for level, (solver, v, q, k, scores, k_at_end, kept) in zip(
        levels, zip(*pieces, strict=True), strict=True
    ):
        if (state := level.initial_states(state)) is None:
            updates = solver @ v
            outputs.append(scores @ updates)
            state = k_at_end @ updates
        else:
            updates = solver @ (v - k @ state)
            outputs.append(scores @ updates + q @ state)
            state = torch.addcmul(k_at_end @ updates, kept, state)
    output = torch.cat(outputs).to(dtype).transpose(1, 2).flatten(0, 1)
    return output.index_select(0, layout.results)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt()


def _decay(logarithms: Tensor) -> Tensor:
    return logarithms.masked_fill(logarithms < _FORGOTTEN, -torch.inf).exp()
