"""A layout: how many ranks split each layer, form the pipeline and share the data."""

from dataclasses import dataclass, replace
from itertools import product
from math import lcm, log2
from typing import Literal, NamedTuple, get_args

from pulse_train.errors import UserError

Axis = Literal["pipeline", "data", "tensor"]
#: Ranks that are neighbours along the last axis have consecutive numbers, and so share a host.
AXES: tuple[Axis, ...] = get_args(Axis)


class Shard(NamedTuple):
    """Along one axis, a parameter has `pieces` different pieces, and this rank holds `piece`."""

    piece: int
    pieces: int
    #: True on exactly one of the ranks that hold this piece.
    owner: bool


class ModelShape(NamedTuple):
    """What limits the layouts of a model."""

    layers: int
    #: The most ranks that can split a layer, and what that number counts.
    tensor_limit: tuple[int, str]
    #: The experts in a layer, or 0.
    experts: int
    #: The attention heads, which context parallelism divides. 0 sets no limit.
    heads: int = 0


@dataclass(frozen=True)
class Layout:
    """The number of ranks in all, how many lie along each axis, and the ZeRO stage."""

    world: int = 1
    tensor: int = 1
    pipeline: int = 1
    zero: int = 1
    #: This many of the data-parallel ranks hold one copy of the experts between them.
    expert: int = 1
    #: This many of the data-parallel ranks divide the tokens of one micro-batch between them.
    context: int = 1

    @property
    def data(self) -> int:
        """The ranks that sum their gradients, and that ZeRO divides its state among."""
        return self.world // (self.tensor * self.pipeline)

    @property
    def streams(self) -> int:
        """How many different micro-batches are computed side by side."""
        return self.data // self.context

    def flags(self, training: bool = True, replaces: "Layout | None" = None) -> str:
        """The flags that give this layout. Only training has a pipeline and a ZeRO stage.

        An expert or context size of 1 is left out, unless it must undo that of `replaces`.
        """
        other = replaces or self
        flags = [f"--tensor-model-parallel-size {self.tensor}"]
        if training:
            flags.append(f"--pipeline-model-parallel-size {self.pipeline}")
        if self.expert > 1 or other.expert > 1:
            flags.append(f"--expert-model-parallel-size {self.expert}")
        if self.context > 1 or other.context > 1:
            flags.append(f"--context-parallel-size {self.context}")
        if training:
            flags.append(f"--zero-stage {self.zero}")
        return " ".join(flags)

    def fault(self, shape: ModelShape) -> str | None:
        """Say why this layout cannot train a model of this shape. None if it can."""
        layers, (limit, counted) = shape.layers, shape.tensor_limit
        if self.world % (self.tensor * self.pipeline):
            return (
                f"--tensor-model-parallel-size {self.tensor} times --pipeline-model-parallel-size "
                f"{self.pipeline} does not divide the number of processes, {self.world}"
            )
        if self.pipeline > 1 and self.zero > 1:
            return f"A pipeline works with --zero-stage 0 or 1, not {self.zero}"
        if self.pipeline > layers:
            return f"--pipeline-model-parallel-size {self.pipeline} exceeds the {layers} layers"
        if self.tensor > limit:
            return f"--tensor-model-parallel-size {self.tensor} exceeds the {limit} {counted}"
        if self.data % self.context:
            return (
                f"--context-parallel-size {self.context} does not divide the number of "
                f"data-parallel ranks, {self.data}"
            )
        if self.context > 1 and shape.heads and self.tensor * self.context > shape.heads:
            return (
                f"--context-parallel-size {self.context} times --tensor-model-parallel-size "
                f"{self.tensor} exceeds the {shape.heads} attention heads"
            )
        return self._expert_fault(shape.experts) if self.expert > 1 else None

    def check(self, shape: ModelShape, training: bool = True) -> None:
        """Refuse a layout that cannot work, and offer the nearest that can."""
        fault = self.fault(shape)
        if fault is None:
            return
        nearest = sorted(valid_layouts(self.world, shape), key=self._distance)
        if self.expert == 1:
            # The run may use something else that rules out expert parallelism.
            nearest = [other for other in nearest if other.expert == 1]
        if self.context == 1:
            nearest = [other for other in nearest if other.context == 1]
        # Of layouts that differ only in their ZeRO stage, the nearest is enough.
        by_sizes: dict[tuple[int, ...], Layout] = {}
        for other in nearest:
            by_sizes.setdefault(other._sizes, other)
        offers = [other.flags(training, self) for other in by_sizes.values()][:3]
        world = self.tensor * self.pipeline * lcm(self.expert, self.context)
        shares_weights = self.expert > 1 or self.context > 1
        wider = replace(self, world=world, zero=self.zero or int(shares_weights))
        if wider.fault(shape) is None:
            offers.insert(
                0, f"{wider.flags(training)} with {wider.world} processes (--nproc {wider.world})"
            )
        raise UserError(f"{fault}. The nearest layouts that work:\n  " + "\n  ".join(offers))

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        return self.tensor, self.pipeline, self.expert, self.context

    def _expert_fault(self, experts: int) -> str | None:
        flag = f"--expert-model-parallel-size {self.expert}"
        if not experts:
            return f"{flag} needs a model with experts, and this one has none"
        if experts % self.expert:
            return f"{flag} does not divide the {experts} experts"
        if self.data % self.expert:
            return f"{flag} does not divide the number of data-parallel ranks, {self.data}"
        if self.zero > 1:
            return f"{flag} works with --zero-stage 1, not {self.zero}"
        return None

    def _distance(self, other: "Layout") -> float:
        pairs = zip(self._sizes, other._sizes, strict=True)
        sizes = sum(abs(log2(theirs / ours)) for ours, theirs in pairs)
        return sizes + abs(other.zero - self.zero) / 4


def valid_layouts(world: int, shape: ModelShape) -> list[Layout]:
    divisors = [size for size in range(1, world + 1) if world % size == 0]
    choices = product(divisors, divisors, range(4), divisors, divisors)
    layouts = (Layout(world, *choice) for choice in choices)
    return [layout for layout in layouts if layout.fault(shape) is None]
