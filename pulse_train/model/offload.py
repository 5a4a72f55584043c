"""Moves a recomputed block's input off the device, and back in time for the backward pass.

A GPU's tensors go to host memory. A CPU's are there already, so they go to a temporary file. Both
ways run beside the computation: an input leaves while its own block runs, and returns while the
block after it is in the backward pass. So the device holds two inputs at a time.
"""

import tempfile
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from pulse_train.errors import TrainingError

#: Torch rounds pinned memory up to a power of two and keeps each size apart, so we use one size.
PINNED_BYTES = 1 << 25


class Offloaded(ABC):
    """One block's input while it is away from the device."""

    def __init__(self, values: Tensor, earlier: "Offloaded | None") -> None:
        """`earlier` is the input of the block before, in the same micro-batch."""
        self._earlier, self._shape, self._dtype = earlier, values.shape, values.dtype
        self._device = values.device
        #: The newest input stays here, because the backward pass needs it first.
        self._values: Tensor | None = values.contiguous()
        self._start_storing(self._values.view(-1).view(torch.uint8))
        if earlier is not None:
            earlier._wait()
            earlier._values = None

    def fetch(self) -> Tensor:
        """Return the tensor. Call this once."""
        self._prefetch()
        self._wait()
        if self._earlier is not None:
            self._earlier._prefetch()
        values, self._values = self._values, None
        assert values is not None
        self._discard()
        return values

    def _prefetch(self) -> None:
        if self._values is None:
            self._values = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._start_loading(self._values.view(-1).view(torch.uint8))

    @abstractmethod
    def _start_storing(self, data: Tensor) -> None: ...

    @abstractmethod
    def _start_loading(self, data: Tensor) -> None: ...

    @abstractmethod
    def _wait(self) -> None:
        """Hold back the computation until the latest copy is complete."""

    @abstractmethod
    def _discard(self) -> None: ...


def offload(values: Tensor, earlier: Offloaded | None) -> Offloaded:
    return (_InHostMemory if values.is_cuda else _InFile)(values, earlier)


class _InHostMemory(Offloaded):
    """The copies run on a stream of their own. Only streams wait, never the host."""

    def _start_storing(self, data: Tensor) -> None:
        parts = data.split(PINNED_BYTES)
        self._host = [
            torch.empty(PINNED_BYTES, dtype=torch.uint8, pin_memory=True)[: len(part)]
            for part in parts
        ]
        self._copy(self._host, list(parts))

    def _start_loading(self, data: Tensor) -> None:
        self._copy(list(data.split(PINNED_BYTES)), self._host)

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        stream = _copy_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._copied)

    def _discard(self) -> None:
        self._host = []


class _InFile(Offloaded):
    """A thread writes and reads a file without a name, which no crash can leave behind."""

    def _start_storing(self, data: Tensor) -> None:
        self._copied = _copy_thread().submit(self._write, data)

    def _start_loading(self, data: Tensor) -> None:
        self._copied = _copy_thread().submit(self._read, data)

    def _write(self, data: Tensor) -> None:
        self._file = tempfile.TemporaryFile(prefix="pulse-train-")  # noqa: SIM115
        self._file.write(data.numpy().data)
        self._file.seek(0)

    def _read(self, data: Tensor) -> None:
        self._file.readinto(data.numpy().data)

    def _wait(self) -> None:
        try:
            self._copied.result()
        except OSError as error:
            raise TrainingError(
                f"--offload-activations cannot use {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder on a disk with more room."
            ) from None

    def _discard(self) -> None:
        self._file.close()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@cache
def _copy_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "offload")
