"""Plans a few calls of variable-length flash attention that cover a tree of segments.

One call lets each segment attend to itself. Then one call for each level of the tree lets all the
descendants of that level's segments attend to them, without a mask. A prefix is not copied for
each branch that reads it.

A sliding window that ends within a prefix cuts it at another place for each branch. Such a branch
gets the keys in its window gathered, but no call gathers more keys than the micro-batch has tokens.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_train.kernels.segments import Segments, to_device

#: Rows of the micro-batch: a slice if they are contiguous, or else their indices on the device.
Rows = slice | Tensor
#: A prefix of at most `_FEW_KEYS` tokens gets a new sequence after this many queries.
_MOST_QUERIES, _FEW_KEYS = 1024, 256


class FlashCall(NamedTuple):
    """Sequences of queries, each of which attends to one sequence of keys."""

    queries: Rows
    keys: Rows
    #: int32 `[sequences + 1]`: where the sequences begin and end within those rows.
    query_edges: Tensor
    key_edges: Tensor
    most_queries: int
    most_keys: int
    #: The window: how many keys a query sees before and after its position, or -1 for all. The
    #: kernel aligns the last query of a sequence with its last key.
    before: int
    after: int


class _Sequence(NamedTuple):
    """Rows of queries that all attend to the same rows of keys."""

    queries: list[range]
    keys: list[range]


def flash_calls(segments: Segments, window: int | None) -> list[FlashCall]:
    """Return calls that cover each (query, key) pair once. No call holds a query twice."""
    own: list[_Sequence] = []
    windowed: list[_Sequence] = []
    levels: dict[int, dict[int, _Sequence]] = {}
    for segment, rows in enumerate(segments.rows):
        *ancestors, _ = segments.path(segment)
        if ancestors and window is not None and segments.positions[segment].stop > window:
            windowed.append(_Sequence([rows], [*_last_rows(segments, ancestors, window - 1), rows]))
            continue
        own.append(_Sequence([rows], [rows]))
        for level, ancestor in enumerate(ancestors):
            empty = _Sequence([], [segments.rows[ancestor]])
            levels.setdefault(level, {}).setdefault(ancestor, empty).queries.append(rows)
    before = -1 if window is None else window - 1
    causal = [own, *_grouped(windowed, segments.tokens)]
    return [
        *(_call(sequences, before, 0, segments.device) for sequences in causal),
        *(_call(_split(level.values()), -1, -1, segments.device) for level in levels.values()),
    ]


def _split(sequences: Iterable[_Sequence]) -> list[_Sequence]:
    """Split each sequence that has few keys and many queries into several sequences.

    The backward kernel divides its work by blocks of keys. A few keys under very many queries
    would keep only a few of the GPU's multiprocessors busy.
    """
    split: list[_Sequence] = []
    for queries, keys in sequences:
        limit = _MOST_QUERIES if sum(map(len, keys)) <= _FEW_KEYS else math.inf
        held = math.inf
        for rows in queries:
            if held >= limit:
                split.append(_Sequence([], keys))
                held = 0
            split[-1].queries.append(rows)
            held += len(rows)
    return split


def _last_rows(segments: Segments, path: list[int], count: int) -> list[range]:
    """The rows of the last `count` tokens on `path`."""
    first = segments.positions[path[-1]].stop - count
    cut = (segments.rows[s][max(first - segments.positions[s].start, 0) :] for s in path)
    return [rows for rows in cut if rows]


def _grouped(sequences: list[_Sequence], max_keys: int) -> Iterator[list[_Sequence]]:
    """Yield the sequences in order, in groups that have at most `max_keys` keys."""
    taken: list[_Sequence] = []
    held = 0
    for sequence in sequences:
        keys = sum(map(len, sequence.keys))
        if held + keys > max_keys:
            yield taken
            taken, held = [], 0
        taken.append(sequence)
        held += keys
    if taken:
        yield taken


def _call(sequences: list[_Sequence], before: int, after: int, device: torch.device) -> FlashCall:
    queries, keys = zip(*sequences, strict=True)
    lengths = [[sum(map(len, ranges)) for ranges in side] for side in (queries, keys)]
    edges = torch.tensor([[0, *accumulate(side)] for side in lengths], dtype=torch.int32)
    query_edges, key_edges = to_device(edges, device)
    # If `max_q` is 1, the kernel takes its path for generation, which has another output layout.
    most_queries, most_keys = max(2, *lengths[0]), max(lengths[1])
    query_rows, key_rows = _rows(queries, device), _rows(keys, device)
    return FlashCall(
        query_rows, key_rows, query_edges, key_edges, most_queries, most_keys, before, after
    )


def _rows(sequences: tuple[list[range], ...], device: torch.device) -> Rows:
    ranges = [rows for sequence in sequences for rows in sequence]
    if all(one.stop == other.start for one, other in pairwise(ranges)):
        return slice(ranges[0].start, ranges[-1].stop)
    return to_device(torch.cat([torch.arange(rows.start, rows.stop) for rows in ranges]), device)
