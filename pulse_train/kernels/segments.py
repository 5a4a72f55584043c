"""Describes which tokens of a micro-batch attend to which."""

from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

Plan = TypeVar("Plan")


class Segments:
    """A micro-batch as a tree of segments, in which a shared prefix is the parent of its branches.

    Segment `i` holds the rows from `edges[i]` to `edges[i + 1]`, and `parents[i]` is -1 for a root.
    A token attends to all ancestors of its segment, and to its own segment up to itself.
    """

    def __init__(self, edges: list[int], parents: list[int], device: torch.device) -> None:
        self.parents, self.device, self.tokens = parents, device, edges[-1]
        #: Each segment's rows in the micro-batch.
        self.rows = [range(*bounds) for bounds in pairwise(edges)]
        #: Each segment's positions in the samples that it belongs to.
        self.positions: list[range] = []
        for rows, parent in zip(self.rows, parents, strict=True):
            first = 0 if parent < 0 else self.positions[parent].stop
            self.positions.append(range(first, first + len(rows)))
        #: The length of the longest sample.
        self.longest = max(positions.stop for positions in self.positions)
        self._plans: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def ancestors(self, segment: int) -> Iterator[int]:
        """Yield the ancestors of `segment`, from its parent to the root."""
        while self.parents[segment] >= 0:
            segment = self.parents[segment]
            yield segment

    def path(self, segment: int) -> list[int]:
        """Return the segments from the root to `segment` itself."""
        return [segment, *self.ancestors(segment)][::-1]

    def planned(self, plan: Callable[..., Plan], *settings: Hashable) -> Plan:
        """Return `plan(self, *settings)`. The result is cached, so all layers share it."""
        key = (plan, settings)
        if key not in self._plans:
            self._plans[key] = plan(self, *settings)
        return self._plans[key]


def visible(queries: int, keys: int, lead: int, window: int | None, device: torch.device) -> Tensor:
    """Return a mask `[queries, keys]`, true to attend. Query 0 has the position of key `lead`."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(lead)
    return mask if window is None else mask.triu_(lead - window + 1)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)
