"""Joining the experts' tensors, for the families whose files hold them in stacks."""

from collections.abc import Iterator, Mapping
from functools import partial, reduce

import torch
from torch import Tensor

from pulse_train.checkpoint.files import LazyTensor
from pulse_train.checkpoint.manifest import Stack
from pulse_train.model.config import ModelConfig
from pulse_train.model.spec import ModelSpec
from pulse_train.model.tensors import tensor_specs


def stacks_of(spec: ModelSpec) -> dict[str, Stack]:
    """The stacks that the family's published files hold, by name."""
    stacks: dict[str, Stack] = {}
    if not spec.stacks_experts:
        return stacks
    for tensor in tensor_specs(ModelConfig(spec)).values():
        place = tensor.stacked
        if place:
            empty = Stack(shape=list(place.shape), transposed=place.transposed, parts=[])
            stacks.setdefault(tensor.module, empty)["parts"].append(tensor.name)
    return stacks


def stacked(entries: list[LazyTensor], stacks: Mapping[str, Stack]) -> list[LazyTensor]:
    """Put each of `stacks` in the place of its parts."""
    named = {entry.name: entry for entry in entries}
    for name, stack in stacks.items():
        parts = [named.pop(part) for part in stack["parts"]]
        dtype = reduce(torch.promote_types, {part.dtype for part in parts})
        named[name] = LazyTensor(
            name, tuple(stack["shape"]), dtype, partial(_experts, stack, parts)
        )
    return [named[name] for name in sorted(named)]


def _experts(stack: Stack, parts: list[LazyTensor]) -> Iterator[Tensor]:
    """Yield the stack one expert at a time."""
    per_expert = len(parts) // stack["shape"][0]
    for first in range(0, len(parts), per_expert):
        expert = torch.cat([part.whole() for part in parts[first : first + per_expert]])
        yield expert.T if stack["transposed"] else expert
