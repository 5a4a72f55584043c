"""A corpus: the samples of some files, addressed by number."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pulse_train.data.overlong import Pieces
from pulse_train.data.store import TokenStore
from pulse_train.data.templates.encoded import TRAINED


@dataclass(frozen=True, slots=True)
class Sample:
    """A dialogue, a document or a piece of one."""

    #: `[n]` token ids.
    ids: NDArray[np.int64]
    #: `[n]`, true where the token is a label. Never true for the first token.
    trained: NDArray[np.bool_]
    #: Its place in `Corpus.source_names`.
    source: int = 0
    #: `file:line`, for messages.
    origin: str = ""


@dataclass
class Part:
    """One file's share of a corpus."""

    path: str
    store: TokenStore
    pieces: Pieces


class Corpus:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = list(parts)
        self.source_names = [part.path for part in parts]
        table = np.concatenate([part.pieces.table for part in parts])
        #: Tokens and labels of each sample.
        self.lengths = table["head_stop"] - table["head_start"] + table["stop"] - table["start"]
        self.labels = table["labels"]
        self._first = np.cumsum([0, *(len(part.pieces.table) for part in parts)])
        keys = " ".join(part.store.folder.name for part in parts).encode()
        #: Differs whenever a sample or the samples' order could differ.
        self.fingerprint = hashlib.sha256(keys + table.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> Sample:
        source = int(np.searchsorted(self._first, number, side="right")) - 1
        part = self.parts[source]
        piece = part.pieces.table[number - self._first[source]]
        record, head_start, head_stop, start, stop, _ = piece.tolist()
        offset, length, _, line = part.store.index[record].tolist()
        tokens = part.store.tokens[offset : offset + length]
        ids = np.concatenate([tokens[head_start:head_stop], tokens[start:stop]], dtype=np.int64)
        trained = np.zeros(len(ids), bool)
        trained[head_stop - head_start :] = (
            part.store.flags[offset + start : offset + stop] & TRAINED
        )
        trained[0] = False
        return Sample(ids, trained, source, f"{part.path}:{line}")
