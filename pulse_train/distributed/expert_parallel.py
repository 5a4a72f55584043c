"""Expert parallelism: each rank holds some of the experts, and tokens travel to theirs and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from pulse_train.distributed.layout import Shard
from pulse_train.distributed.tensor_parallel import share_of

#: Takes rows `[N, H]` that are sorted by local expert, and the row at which each expert ends.
Experts = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class ExpertParallel:
    """This rank's place among those that divide the experts, and their exchange of tokens."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def split(self) -> Shard:
        """The shard of a stack of experts."""
        return Shard(self.rank, self.size, owner=True)

    def share(self, count: int) -> range:
        """This rank's experts. `count` is a multiple of the number of ranks."""
        return share_of(count, self.rank, self.size)

    def run(self, rows: Tensor, ends: Tensor, experts: Experts) -> Tensor:
        """Pass each of `rows [N, H]` through its expert, on the rank that holds it.

        The rows are sorted by expert, and those of expert `e` end at `ends[e]`. The result is in
        the same order. All ranks of the group must call this together.
        """
        if self.size == 1:
            return experts(rows, ends)
        # Both are `[ranks, local experts]`: how many rows go to each, and come from each.
        outgoing = ends.diff(prepend=ends.new_zeros(1)).view(self.size, -1)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        # The host waits here: no token is dropped, so the sizes are not known in advance.
        sent, received = torch.stack([outgoing, incoming]).sum(2).tolist()
        arrived = _AllToAll.apply(rows, sent, received, self.group)
        local_ends = incoming.sum(0).cumsum(0)
        if len(arrived):
            order, inverse = _by_expert(incoming, len(arrived))
            results = experts(_Permute.apply(arrived, order, inverse), local_ends)
            results = _Permute.apply(results, inverse, order)
        else:
            # The others wait for this rank in the experts' collectives and in the backward pass.
            # So it computes a row of zeros, whose result is dropped and whose gradient is zero.
            results = experts(F.pad(arrived, (0, 0, 0, 1)), local_ends + 1)[:0]
        return _AllToAll.apply(results, received, sent, self.group)


def _by_expert(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Rows arrive sorted by sender. Return the order that sorts them by expert, and its inverse."""
    ranks, experts = counts.shape
    numbers = torch.arange(experts, device=counts.device).repeat(ranks)
    order = numbers.repeat_interleave(counts.flatten(), output_size=total).argsort(stable=True)
    return order, order.argsort()


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
    return arrived


class _AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank `r`. Their gradients come back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


class _Permute(torch.autograd.Function):
    """Reorders rows. Plain indexing would add up its gradient with atomic operations on a GPU."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient.index_select(0, ctx.inverse), None, None
