"""How many packed sequences each step takes: always as many, or more and more in a ramp-up."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, Self

from pulse_train.config.data import DataOptions
from pulse_train.errors import UserError


class _Stretch(NamedTuple):
    """Consecutive steps of one size, and how many steps and packs come before them."""

    steps: int
    packs: int
    size: int


class BatchSizes:
    """`--global-batch-size` and `--rampup-batch-size`, as a function of the step's number.

    A step counts with its full size, also where the end of an epoch cuts it short.
    """

    def __init__(self, full: int, rampup: Sequence[int] | None = None) -> None:
        self.full = full
        self.ramps_up = bool(rampup)
        self._stretches = _ramp(full, *rampup) if rampup else [_Stretch(0, 0, full)]
        #: The number of steps before the size stops growing.
        self.rampup_steps = self._stretches[-1].steps

    @classmethod
    def of(cls, options: DataOptions) -> Self:
        return cls(options.global_batch_size, options.rampup_batch_size)

    def of_step(self, number: int) -> int:
        """The size of step `number`, counted from 1."""
        return self._stretch("steps", number - 1).size

    def packs_in(self, steps: int) -> int:
        """The sum of the sizes of the first `steps` steps."""
        stretch = self._stretch("steps", steps)
        return stretch.packs + (steps - stretch.steps) * stretch.size

    def steps_within(self, packs: int) -> int:
        """How many whole steps the first `packs` packs make."""
        stretch = self._stretch("packs", packs)
        return stretch.steps + (packs - stretch.packs) // stretch.size

    def steps_for(self, packs: int, taken: int = 0) -> int:
        """How many steps use up `packs` packs, after `taken` steps. The last may be short."""
        if not packs:
            return 0
        last_pack = self.packs_in(taken) + packs - 1
        return self.steps_within(last_pack) + 1 - taken

    def _stretch(self, unit: str, done: int) -> _Stretch:
        """The stretch that a run is in after `done` of the `unit`, which is `steps` or `packs`."""
        return self._stretches[bisect_right(self._stretches, done, key=attrgetter(unit)) - 1]


@lru_cache
def _ramp(full: int, start: int, increment: int, length: int) -> list[_Stretch]:
    """The stretches of Megatron's ramp-up, which grows from `start` to `full` in `length` packs."""
    if start > full or (full - start) % increment:
        raise UserError(
            f"--rampup-batch-size: increments of {increment} do not lead from {start} to "
            f"--global-batch-size {full}. Change one of the three."
        )
    increments = (full - start) // increment

    def size_after(packs: int) -> int:
        if packs > length or not (length and increments):
            return full
        # Megatron divides in floating point, and its rounding decides at which step a size begins.
        return start + int(packs / (length / increments)) * increment

    stretches = [_Stretch(0, 0, size_after(0))]
    while stretches[-1].size < full:
        last = stretches[-1]
        beginnings = range(last.packs, length + 1, last.size)
        steps = bisect_right(beginnings, last.size, key=size_after)
        packs = last.packs + steps * last.size
        stretches.append(_Stretch(last.steps + steps, packs, size_after(packs)))
    return stretches
