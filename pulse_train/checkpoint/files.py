"""Writing files that are on the disk when the call returns, with their checksums."""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pulse_train.weights.files import TYPES, FileWeights, StoredTensor

_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class LazyTensor(NamedTuple):
    """A tensor to write. `load` is called only when its turn comes."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Gives the tensor, or else its pieces along the first dimension, so that few are held at once.
    load: Callable[[], Tensor | Iterator[Tensor]]
    #: A tensor that is only copied may hold anything, such as an infinite limit.
    must_be_finite: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self) -> Iterator[Tensor]:
        """Load the values in the tensor's type, as flat pieces."""
        loaded = self.load()
        for piece in [loaded] if isinstance(loaded, Tensor) else loaded:
            yield piece.to("cpu", self.dtype).contiguous().view(-1)

    def whole(self) -> Tensor:
        first, *others = self.pieces()
        return (torch.cat([first, *others]) if others else first).view(self.shape)


def copies_of(files: FileWeights, tensors: Mapping[str, StoredTensor]) -> list[LazyTensor]:
    """The `tensors` of `files`, to be written as they are."""
    copies = []
    for name, stored in sorted(tensors.items()):
        assert stored.dtype is not None
        load = partial(files.read_whole, stored)
        copies.append(LazyTensor(name, stored.shape, stored.dtype, load, must_be_finite=False))
    return copies


class NotFinite(Exception):
    """A tensor to write has an infinite or undefined value, in the type that it is written in."""

    def __init__(self, tensor: LazyTensor) -> None:
        self.tensor = tensor


def write_file(path: Path, chunks: Iterable[Any]) -> dict[str, int]:
    """Write the buffers `chunks`, and return what `checksum` would."""
    size = crc = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for chunk in chunks:
            size, crc = size + file.write(chunk), zlib.crc32(chunk, crc)
            del chunk  # Free it before the next one is loaded.
        file.flush()
        os.fsync(file.fileno())
    return {"size": size, "crc32": crc}


def checksum(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, 1 << 22), b""):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"size": size, "crc32": crc}


def safetensors_chunks(entries: list[LazyTensor]) -> Iterator[Any]:
    """Yield a safetensors file one tensor at a time. The library's writer needs all at once."""
    # Wide types first, so that every tensor is aligned.
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for entry in entries:
        span = [offset, offset + entry.size]
        offset += entry.size
        kind = _TYPE_NAMES[entry.dtype]
        header[entry.name] = {"dtype": kind, "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for entry in entries:
        yield from map(partial(_checked_bytes, entry), entry.pieces())


def _checked_bytes(entry: LazyTensor, values: Tensor) -> Any:
    # Any NaN makes both extremes NaN. Unlike `isfinite`, this needs no second tensor.
    if entry.must_be_finite and values.numel() and not all(map(math.isfinite, values.aminmax())):
        raise NotFinite(entry)
    return values.view(torch.uint8).numpy()
