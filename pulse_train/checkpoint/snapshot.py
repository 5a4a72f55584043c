"""A copy of a rank's state in host memory, which stays as it is while training goes on."""

import mmap
from collections.abc import Sequence

import torch

from pulse_train.checkpoint.format import Piece


def snapshot_bytes(pieces: Sequence[Piece]) -> int:
    return torch.float32.itemsize * sum(values.numel() for *_, values in pieces)


class Snapshot:
    """One buffer for all saves of a run, since getting memory takes longer than filling it."""

    def __init__(self, size: int, device: torch.device) -> None:
        """Allocate `size` bytes. Raises `OSError` or `CudaError` if they cannot be had."""
        self._device = device
        # torch's allocator would round pinned memory up to a power of two, and never return it.
        memory = mmap.mmap(-1, max(size, mmap.PAGESIZE), flags=mmap.MAP_PRIVATE)
        # Writing to the pages makes the system hand them over now, and not in the first copy.
        self._buffer = torch.frombuffer(memory, dtype=torch.float32).zero_()
        if device.type == "cuda":
            with torch.cuda.device(device):
                runtime, address = torch.cuda.cudart(), self._buffer.data_ptr()
                torch.cuda.check_error(runtime.cudaHostRegister(address, len(memory), 0))

    def take(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Return copies of `pieces`, also of those on the CPU. They overwrite the last ones."""
        rooms = self._buffer[: snapshot_bytes(pieces) // self._buffer.itemsize]
        sizes = [values.numel() for *_, values in pieces]
        copies = [
            (kind, part, room.view(values.shape).copy_(values.detach(), non_blocking=True))
            for (kind, part, values), room in zip(pieces, rooms.split(sizes), strict=True)
        ]
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return copies

    def release(self) -> None:
        if self._device.type == "cuda":
            # Its status is not checked: this also runs after the GPU has failed.
            torch.cuda.cudart().cudaHostUnregister(self._buffer.data_ptr())
        del self._buffer
