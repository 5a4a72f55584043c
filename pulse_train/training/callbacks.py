"""The user's callbacks, and what they decide about the run."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from typing import TYPE_CHECKING, Any

from pulse_train.errors import TrainingError, UserError

if TYPE_CHECKING:
    from pulse_train.distributed.world import World

#: It takes an entry of `TrainResult.history`, and returns True to finish the run.
Callback = Callable[[dict[str, Any]], object]


class Verdict(Enum):
    """What the callbacks have said so far."""

    GO_ON = 0
    FINISH = 1
    FAILED = 2


class Callbacks:
    """Calls the user's callbacks: on rank 0, or with `nproc` in the ranks' parent process."""

    def __init__(self, functions: Iterable[Callback] = ()) -> None:
        if not isinstance(functions, Iterable):
            raise UserError("callbacks takes a list of functions, as in callbacks=[print].")
        self.functions = list(functions)
        for function in self.functions:
            if not callable(function) or isinstance(function, type):
                raise UserError(
                    f"callbacks: {function!r:.100} is no function. A callback takes a dict of "
                    "metrics, and returns True to finish the run. A TrainerCallback of "
                    "transformers is not one; early stopping is early_stopping_patience."
                )
        self.verdict = Verdict.GO_ON
        self._error: BaseException | None = None
        self._rank_0_has_some: bool | None = None

    def notify(self, entry: dict[str, Any]) -> Verdict:
        """Call each with `entry`. An exception is kept until the run has been saved."""
        if self.verdict is not Verdict.FAILED:
            try:
                for function in self.functions:
                    if _is_true(function(deepcopy(entry))):
                        self.verdict = Verdict.FINISH
            except (Exception, SystemExit) as error:
                self.verdict, self._error = Verdict.FAILED, error
        return self.verdict

    def agree(self, world: "World") -> None:
        """Give every rank the verdict of rank 0. Without callbacks, only the first call waits."""
        if self._rank_0_has_some is not False:
            has_some = bool(self.functions)
            self._rank_0_has_some, self.verdict = world.broadcast((has_some, self.verdict))

    def raise_failure(self) -> None:
        if self._error is not None:
            self._error.add_note("A callback raised this. The run has been saved.")
            raise self._error
        if self.verdict is Verdict.FAILED:
            raise TrainingError("A callback has failed on rank 0. The run has been saved.")


class RemoteCallbacks(Callbacks):
    """On a rank of `nproc`: the callbacks of the process that has started it."""

    def __init__(self, ask: Callable[[dict[str, Any]], Verdict]) -> None:
        super().__init__([ask])
        self._ask = ask

    def notify(self, entry: dict[str, Any]) -> Verdict:
        # If that process has died, the `StopMonitor` stops the run.
        with suppress(EOFError, OSError):
            self.verdict = self._ask(entry)
        return self.verdict


def _is_true(answer: Any) -> bool:
    """Only a bool of Python, numpy or torch counts: a `file.write` must not end the run."""
    return answer is True or (getattr(answer, "ndim", None) == 0 and answer.item() is True)
