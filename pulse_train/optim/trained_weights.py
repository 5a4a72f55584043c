"""The two ways in which data-parallel ranks hold the weights that `optimizer_step` updates.

Without ZeRO, every rank updates all weights. With ZeRO 1, each updates a share of them. That serves
the dense weights in bf16 and, in any precision, experts that are divided among ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pulse_train.model.placement import placement_of
from pulse_train.optim.adamw import AdamW
from pulse_train.optim.model_copy import copy_to_model
from pulse_train.optim.step import squared_norm
from pulse_train.optim.update_rules import UpdateRule


@dataclass
class ReplicatedWeights:
    """fp32 parameters without ZeRO. Each `grad` is the mean over the data-parallel ranks."""

    parameters: Sequence[nn.Parameter]
    adam: AdamW
    #: The ranks that hold one copy of the model between them.
    model_group: Any

    def reduce_gradients(self) -> None:
        """The engine has all-reduced them."""

    def gradient_norm(self) -> Tensor:
        owned = [each for each in self.parameters if placement_of(each).owner]
        squares = squared_norm(_gradients_of(owned), self.parameters[0].device)
        dist.all_reduce(squares, group=self.model_group)
        return squares.sqrt()

    def update(self, factor: Tensor, norm: Tensor) -> None:
        gradients = _gradients_of(self.parameters)
        if gradients:
            torch._foreach_mul_(gradients, factor)
        self.adam.skip_unless_finite(norm)
        self.adam.step()


def _gradients_of(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    return [each.grad for each in parameters if each.grad is not None]


class Collectives(Protocol):
    """What `ShardedWeights` sends with. DeepSpeed's also take a GPU's tensors over gloo."""

    def reduce_scatter_tensor(self, share: Tensor, whole: Tensor, /, *, group: Any) -> Any: ...

    def all_gather_into_tensor(self, whole: Tensor, share: Tensor, /, *, group: Any) -> Any: ...


class FlatBuffer(NamedTuple):
    """Some of the model's weights in one flat tensor, padded to an equal share for each rank."""

    weights: Tensor
    #: The fp32 sum of this rank's gradients, in the layout of `weights`.
    gradient: Tensor
    #: This rank's share of `weights` in fp32. The optimizer updates this tensor.
    master: Tensor


class ShardedWeights:
    """ZeRO 1: a rank receives, measures, clips and updates only its own share of each buffer.

    DeepSpeed's own step in bf16 all-reduces the gradients, which sends each of them twice. Every
    rank then takes the norm of all of them and clips all of them, and the host waits several times.
    """

    def __init__(
        self,
        buffers: Sequence[FlatBuffer],
        counted: Sequence[Tensor],
        adam: AdamW,
        rule: UpdateRule,
        *,
        group: Any,
        data_ranks: int,
        device: torch.device,
        collectives: Collectives,
        sent_dtype: torch.dtype = torch.float32,
    ) -> None:
        """Take over the update of `buffers`.

        Args:
            counted: The pieces of this rank's shares of the gradient that it adds to the norm. Over
                all ranks, each element of the set is in exactly one such piece.
            group: The ranks that hold the same weights, and divide them into shares.
            data_ranks: The gradient is the sum over `group`, divided by this. For experts it is
                more than the size of `group`, since other ranks send their tokens to them.
            sent_dtype: The type in which gradients travel.
        """
        self._buffers, self._counted = buffers, counted
        self._adam, self._rule = adam, rule
        self._group, self._data_ranks, self._device = group, data_ranks, device
        self._collectives, self._sent_dtype = collectives, sent_dtype
        for buffer in buffers:
            buffer.master.grad = share_of(buffer.gradient, group)
        self._model_shares = {each.master: share_of(each.weights, group) for each in buffers}
        #: The parts of the gradients before and after this rank's share.
        self._sent_away: list[Tensor] = []
        for buffer in buffers:
            start = group.rank() * len(buffer.master)
            parts = buffer.gradient[:start], buffer.gradient[start + len(buffer.master) :]
            self._sent_away += [part for part in parts if len(part)]

    def reduce_gradients(self) -> None:
        if self._group.size() == 1:
            return
        for buffer in self._buffers:
            # In fp32 this is no copy, and the sum arrives in place.
            sent = buffer.gradient.to(self._sent_dtype)
            received = share_of(sent, self._group)
            self._collectives.reduce_scatter_tensor(received, sent, group=self._group)
            if sent is not buffer.gradient:
                share_of(buffer.gradient, self._group).copy_(received)

    def gradient_norm(self) -> Tensor:
        squares = squared_norm(self._counted, self._device)
        dist.all_reduce(squares)
        return squares.sqrt() / self._data_ranks

    def update(self, factor: Tensor, norm: Tensor) -> None:
        if not self._buffers:
            return
        self._rule(self._adam, self._model_shares, factor / self._data_ranks, norm)
        self._gather_weights()
        if self._sent_away:
            torch._foreach_zero_(self._sent_away)

    def refresh_weights(self) -> None:
        """Copy the master weights to the model on every rank, after they have been loaded."""
        for master, model_share in self._model_shares.items():
            copy_to_model(master, model_share)
        self._gather_weights()

    def _gather_weights(self) -> None:
        if self._group.size() == 1:
            return
        for buffer in self._buffers:
            share = self._model_shares[buffer.master]
            self._collectives.all_gather_into_tensor(buffer.weights, share, group=self._group)


def share_of(flat: Tensor, group: Any) -> Tensor:
    """This rank's equal share of `flat`, as a view."""
    return flat.detach().view(group.size(), -1)[group.rank()]
