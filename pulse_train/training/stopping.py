"""The ways in which the built-in loop ends before its last step.

A run that *pauses* is saved, and the same command resumes it: after a signal, a time limit,
`--exit-interval` or a callback's error. A run that *finishes early* is tested and exported: when
the validation no longer improves, or when a callback asks for it.
"""

from collections.abc import Iterable

from pulse_train.checkpoint.progress import Progress
from pulse_train.config.resolved import ResolvedStopping
from pulse_train.distributed.world import World
from pulse_train.launch.signals import StopReason
from pulse_train.training.callbacks import Callbacks, Verdict


class Stopping:
    """Decides whether the loop goes on. The answers are the same on all ranks."""

    def __init__(
        self,
        options: ResolvedStopping,
        total_steps: int,
        progress: Progress,
        callbacks: Callbacks,
        world: World,
    ) -> None:
        self._options, self._total_steps, self._progress = options, total_steps, progress
        self._callbacks, self._world = callbacks, world

    @property
    def finished(self) -> bool:
        """Whether the run has taken its last step."""
        return self._progress.iteration >= self._total_steps or self.early_finish is not None

    @property
    def early_finish(self) -> str | None:
        """Why the run finishes before the end of its schedule, if it does."""
        if self._progress.iteration >= self._total_steps:
            return None
        if self._progress.out_of_patience(self._options.early_stopping_patience):
            return "EARLY_STOPPING"
        return "CALLBACK" if self._callbacks.verdict is Verdict.FINISH else None

    def hear_callbacks(self) -> None:
        """The callbacks run on rank 0. Tell all ranks what they have said so far."""
        self._callbacks.agree(self._world)

    def reason_to_pause(self, requests: Iterable[StopReason]) -> StopReason | None:
        """Call this after a step and its validation, with the `requests` that all ranks know."""
        self.hear_callbacks()
        reasons, interval = set(requests), self._options.exit_interval
        if self._callbacks.verdict is Verdict.FAILED:
            reasons.add(StopReason.CALLBACK_ERROR)
        if interval and self._progress.iteration % interval == 0:
            reasons.add(StopReason.EXIT_INTERVAL)
        return max(reasons, default=None)
