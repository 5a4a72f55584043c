"""Replays the decode step: from CUDA graphs on a GPU, and from a recording on a CPU.

A step of an 8B model has some 400 launches, which take the host longer than the GPU needs to run
them. A graph starts them all at once. It fixes every shape and address, so there is one for each of
a few numbers of rows, and they last as long as one round's cache. For a small model on a CPU,
the layers' Python takes as long as their kernels, and a recording does without it.
"""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from pulse_train.kernels.cpu.recording import Recording

#: So few rows cost a GPU no more than one does, since reading the weights takes the time.
_FEWEST_ROWS = 8
#: Graphs are for powers of two up to this many rows, and for its multiples beyond.
_ROW_STEP = 64
#: On a CPU, each row costs time. A recording is for a multiple of this many, or for fewer.
_CPU_ROW_STEP = 4
#: A first step may check kernels and fill tables, which a recording must not see.
_STEPS_BEFORE_RECORDING = 1


def replayed(step: Callable[[int], None], device: torch.device) -> Callable[[int], None]:
    """A faster `step(rows)`, which may change nothing but tensors that outlive it."""
    return DecodeGraphs(step, device) if device.type == "cuda" else RecordedSteps(step)


def graph_rows(rows: int, device: torch.device) -> int:
    """The rows of the smallest graph or recording that has room for `rows`."""
    if device.type != "cuda":
        return rows if rows < _CPU_ROW_STEP else math.ceil(rows / _CPU_ROW_STEP) * _CPU_ROW_STEP
    if rows > _ROW_STEP:
        return math.ceil(rows / _ROW_STEP) * _ROW_STEP
    return max(1 << (rows - 1).bit_length(), _FEWEST_ROWS)


class RecordedSteps:
    """The CPU's replay. It keeps one recording, for the newest number of rows."""

    def __init__(self, step: Callable[[int], None]) -> None:
        self._step, self._rows, self._eager_steps = step, 0, 0
        self._recording: Recording | None = None
        self._replayable = True

    def __call__(self, rows: int) -> None:
        if rows != self._rows:
            self._rows, self._eager_steps, self._recording = rows, 0, None
        if self._recording is not None:
            self._recording.replay()
        elif self._replayable and self._eager_steps >= _STEPS_BEFORE_RECORDING:
            recording = Recording()
            with recording:
                self._step(rows)
            self._replayable = recording.replayable
            self._recording = recording if recording.replayable else None
        else:
            self._step(rows)
            self._eager_steps += 1


class DecodeGraphs:
    """The GPU's replay."""

    def __init__(self, step: Callable[[int], None], device: torch.device) -> None:
        self._step, self._device = step, device
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._warmed_up: set[int] = set()
        self._failed = False
        # The graphs never run at the same time, so their temporary tensors share memory.
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, rows: int) -> None:
        """Take exactly one step. The first with these `rows` is eager, and the second captures."""
        if rows not in self._warmed_up:
            # This compiles kernels and allocates cuBLAS's workspace, which no capture may do.
            with self._on_capture_stream():
                self._step(rows)
            self._warmed_up.add(rows)
            return
        if rows not in self._graphs and not self._failed:
            try:
                self._graphs[rows] = self._capture(rows)
            except RuntimeError as error:
                self._failed = True
                cause = str(error).partition("\n")[0]
                warn_once(f"Sampling goes on more slowly, without CUDA graphs: {cause}")
        if rows in self._graphs:
            self._graphs[rows].replay()
        else:
            self._step(rows)

    def _capture(self, rows: int) -> torch.cuda.CUDAGraph:
        """Record a step, without running it."""
        if not self._graphs:
            # During a capture, the allocator cannot free what it holds in reserve.
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with self._on_capture_stream():
            # Other threads, such as NCCL's watchdog, may go on calling CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                with _waits_refused():
                    self._step(rows)
            finally:
                graph.capture_end()
        return graph

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        usual, stream = torch.cuda.current_stream(self._device), _capture_stream(self._device)
        stream.wait_stream(usual)
        with torch.cuda.stream(stream):
            yield
        usual.wait_stream(stream)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot capture. cuBLAS keeps a workspace for each stream, so use one."""
    return torch.cuda.Stream(device)


@contextmanager
def _waits_refused() -> Iterator[None]:
    """Have torch raise before it waits for the GPU.

    If CUDA saw the wait, it would void the capture, and torch could then not end it: its allocator
    and its random generator would stay in capture mode, and break training.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@cache
def warn_once(sentence: str) -> None:
    """A run may sample at every step, and should say only once what makes that slow."""
    print(f"WARNING: {sentence}", file=sys.stderr)
