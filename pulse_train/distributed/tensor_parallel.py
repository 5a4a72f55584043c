"""Tensor parallelism: the collectives before and after the layers that are split."""

import warnings
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pulse_train.distributed.layout import Shard

# Older releases of torch have only the second names, and newer ones deprecate them.
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@cache
def megatron_core() -> ModuleType:
    """Import megatron-core late, as that takes seconds, and without its warnings about apex."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import megatron.core.tensor_parallel.mappings

    return megatron.core


def share_of(count: int, rank: int, size: int) -> range:
    """Rank `rank`'s part of `count` things. Where they do not divide, low ranks get one more."""
    each, extra = divmod(count, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


@dataclass(frozen=True)
class TensorParallel:
    """This rank's place among those that split each layer, and their collectives."""

    rank: int = 0
    size: int = 1
    group: Any = None
    #: Between split layers, each rank holds its share of the tokens rather than all of them.
    sequence: bool = False

    @property
    def split(self) -> Shard:
        """The shard of a parameter of which each rank has its own piece."""
        return Shard(self.rank, self.size, owner=True)

    @property
    def replicated(self) -> Shard:
        """The shard of a parameter that each rank holds in full."""
        return Shard(0, 1, owner=self.rank == 0)

    def share(self, count: int) -> range:
        return share_of(count, self.rank, self.size)

    def enter(self, hidden: Tensor) -> Tensor:
        """Prepare the input of a column-parallel layer. It returns all tokens, `[T, H]`."""
        if self.size == 1:
            return hidden
        if self.sequence:
            return _Exchange.apply(hidden, self.group, _gather, _reduce_scatter)
        return self.sum_gradient(hidden)

    def leave(self, partial: Tensor) -> Tensor:
        """Sum the outputs `[T, H]` of a row-parallel layer over the ranks."""
        if self.size == 1:
            return partial
        if self.sequence:
            return _Exchange.apply(partial, self.group, _reduce_scatter, _gather)
        mappings = megatron_core().tensor_parallel.mappings
        return mappings.reduce_from_tensor_model_parallel_region(partial.contiguous(), self.group)

    def sum_gradient(self, copy: Tensor) -> Tensor:
        """Return `copy`, which all ranks hold, and sum its gradient over them."""
        if self.size == 1 or not copy.requires_grad:
            return copy
        mappings = megatron_core().tensor_parallel.mappings
        result = mappings.copy_to_tensor_model_parallel_region(copy, self.group)
        if result.requires_grad:
            # megatron-core loses the sum of a gradient that is not contiguous.
            result.register_hook(Tensor.contiguous)
        return result

    def sum_gradient_of(self, weight: Tensor, shard: Shard) -> Tensor:
        """As `sum_gradient`, among the ranks that hold the same piece of `weight`."""
        if shard.pieces == self.size or not weight.requires_grad:
            return weight
        if shard.pieces == 1:
            return self.sum_gradient(weight)
        each = [
            weight if n == shard.piece else torch.zeros_like(weight) for n in range(shard.pieces)
        ]
        return self.sum_gradient(torch.stack(each))[shard.piece]

    def outside(self, weight: Tensor) -> Tensor:
        """A weight between split layers needs a gradient sum only if the tokens are split."""
        return self.sum_gradient(weight) if self.sequence else weight

    def all_reduce(self, values: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values, op, self.group)
        return values


def _gather(share: Tensor, group: Any) -> Tensor:
    whole = share.new_empty(len(share) * group.size(), *share.shape[1:])
    _all_gather_single(whole, share.contiguous(), group)
    return whole


def _reduce_scatter(partial: Tensor, group: Any) -> Tensor:
    share = partial.new_empty(len(partial) // group.size(), *partial.shape[1:])
    _reduce_scatter_single(share, partial.contiguous(), group=group)
    return share


class _Exchange(torch.autograd.Function):
    """One collective forward and its adjoint backward. megatron-core's own need CUDA."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any, collective: Any, adjoint: Any) -> Tensor:
        ctx.group, ctx.adjoint = group, adjoint
        return collective(values, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.adjoint(gradient, ctx.group), None, None, None
