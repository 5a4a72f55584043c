"""Requests to stop: signals, a time limit, and the death of the launcher."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum

from pulse_train.launch.environment import process_info

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopReason(IntEnum):
    """Why a run stops before its end. If there are several, the highest is reported."""

    EXIT_INTERVAL = 0
    EXIT_DURATION = 1
    LAUNCHER_GONE = 2
    SIGUSR1 = 3
    SIGTERM = 4
    SIGINT = 5
    CALLBACK_ERROR = 6


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Send these signals to `handler` during the block. This works only in the main thread."""
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    before = {number: signal.signal(number, lambda n, _: handler(n)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


@contextmanager
def postponing_ctrl_c() -> Iterator[None]:
    """Deliver a first Ctrl-C only after the block. A second one interrupts it at once."""
    pressed = False

    def on_ctrl_c(_: int) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True
        if process_info().rank == 0:
            os.write(2, b"\nFinishing this call. Ctrl-C again stops at once, without saving.\n")

    with handling([signal.SIGINT], on_ctrl_c):
        yield
    if pressed:
        signal.raise_signal(signal.SIGINT)


class StopMonitor:
    """Records this rank's reasons to stop. After each step, the loop shares them with all ranks."""

    def __init__(self, minutes: float | None) -> None:
        self._deadline = None if minutes is None else time.monotonic() + 60 * minutes
        self._signals: set[StopReason] = set()
        self._launched = process_info().meeting is not None
        self._first_pids = self._launcher_pids()

    def before_training(self) -> AbstractContextManager[None]:
        """There is nothing to save yet, so SIGTERM and Ctrl-C still end the process at once."""
        return handling([signal.SIGUSR1], self._on_signal)

    def during_training(self) -> AbstractContextManager[None]:
        return handling(STOP_SIGNALS, self._on_signal)

    def reasons(self) -> set[StopReason]:
        reasons = set(self._signals)
        if self._deadline is not None and time.monotonic() > self._deadline:
            reasons.add(StopReason.EXIT_DURATION)
        if self._launcher_pids() != self._first_pids:
            reasons.add(StopReason.LAUNCHER_GONE)
        return reasons

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT:
            if StopReason.SIGINT in self._signals:
                raise KeyboardInterrupt
            if process_info().rank == 0:
                os.write(2, b"\nSaving after this step. Ctrl-C again stops without saving.\n")
        self._signals.add(StopReason[signal.Signals(number).name])

    def _launcher_pids(self) -> list[int]:
        """The process ids of the launcher. They change when it dies, as an orphan is adopted."""
        if not self._launched:
            return []
        if "CROSS_RANK" not in os.environ:
            return [os.getppid()]
        # The deepspeed launcher is two processes, and the upper one can die and send no signal.
        import psutil

        return [parent.pid for parent in psutil.Process().parents()[:2]]
