"""A fingerprint of a user's loss function, so that a resume notices another one.

It covers the function's bytecode and what that reaches in the user's own code: defaults, closures,
globals, helper functions and attributes. Comments and line numbers do not count. Installed
libraries count only by their names.
"""

import dis
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from pulse_train.replies import LossFunction

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LOGGING = ("append", "extend")
_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, Enum, np.generic, os.PathLike)


def loss_fingerprint(function: LossFunction) -> str:
    digest = xxh3_128()
    for piece in _Walk().describe(function, frozenset(), given=True):
        digest.update(piece.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()


class _Walk:
    """Describes a value, and all that it reaches, as pieces of text for the digest."""

    def __init__(self) -> None:
        #: The objects that are being described, one within the other. Some refer to themselves.
        self._open: set[int] = set()

    def describe(self, value: Any, names: frozenset[str], given: bool = False) -> Iterator[str]:
        """Yield the pieces that describe `value`.

        Of an object, only the attributes in `names` count: those that the code using it mentions.
        `given` marks the user's function itself, whose code counts even if it is in a library.
        """
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif id(value) not in self._open:
            self._open.add(id(value))
            yield from self._parts(value, names, given)
            self._open.remove(id(value))

    def _parts(self, value: Any, names: frozenset[str], given: bool) -> Iterator[str]:
        if isinstance(value, Tensor):
            flat = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
            yield f"{value.dtype} {tuple(value.shape)} {xxh3_128(flat.numpy().data).hexdigest()}"
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{value.dtype} {value.shape} {xxh3_128(value.tobytes()).hexdigest()}"
        elif isinstance(value, set | frozenset):
            yield from sorted("".join(self.describe(item, names)) for item in value)
        elif isinstance(value, list | tuple | Mapping):
            yield str(len(value))
            for item in value.items() if isinstance(value, Mapping) else value:
                yield from self.describe(item, names)
        elif isinstance(value, CodeType):
            for instruction in dis.get_instructions(value):
                yield instruction.opname
                argument = instruction.argval
                # `dis` does not look up the names of a call's keywords.
                if instruction.opcode in dis.hasconst:
                    argument = value.co_consts[instruction.arg or 0]
                yield from self.describe(argument, names)
        elif isinstance(value, partial):
            yield from self._bound(value.func, [value.args, value.keywords], given)
        elif isinstance(value, MethodType):
            yield from self._bound(value.__func__, value.__self__, given)
        elif isinstance(value, FunctionType):
            if given or not value.__code__.co_filename.startswith(_LIBRARIES):
                yield from self._function(value)
            else:
                yield value.__qualname__
                yield from self.describe(getattr(value, "__wrapped__", None), names)
        else:
            yield from self._object(value, names)

    def _function(self, function: FunctionType) -> Iterator[str]:
        code, used = function.__code__, _names_in(function.__code__)
        found = dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                found[name] = cell.cell_contents
        loaded = {name: found[name] for name in sorted(_variables_read(code)) if name in found}
        defaults = [function.__defaults__, function.__kwdefaults__]
        yield from self.describe([code, defaults, loaded], used)

    def _bound(self, function: Any, arguments: Any, given: bool) -> Iterator[str]:
        yield from self.describe(function, frozenset(), given)
        yield from self.describe(arguments, _names_of(function))

    def _object(self, value: Any, names: frozenset[str]) -> Iterator[str]:
        named = isinstance(value, ModuleType | type) or inspect.isbuiltin(value)
        yield value.__name__ if named else type(value).__name__
        if isinstance(value, ModuleType) and _is_library(value):
            return
        if isinstance(value, nn.Module):
            # A library's module, such as HuberLoss, reads its settings in code that is not walked.
            settings = {name: each for name, each in vars(value).items() if name[0] != "_"}
            tensors = [*value.parameters(recurse=False), *value.buffers(recurse=False)]
            yield from self.describe([settings, tensors, list(value.children())], names)
        # An object's methods name further attributes.
        wanted = set(names | {"__call__", "forward"})
        attributes: dict[str, Any] = {}
        while wanted - attributes.keys():
            for name in wanted - attributes.keys():
                attributes[name] = attribute = _attribute(value, name)
                wanted |= _names_of(attribute)
        for name, attribute in sorted(attributes.items()):
            if attribute is not None:
                yield name
                yield from self.describe(attribute, frozenset(wanted))


def _attribute(value: Any, name: str) -> Any:
    """An attribute as it is stored. No property runs."""
    found = inspect.getattr_static(value, name, None)
    if isinstance(found, staticmethod | classmethod):
        return found.__func__
    if isinstance(found, property):
        return found.fget
    if found is None or inspect.ismemberdescriptor(found):
        # The value is in a slot, or it is a buffer or a part of a torch module.
        return getattr(value, name, None)
    return found


def _names_of(function: Any) -> frozenset[str]:
    if isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(
        _LIBRARIES
    ):
        return _names_in(function.__code__)
    return frozenset()


def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for each in _with_inner(code) for name in each.co_names)


def _variables_read(code: CodeType) -> set[str]:
    """The globals and outer variables that `code` reads. A list that it only adds to is a log."""
    names = set()
    for inner in _with_inner(code):
        for load, following in pairwise(dis.get_instructions(inner)):
            is_outer = load.opname == "LOAD_DEREF" and load.argval in code.co_freevars
            is_log = following.opname in _ATTRIBUTE_LOADS and following.argval in _LOGGING
            if (is_outer or load.opname == "LOAD_GLOBAL") and not is_log:
                names.add(load.argval)
    return names


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _is_library(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or ""
    return module.__name__ in sys.stdlib_module_names or file.startswith(_LIBRARIES)
