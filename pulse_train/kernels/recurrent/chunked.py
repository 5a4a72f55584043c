"""The gated delta rule in chunks of tokens, in fp32.

Take one head and one chunk, which starts from the state `S`. Token `j` adds `beta_j k_j r_j` to
the state, where its residual `r_j` is `v_j` less what the state holds for `k_j`. Let `a_i` be the
decay from the chunk's start to token `i`, and `W_ij` be `beta_j` times the decay from `j` to `i`.
With the tokens as rows, and `*` for a product by elements:

    R  = V - a * K S - strictly_lower(W * K K^T) R        a triangular system for the residuals
    O  =     a * Q S +          lower(W * Q K^T) R        the outputs
    S' = a_last S + (W_last * K)^T R                      the state at the chunk's end

`R` is linear in `S`, so `S'` is a matrix times `S` plus a term. Neither depends on `S`. All chunks
compute these two at once, a `Scan` passes the state along, and all chunks then compute their
outputs at once. The backward pass is written out, since autograd's takes twice the launches.

Queries and keys get the same treatment, so they are stacked, as `[..., 2, C, K]`. Other tensors are
`[N, H, G, C, ...]`, for `N` chunks of `C` tokens and `H` key heads with `G` value heads each.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.kernels.recurrent.plans import Chunks, chunks_of
from pulse_train.kernels.segments import Segments, to_device

#: See `reference.scan`.
Scan = Callable[[Tensor, Tensor, Chunks, bool], Tensor]

#: Its square is added to the squared length of a query or a key.
_SHORTEST = 1e-3
#: On a CPU, where denormal products are very slow, a decay below exp of this counts as zero.
_FORGOTTEN = -44.0


def delta_rule(
    scan: Scan, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments
) -> Tensor:
    return _DeltaRule.apply(q, k, v, g, beta, segments.planned(chunks_of), scan)


def final_states(
    scan: Scan, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments
) -> Tensor:
    """Return the fp32 state `[segments, Hv, Dk, Dv]` after each segment. It has no gradient."""
    chunks = segments.planned(chunks_of)
    # The state does not depend on the queries, so the keys stand in for them.
    qk, values = _in_chunks(k, k, v, chunks)
    gates = _gates(g, beta, k.shape[1], chunks)
    parts, coefficients = _solve(qk, values, _lengths(qk), gates, chunks, scan)
    last_tokens = to_device(torch.tensor([rows[-1] for rows in segments.rows]), k.device)
    last = chunks.places[0][last_tokens]
    kept = parts.decays[last][..., -1:, :1] * parts.starts[last]
    return (kept + coefficients.final_keys[last].mT @ parts.residuals[last]).flatten(1, 2)


def _lengths(qk: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(qk, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.hypot(norms, norms.new_full((), _SHORTEST))


class _DeltaRule(torch.autograd.Function):
    """Keeps its inputs, and computes all else again: that would outweigh the rest of the layer."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        chunks: Chunks,
        scan: Scan,
    ) -> Tensor:
        qk, values = _in_chunks(q, k, v, chunks)
        lengths = _lengths(qk)
        gates = _gates(g, beta, q.shape[1], chunks)
        ctx.save_for_backward(q, k, v, lengths, gates)
        ctx.chunks, ctx.scan = chunks, scan

        parts, coefficients = _solve(qk, values, lengths, gates, chunks, scan)
        scale = q.shape[2] ** -0.5
        output = coefficients.decayed[..., 0, :, :] @ parts.starts
        _add_product(output, coefficients.scores[..., 0, :, :], parts.residuals, scale, keep=scale)
        return _by_token(output, chunks).flatten(1, 2).to(v.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        q, k, v, lengths, gates = ctx.saved_tensors
        chunks, scale = ctx.chunks, q.shape[2] ** -0.5
        parts, coefficients = _solve(*_in_chunks(q, k, v, chunks), lengths, gates, chunks, ctx.scan)
        # The equations for O and R have the same form, so their gradients are stacked too.
        of_sides = parts.residuals.new_empty(*coefficients.scores.shape[:-1], v.shape[2])
        of_output = gradient.unflatten(1, (q.shape[1], -1))[chunks.tokens].movedim(1, -2)
        factors = scale * chunks.real[:, None, None, :, None]
        of_output = torch.mul(of_output, factors, out=of_sides[..., 0, :, :])
        of_values, of_ends = _through_states(coefficients, of_output, chunks, ctx.scan)
        del coefficients
        torch.neg(of_values, out=of_sides[..., 1, :, :])
        of_values = _by_token(of_values, chunks).flatten(1, 2)

        of_qk, of_weights = _through_products(parts, of_sides, of_ends)
        of_g, of_beta = _by_token(_through_weights(parts, of_weights, chunks), chunks).unbind(-1)
        along = (of_qk * parts.qk).sum(-1, keepdim=True)
        of_qk.addcmul_(along, parts.qk, value=-1).div_(lengths)
        of_qk = _by_token(of_qk.squeeze(2), chunks).movedim(2, 0)
        of_q, of_k = of_qk.to(q.dtype, memory_format=torch.contiguous_format)
        return of_q, of_k, of_values, of_g.flatten(1), of_beta.flatten(1), None, None


class _Parts(NamedTuple):
    """What the gradients of Q, K, g and beta are computed from."""

    #: `[N, H, 1, 2, C, K]`: Q and K, at length 1.
    qk: Tensor
    #: `[..., C, 1 + C]`: column 0 is `a`, and the others are the decays from token to token.
    decays: Tensor
    #: `[..., 1, 1 + C]`: a one, and each token's beta.
    betas: Tensor
    #: Their product: `a` beside `W`.
    weights: Tensor
    #: `[N, H, 1, 2, C, C]`: `Q K^T` and `K K^T`.
    products: Tensor
    #: `[..., K, V]`: the state at the chunk's start.
    starts: Tensor
    #: `[..., C, V]`
    residuals: Tensor


class _Coefficients(NamedTuple):
    """The matrices by which the three equations multiply `S` and `R`."""

    #: `[..., 2, C, C]`: `W * Q K^T` and `W * K K^T`.
    scores: Tensor
    #: `[..., 2, C, K]`: `a * Q` and `a * K`.
    decayed: Tensor
    #: `[..., C, K]`: `W_last * K`.
    final_keys: Tensor
    #: `[..., C, K]`: with the system solved, `R` is a term less this times `S`.
    recalled: Tensor
    #: `[..., K, K]`: `S'` is a term plus this times `S`.
    transitions: Tensor


def _in_chunks(q: Tensor, k: Tensor, v: Tensor, chunks: Chunks) -> tuple[Tensor, Tensor]:
    """Return Q and K stacked, and V, in their own dtype."""
    heads, width = q.shape[1:]
    by_head = torch.cat([q, k, v.reshape(len(v), heads, -1)], 2)[chunks.tokens]
    qk = by_head[..., : 2 * width].unflatten(-1, (1, 2, width))
    values = by_head[..., 2 * width :].unflatten(-1, (-1, v.shape[2]))
    return qk.movedim(1, -2), values.movedim(1, -2)


def _gates(g: Tensor, beta: Tensor, heads: int, chunks: Chunks) -> Tensor:
    """Return g and beta as `[2, N, H, G, 1 + C]`, each after a one.

    Both are zero in a chunk's padding, which then leaves the state as it is.
    """
    # An infinite g would give NaN in a product with zero.
    gates = torch.stack([g.clamp(min=2 * _FORGOTTEN), beta]).unflatten(2, (heads, -1))
    gates = gates[:, chunks.tokens] * chunks.real[..., None, None]
    return F.pad(gates.movedim(2, -1), (1, 0), value=1)


def _solve(
    qk: Tensor, values: Tensor, lengths: Tensor, gates: Tensor, chunks: Chunks, scan: Scan
) -> tuple[_Parts, _Coefficients]:
    qk = torch.div(qk, lengths, out=lengths.new_empty(qk.shape))
    keys, g, betas = qk[..., 1, :, :], gates[0, ..., 1:, None], gates[1, ..., None, :]
    size, width = keys.shape[-2:]

    # Sum each span of g on its own. A difference of running sums would cancel in a fast decay.
    spans = g.expand(*g.shape[:-1], 1 + size).tril()
    spans = chunks.lower.expand(*spans.shape[:-1], size) @ spans
    if spans.is_cpu:
        F.threshold(spans, _FORGOTTEN, -torch.inf, inplace=True)
    decays = spans.exp_().tril_(1)
    weights = decays * betas
    products = (qk.flatten(3, 4) @ keys.mT).unflatten(3, (2, size))
    scores = products * weights[..., None, :, 1:]
    decayed = qk * weights[..., None, :, :1]
    final_keys = keys * weights[..., -1, 1:, None]

    sides = torch.cat([decayed[..., 1, :, :], values], -1)
    solved = torch.linalg.solve_triangular(
        scores[..., 1, :, :], sides, upper=False, unitriangular=True
    )
    del sides
    recalled, residuals = solved[..., :width], solved[..., width:]
    transitions = keys.new_empty(*decays.shape[:3], width, width)
    _add_product(transitions, final_keys.mT, recalled, -1, keep=0)
    transitions.diagonal(0, -2, -1).add_(decays[..., -1, :1])
    terms = final_keys.mT @ residuals

    ends = scan(transitions.flatten(1, 2), terms.flatten(1, 2), chunks, False)
    starts = ends.index_select(0, chunks.parents).view_as(terms)
    _add_product(residuals, recalled, starts, -1)
    parts = _Parts(qk, decays, betas, weights, products, starts, residuals)
    return parts, _Coefficients(scores, decayed, final_keys, recalled, transitions)


def _through_states(
    coefficients: _Coefficients, of_output: Tensor, chunks: Chunks, scan: Scan
) -> tuple[Tensor, Tensor]:
    """Return the gradients of V, and of the state at each chunk's end."""
    scores, decayed, final_keys, recalled, transitions = coefficients
    of_residuals = scores[..., 0, :, :].mT @ of_output
    of_starts = decayed[..., 0, :, :].mT @ of_output
    _add_product(of_starts, recalled.mT, of_residuals, -1)
    of_ends = scan(transitions.flatten(1, 2), of_starts.flatten(1, 2), chunks, True)
    of_ends = of_ends[1:].view_as(of_starts)
    _add_product(of_residuals, final_keys, of_ends)
    del of_starts
    of_values = torch.linalg.solve_triangular(
        scores[..., 1, :, :].mT, of_residuals, upper=True, unitriangular=True
    )
    return of_values, of_ends


def _through_products(parts: _Parts, of_sides: Tensor, of_ends: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `parts.qk` and `parts.weights`."""
    qk, keys, weights = parts.qk, parts.qk[..., 1, :, :], parts.weights
    of_scores = (of_sides.flatten(3, 4) @ parts.residuals.mT).unflatten(3, (2, -1))
    # The system has ones on its diagonal, whatever the scores are there.
    of_scores[..., 1, :, :].diagonal(0, -2, -1).zero_()
    of_decayed = (of_sides.flatten(3, 4) @ parts.starts.mT).unflatten(3, (2, -1))
    of_final_keys = parts.residuals @ of_ends.mT

    of_weights = torch.empty_like(weights)
    torch.sum(of_decayed * qk, (3, 5), out=of_weights[..., 0])
    torch.sum(of_scores * parts.products, 3, out=of_weights[..., 1:])
    of_weights[..., -1, 1:].add_((of_final_keys * keys).sum(-1))
    flat_ends, flat_starts = (each.flatten(-2)[..., None] for each in (of_ends, parts.starts))
    _add_product(of_weights[..., -1:, :1], flat_ends.mT, flat_starts)

    of_decayed.mul_(weights[..., None, :, :1])
    of_decayed[..., 1, :, :].addcmul_(of_final_keys, weights[..., -1, 1:, None])
    of_qk = of_decayed.sum(2, keepdim=True)
    of_products = of_scores.mul_(weights[..., None, :, 1:]).sum(2, keepdim=True).flatten(3, 4)
    _add_product(of_qk.flatten(3, 4), of_products, keys)
    _add_product(of_qk[..., 1, :, :], of_products.mT, qk.flatten(3, 4))
    return of_qk, of_weights


def _through_weights(parts: _Parts, of_weights: Tensor, chunks: Chunks) -> Tensor:
    """Return the gradients of g and beta, side by side: `[N, H, G, C, 2]`."""
    of_gates = of_weights.new_empty(*of_weights.shape[:-1], 2)
    by_decay = of_weights.mul_(parts.decays)
    torch.sum(by_decay[..., 1:], -2, out=of_gates[..., 1])
    of_spans = by_decay.mul_(parts.betas)
    upper = chunks.lower.T.expand(*of_spans.shape[:-1], -1)
    torch.sum((upper @ of_spans).tril_(), -1, out=of_gates[..., 0])
    return of_gates


def _add_product(total: Tensor, a: Tensor, b: Tensor, factor: float = 1, keep: float = 1) -> None:
    """Set `total` to `keep * total + factor * a @ b`, for matrices in the last two dimensions."""
    matrices = total.view(-1, *total.shape[-2:])
    matrices.baddbmm_(a.flatten(0, -3), b.flatten(0, -3), beta=keep, alpha=factor)


def _by_token(rows: Tensor, chunks: Chunks) -> Tensor:
    """From `[N, ..., C, width]` to `[T, ..., width]`."""
    return rows.movedim(-2, 1)[chunks.places]
