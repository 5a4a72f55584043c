"""Copies each token to the experts that it chose, and sums their outputs.

Both directions only gather. A scatter that adds would round differently from run to run on a GPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Routing:
    """The `T * K` choices of a micro-batch as rows, sorted by expert."""

    def __init__(self, choices: Tensor, experts: int) -> None:
        """`choices [T, K]` holds each token's experts."""
        ranked, self.order = choices.flatten().sort(stable=True)
        #: `[E]`, where each expert's rows end. `bincount` would make the host wait for a GPU.
        self.ends = torch.searchsorted(
            ranked, torch.arange(experts, device=ranked.device), right=True
        )
        #: `[T * K]`, each row's token.
        self.tokens = self.order // choices.shape[1]
        #: `[T, K]`, each choice's row.
        self.places = self.order.argsort().view(choices.shape)

    def dispatch(self, hidden: Tensor) -> Tensor:
        """From `hidden [T, H]` to the experts' inputs `[T * K, H]`."""
        return _Dispatch.apply(hidden, self)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Sum each token's outputs in `rows [T * K, H]` by `weights [T, K]`. Returns `[T, H]`."""
        return _Combine.apply(rows, weights.to(rows.dtype), self)


def _sum_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    # For a table that needs a gradient, torch would also make the indices of its own backward pass.
    table = rows.detach().contiguous()
    return F.embedding_bag(places, table, mode="sum", per_sample_weights=weights)


class _Dispatch(torch.autograd.Function):
    """Copies each token to the rows of its experts."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        return hidden.index_select(0, routing.tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _sum_rows(gradient, ctx.routing.places, None), None


class _Combine(torch.autograd.Function):
    """Sums the experts' outputs for each token, weighted by the router."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, routing: Routing) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.routing = routing
        return _sum_rows(rows, routing.places, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (rows, weights), routing = ctx.saved_tensors, ctx.routing
        grad_rows = gradient.index_select(0, routing.tokens)
        grad_weights = torch.linalg.vecdot(grad_rows, rows)[routing.places]
        return grad_rows.mul_(weights.flatten()[routing.order, None]), grad_weights, None
