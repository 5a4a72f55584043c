"""The reference model's log-probabilities, which a run keeps in `reference/`.

A file belongs to one reference model and one precision, and an entry to one example's tokens and
labels. So no value can serve another model, other data or another template.

The file is `reference/FINGERPRINT-PRECISION.jsonl`. Each line has a `version`, a `crc32` and
`values`, which is a list of `[digest of an example, [chosen, rejected]]`. Release 0.2.0 named the
file `FINGERPRINT.jsonl`, which serves the precision that its run last had.
"""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

from pulse_train.errors import UserError
from pulse_train.losses.preference import SideSums

VERSION = 1


class ReferenceFile:
    """One such file, to which the reference pass appends a line for each batch."""

    def __init__(self, run: Path, name: str) -> None:
        self.path = run / "reference" / f"{name}.jsonl"

    def read(self) -> dict[int, SideSums]:
        """Return the values of all intact lines. Those of a damaged line are computed again."""
        table: dict[int, SideSums] = {}
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for text in file:
                with suppress(ValueError, KeyError, TypeError):
                    line = json.loads(text)
                    if line["version"] > VERSION:
                        raise UserError(
                            f"{self.path} is damaged, or from a newer pulse-train. Delete it, and "
                            "the run computes its values again."
                        )
                    if line["crc32"] == _crc(line["values"]):
                        table |= {key: (a, b) for key, (a, b) in line["values"]}
        return table

    def append(self, values: list[tuple[int, SideSums]]) -> None:
        self.path.parent.mkdir(exist_ok=True)
        line = json.dumps({"version": VERSION, "crc32": _crc(values), "values": values})
        with self.path.open("a") as file:
            # The line break comes first, so that it also ends a line that a kill has cut short.
            if file.tell():
                file.write("\n")
            file.write(line)
            file.flush()
            os.fsync(file.fileno())


def _crc(values: object) -> int:
    return zlib.crc32(json.dumps(values).encode())
