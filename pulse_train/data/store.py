"""The token store: one file's records, tokenized, in memory-mapped arrays."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np

from pulse_train.data.templates.encoded import TRAINED, Encoded
from pulse_train.errors import UserError

VERSION = 1
INDEX = np.dtype([("start", "<i8"), ("length", "<i8"), ("labels", "<i8"), ("line", "<i8")])


class SetAside(NamedTuple):
    """A record that is not trained on."""

    line: int
    reason: str
    message: str


class TokenStore:
    """A finished store. `index[i]` locates record `i` in `tokens` and `flags`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.meta: dict[str, Any] = json.loads((folder / "store.json").read_text())
        if self.meta["version"] > VERSION:
            raise UserError(f"{folder} was written by a newer pulse-train. Upgrade to read it.")
        self.tokens = self._map("tokens.bin", np.dtype(self.meta["dtype"]), self.meta["tokens"])
        self.flags = self._map("flags.bin", np.dtype(np.uint8), self.meta["tokens"])
        self.index = self._map("index.bin", INDEX, self.meta["accepted"])

    def set_aside(self) -> Iterator[SetAside]:
        with (self.folder / "set_aside.jsonl").open() as lines:
            yield from (SetAside(*json.loads(line)) for line in lines)

    def _map(self, name: str, dtype: np.dtype[Any], count: int) -> np.ndarray:
        path = self.folder / name
        if not path.exists() or path.stat().st_size != count * dtype.itemsize:
            raise UserError(f"{path} is damaged. Delete {self.folder} to tokenize the data again.")
        return np.asarray(np.memmap(path, dtype, "r")) if count else np.empty(0, dtype)


class StoreWriter:
    """Writes a store. `store.json` comes last: a folder without it is unfinished."""

    def __init__(self, folder: Path, vocabulary_size: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._dtype = "<u2" if vocabulary_size <= 1 << 16 else "<u4"
        self._counts = dict.fromkeys(("records", "accepted", "tokens", "spelt_specials"), 0)
        names = ("tokens.bin", "flags.bin", "index.bin", "set_aside.jsonl")
        self._files = {name: (folder / name).open("wb") for name in names}

    def add(self, line: int, record: Encoded) -> None:
        labels = np.count_nonzero(record.flags[1:] & TRAINED)
        if not labels:
            self.set_aside(SetAside(line, "no_labels", "the record has nothing to train on"))
            return
        entry = np.array((self._counts["tokens"], len(record.ids), labels, line), INDEX)
        self._files["index.bin"].write(entry.tobytes())
        self._files["tokens.bin"].write(record.ids.astype(self._dtype).tobytes())
        self._files["flags.bin"].write(record.flags.tobytes())
        self._counts["records"] += 1
        self._counts["accepted"] += 1
        self._counts["tokens"] += len(record.ids)
        self._counts["spelt_specials"] += record.spelt_specials

    def set_aside(self, record: SetAside) -> None:
        self._files["set_aside.jsonl"].write(json.dumps(record).encode() + b"\n")
        self._counts["records"] += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        for file in self._files.values():
            file.close()
        if error is None:
            draft = self._folder / "store.json.partial"
            draft.write_text(json.dumps({"version": VERSION, "dtype": self._dtype, **self._counts}))
            draft.replace(self._folder / "store.json")
