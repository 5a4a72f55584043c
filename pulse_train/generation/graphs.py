"""Replays the decode step from CUDA graphs.

A step of an 8B model has some 400 launches, which take the host longer than the GPU needs to run
them. A graph starts them all at once. It fixes every shape and address, so there is one for each of
a few numbers of rows, and they last as long as one round's cache.
"""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

#: So few rows cost a GPU no more than one does, since reading the weights takes the time.
_FEWEST_ROWS = 8
#: Graphs are for powers of two up to this many rows, and for its multiples beyond.
_ROW_STEP = 64


def graph_rows(rows: int) -> int:
    """The rows of the smallest graph that has room for `rows`."""
    if rows > _ROW_STEP:
        return math.ceil(rows / _ROW_STEP) * _ROW_STEP
    return max(1 << (rows - 1).bit_length(), _FEWEST_ROWS)


class DecodeGraphs:
    """Takes the place of `step(rows)`, which may change nothing but tensors that outlive it."""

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
