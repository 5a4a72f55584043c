"""Reading the records of a file, each with its line."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pulse_train.data.dialogue import BadRecord
from pulse_train.errors import UserError

_GZIP_MAGIC = b"\x1f\x8b"


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield `(line, record)`. A line that does not parse comes as a `BadRecord`."""
    number = 0
    try:
        with path.open("rb") as raw:
            lines = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield number, _parse(line)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UserError(
            f"{path} is cut off or damaged after line {number}. Copy or compress it again."
        ) from None


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return BadRecord("bad_encoding", "the line is not UTF-8")
    except json.JSONDecodeError as error:
        return BadRecord("bad_json", f"not valid JSON: {error.msg} at column {error.colno}")
