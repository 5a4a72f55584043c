"""The ranks as a mesh with named axes. Each process group is a slice of it."""

import math
import sys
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
    def __init__(self, world: World, layout: Layout, sequence_parallel: bool) -> None:
        self.world, self.layout = world, layout
        #: The global rank at each position. The dimensions are in the order of `AXES`.
        self.ranks = np.arange(world.size).reshape([self.size(axis) for axis in AXES])
        # All ranks must create each group together, so none is created on first use.
        wanted = [*((axis,) for axis in AXES if axis != "tensor"), MODEL_AXES]
        self._groups = {axes: self._new_group(self.ranks, *axes) for axes in wanted}
        self._groups["tensor",] = self._new_tensor_group()
        #: The first and the last pipeline stage, which both hold a tied embedding.
        ends = self.ranks.take(sorted({0, layout.pipeline - 1}), AXES.index("pipeline"))
        self.embedding_group = self._new_group(ends, "pipeline")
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

    def _new_group(self, ranks: np.ndarray, *axes: Axis) -> Any:
        """Return this rank's group along `axes`, or None if it is not among `ranks`."""
        return self._group_along(ranks, *map(AXES.index, axes))

    def _group_along(self, ranks: np.ndarray, *dimensions: int) -> Any:
        size = math.prod(ranks.shape[dimension] for dimension in dimensions)
        members = np.moveaxis(ranks, dimensions, range(-len(dimensions), 0)).reshape(-1, size)
        return dist.new_subgroups_by_enumeration(members.tolist(), self.world.timeout)[0]

    def _new_tensor_group(self) -> Any:
        # A script that has imported megatron-core may ask it for the groups, too.
        if self.layout.tensor == 1 and "megatron.core" not in sys.modules:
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
