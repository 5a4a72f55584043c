"""Records the kernels that a function calls, to replay them without its Python.

This is to a CPU what a CUDA graph is to a GPU, and has the same conditions: the function must call
the same kernels with the same shapes each time, and leave its results in tensors that outlive it.
A function that is seen to read a tensor's values or address is not replayed.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pulse_train.kernels.cpu import library

#: The most memory that a recording may hold for temporary tensors.
_MOST_BYTES = 256 << 20
#: Functions that tell nothing of a tensor's values. `__get__` reads an attribute, such as `shape`.
_METADATA = {"__get__", "__len__", "dim", "numel", "size", "stride", "storage_offset"}
_METADATA |= {"element_size", "is_contiguous", "is_floating_point"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}


class Recording(TorchFunctionMode):
    """Within `with recording:`, everything runs as usual and is noted for `replay`."""

    def __init__(self) -> None:
        super().__init__()
        #: False once something has happened that a replay could not repeat.
        #: In inference mode, we could not see which tensors a call changes.
        self.replayable = not torch.is_inference_mode_enabled()
        self._calls: list[Callable[[], object]] = []
        # C kernels are replayed with plain addresses, so all that they touch must stay allocated.
        self._held: list[torch.UntypedStorage] = []
        self._buffers: dict[int, np.ndarray] = {}
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._bytes = 0

    def replay(self) -> None:
        assert self.replayable
        for call in self._calls:
            call()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function.__name__ in _METADATA or not self.replayable:
            return function(*args, **kwargs)
        if function is library.call:
            return self._call_kernel(*args, **kwargs)
        if function.__name__ in _ALLOCATIONS:
            return self._in_buffer(function(*args, **kwargs))
        return self._call_torch(partial(function, *args, **kwargs))

    def _call_kernel(self, name: str, *arguments: library.Argument, **build: Any) -> None:
        call = library.bound(name, arguments, **build)
        call()
        self._calls.append(call)
        for tensor in _tensors(arguments):
            if _address(tensor) not in self._buffers:
                self._held.append(tensor.untyped_storage())

    def _call_torch(self, call: partial[Any]) -> Any:
        inputs = list(_tensors([call.args, list(call.keywords.values())]))
        versions = list(map(_version, inputs))
        result = call()
        changes_inputs = versions != list(map(_version, inputs))
        outputs, known = list(_tensors([result])), set(map(_address, inputs))
        new = {number: each for number, each in enumerate(outputs) if _address(each) not in known}
        if new:
            self._calls.append(partial(_call_into, call, new))
            self._count(sum(each.nbytes for each in new.values()))
        elif changes_inputs:
            self._calls.append(call)
        elif inputs and not outputs:
            # Such as `item`, `tolist` or `data_ptr`. All that is left otherwise is a view.
            self.replayable = False
        return result

    def _in_buffer(self, empty: Tensor) -> Tensor:
        """Replace a new tensor by one in a buffer of ours, which is used again once that is freed.

        So a replay touches as little memory as the function does, and finds it in the cache.
        """
        size = empty.nbytes
        if not size or not empty.is_contiguous():
            return empty
        free = self._free[size]
        if free:
            buffer = free.pop()
        else:
            buffer = empty.view(-1).view(torch.uint8).numpy()
            self._buffers[_address(empty)] = buffer
            self._count(size)
        # The tensor and all its views keep this array alive.
        loan = buffer[:]
        weakref.finalize(loan, free.append, buffer)
        return torch.from_numpy(loan).view(empty.dtype).view(empty.shape)

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            self.replayable = False


def _call_into(call: Callable[[], Any], targets: dict[int, Tensor]) -> None:
    """Later calls read the tensors that `call` first returned, so its new results go there."""
    outputs = list(_tensors([call()]))
    for number, target in targets.items():
        target.copy_(outputs[number])


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _version(tensor: Tensor) -> int:
    """Counts a tensor's changes. One from inference mode has no count, and cannot change here."""
    return 0 if tensor.is_inference() else tensor._version
