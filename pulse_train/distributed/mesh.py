"""The ranks as a mesh with named axes. Each process group is a slice of it."""

import math
import sys
from functools import cached_property
from typing import Any

import numpy as np
import torch.distributed as dist

from pulse_train.distributed.context_parallel import ContextParallel
from pulse_train.distributed.expert_parallel import ExpertParallel
from pulse_train.distributed.layout import AXES, Axis, Layout
from pulse_train.distributed.tensor_parallel import TensorParallel, megatron_core
from pulse_train.distributed.world import World

#: The ranks along these axes hold one copy of the model between them.
MODEL_AXES = tuple(axis for axis in AXES if axis != "data")


class Mesh:
    """This rank's position in the layout, and the process groups that it belongs to."""

    def __init__(self, world: World, layout: Layout, sequence_parallel: bool) -> None:
        self.world, self.layout = world, layout
        #: The global rank at each position. The dimensions are in the order of `AXES`.
        self.ranks = np.arange(world.size).reshape([self.size(axis) for axis in AXES])
        # On GPUs, all ranks take part in making each group, also one that they are not in. So no
        # group is made that nothing sends through.
        self._groups: dict[tuple[Axis, ...], Any] = {
            ("data",): self._new_data_group(),
            ("pipeline",): self._new_group(self.ranks, "pipeline"),
            ("tensor",): self._new_tensor_group(),
        }
        if layout.tensor > 1 and layout.pipeline > 1:
            self._groups[MODEL_AXES] = self._new_group(self.ranks, *MODEL_AXES)
        else:
            self._groups[MODEL_AXES] = self.group("tensor" if layout.tensor > 1 else "pipeline")
        sequence = sequence_parallel and layout.tensor > 1
        self.tp = TensorParallel(self.rank("tensor"), layout.tensor, self.group("tensor"), sequence)
        #: `expert_replicas` is the group of the data-parallel ranks that hold the same experts.
        self.ep, self.expert_replicas = ExpertParallel(), self.group("data")
        if layout.expert > 1:
            # Tokens travel in every layer, so ranks that are neighbours divide the experts.
            ranks = self.ranks.reshape(layout.pipeline, -1, layout.expert, layout.tensor)
            self.expert_replicas, group = self._group_along(ranks, 1), self._group_along(ranks, 2)
            self.ep = ExpertParallel(self.rank("data") % layout.expert, layout.expert, group)
        self.cp = ContextParallel()
        if layout.context > 1:
            ranks = self.ranks.reshape(layout.pipeline, -1, layout.context, layout.tensor)
            group = self._group_along(ranks, 2)
            self.cp = ContextParallel(self.rank("data") % layout.context, layout.context, group)

    def size(self, axis: Axis) -> int:
        return getattr(self.layout, axis)

    def rank(self, axis: Axis) -> int:
        """This process's position along `axis`."""
        return int(np.unravel_index(self.world.rank, self.ranks.shape)[AXES.index(axis)])

    def group(self, *axes: Axis) -> Any:
        """The ranks that differ from this one only along `axes`: one axis, or the `MODEL_AXES`."""
        return self._groups[axes]

    @property
    def stream(self) -> int:
        """Which of the layout's `streams` of micro-batches this rank works on."""
        return self.rank("data") // self.cp.size

    @property
    def reports_loss(self) -> bool:
        """True for one of the ranks that work on each micro-batch."""
        last = self.rank("pipeline") == self.size("pipeline") - 1
        return last and self.tp.rank == self.cp.rank == 0

    @cached_property
    def embedding_group(self) -> Any:
        """The first and the last stage, which both hold a tied embedding. None on other stages.

        All ranks must ask for it together, since that makes it.
        """
        if self.layout.pipeline <= 2:
            return self.group("pipeline")
        return self._new_group(self.ranks.take([0, -1], AXES.index("pipeline")), "pipeline")

    @cached_property
    def _alone(self) -> Any:
        """This rank by itself, for each axis of size 1. DeepSpeed and scripts ask for such groups.

        Unlike a group of NCCL's, one of gloo's is made without the other ranks.
        """
        if self.world.size == 1:
            return dist.group.WORLD
        backend = "gloo" if "nccl" in dist.get_backend() else None
        return dist.new_group([self.world.rank], backend=backend, use_local_synchronization=True)

    def _new_group(self, ranks: np.ndarray, *axes: Axis) -> Any:
        """Return this rank's group along `axes`, or None if it is not among `ranks`."""
        return self._group_along(ranks, *map(AXES.index, axes))

    def _group_along(self, ranks: np.ndarray, *dimensions: int) -> Any:
        size = math.prod(ranks.shape[dimension] for dimension in dimensions)
        if size == 1:
            return self._alone
        members = np.moveaxis(ranks, dimensions, range(-len(dimensions), 0)).reshape(-1, size)
        return dist.new_subgroups_by_enumeration(members.tolist(), self.world.timeout)[0]

    def _new_data_group(self) -> Any:
        if self.layout.data > 1 or self.world.size == 1:
            return self._new_group(self.ranks, "data")
        # ZeRO sends gradients even through a group of one, and gloo would copy them to the host.
        each_alone = [[rank] for rank in range(self.world.size)]
        return dist.new_subgroups_by_enumeration(each_alone, self.world.timeout)[0]

    def _new_tensor_group(self) -> Any:
        # megatron-core makes groups of some twenty kinds, which only a Megatron script may ask for.
        may_ask = self.layout.tensor > 1 or "megatron.core" in sys.modules
        if not (may_ask and "megatron_patches" in sys.modules):
            return self._new_group(self.ranks, "tensor")
        state = megatron_core().parallel_state
        state.destroy_model_parallel()
        state.initialize_model_parallel(
            self.layout.tensor,
            self.layout.pipeline,
            order="tp-dp-pp",
            distributed_timeout_minutes=self.world.timeout.total_seconds() / 60,
            create_gloo_process_groups=False,
        )
        return state.get_tensor_model_parallel_group()
