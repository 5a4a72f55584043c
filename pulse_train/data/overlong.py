"""Fitting records to the sequence length: each becomes one piece, several, or none."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pulse_train.data.store import SetAside, TokenStore
from pulse_train.data.templates.encoded import EXCHANGE, TRAINED

#: A piece is its record's tokens `[head_start:head_stop]` and then `[start:stop]`. The head is
#: context that is repeated, so it carries no label; nor does the first token of a piece.
PIECE = np.dtype(
    [(name, "<i8") for name in ("record", "head_start", "head_stop", "start", "stop", "labels")]
)
Ranges = tuple[int, int, int, int]


@dataclass
class Pieces:
    table: np.ndarray
    set_aside: list[SetAside] = field(default_factory=list)
    #: split, truncated (records), tokens_cut, labels_cut, pieces_without_labels
    counts: Counter[str] = field(default_factory=Counter)


def fit(store: TokenStore, limit: int, policy: str) -> Pieces:
    """The pieces of at most `limit` tokens that `policy` makes of the store's records."""
    index = store.index
    fitting = np.flatnonzero(index["length"] <= limit)
    whole = np.zeros(len(fitting), PIECE)
    whole["record"] = fitting
    whole["stop"], whole["labels"] = index["length"][fitting], index["labels"][fitting]
    pieces, rows = Pieces(whole), []
    for record in np.flatnonzero(index["length"] > limit).tolist():
        offset, length, labels, line = index[record].tolist()
        flags = store.flags[offset : offset + length]
        if policy == "split":
            cuts = list(split(flags, limit))
        else:
            cuts = [(0, 0, 0, limit)] if policy == "truncate" else []
        kept = [(record, *cut, count) for cut in cuts if (count := _count_labels(flags, cut))]
        rows += kept
        if not kept:
            cause = f"no label in the first {limit}" if cuts else f"the limit is {limit}"
            pieces.set_aside.append(SetAside(line, "overlong", f"{length} tokens, and {cause}"))
        elif policy == "split":
            pieces.counts.update(split=1, pieces_without_labels=len(cuts) - len(kept))
        else:
            cut = {"tokens_cut": length - limit, "labels_cut": labels - kept[0][-1]}
            pieces.counts.update(truncated=1, **cut)
    table = np.concatenate([whole, np.array(rows, PIECE)])
    pieces.table = table[np.argsort(table["record"], kind="stable")]
    return pieces


def split(flags: NDArray[np.uint8], limit: int) -> Iterator[Ranges]:
    """Cut between exchanges, and into windows where that is not enough. No label is lost."""
    edges = [*np.flatnonzero(flags & EXCHANGE).tolist(), len(flags)]
    if len(edges) == 1:
        yield from _windows((0, 0, 0, len(flags)), limit)
        return
    instruction = edges[0]

    def piece(start: int, stop: int) -> Ranges:
        if start == instruction:
            return 0, 0, 0, stop
        if not instruction and flags[start] & TRAINED:
            return 0, 0, start - 1, stop
        return 0, instruction, start, stop

    start = instruction
    for edge, following in pairwise(edges):
        if edge > start and _length(piece(start, following)) > limit:
            yield from _windows(piece(start, edge), limit)
            start = edge
    yield from _windows(piece(start, len(flags)), limit)


def _length(ranges: Ranges) -> int:
    return ranges[1] - ranges[0] + ranges[3] - ranges[2]


def _windows(ranges: Ranges, limit: int) -> Iterator[Ranges]:
    """Windows over head and body that overlap by one token."""
    _, head, start, _ = ranges
    total = _length(ranges)
    for first in range(0, max(total - 1, 1), limit - 1):
        last = min(first + limit, total)
        body = start + max(first - head, 0), start + max(last - head, 0)
        yield min(first, head), min(last, head), *body


def _count_labels(flags: NDArray[np.uint8], ranges: Ranges) -> int:
    head_start, head_stop, start, stop = ranges
    return int(np.count_nonzero(flags[start + (head_start == head_stop) : stop] & TRAINED))
