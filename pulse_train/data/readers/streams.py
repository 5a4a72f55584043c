"""Opens a data file as text, within the limits on line length and on decompression.

xopen recognizes the compression from the content. The encoding is that of the byte-order mark, or
else `--data-encoding`. Nothing is guessed: a file that is not text in that encoding is refused.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from xopen import xopen

from pulse_train.data.readers import records
from pulse_train.errors import UserError

_CONTROL = re.compile("[\0-\x08\x0e-\x1a]")
#: What `json.detect_encoding` answers for a byte-order mark. Its other answers are guesses.
_ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
#: The first bytes of files that are given by mistake, and what to tell the user about each.
_NOT_DATA = {
    b"P*M\x18": "compressed by pzstd. Unpack it, or compress it again with zstd",
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def open_text(raw: io.FileIO, name: str, encoding: str) -> IO[str]:
    """Read `raw` from its start as text with LF line ends. Closing the text leaves `raw` open.

    Invalid bytes become lone surrogates, so that only the record that holds them is refused.
    """
    head = _decompress(raw).read(4096)
    for magic, what in _NOT_DATA.items():
        if head.startswith(magic):
            raise UserError(f"{name} is {what}.")
    marked = json.detect_encoding(head)
    if marked in _ENCODINGS_WITH_BOM:
        encoding = marked
    elif _is_binary(head, encoding):
        raise UserError(
            f"{name} is not {encoding} text. If it is text, name its encoding, as in "
            "--data-encoding utf-16-le. If it is binary, it must be Parquet, Arrow or a .bin file "
            "with its .idx. Unpack an archive."
        )
    _refuse_early_expansion(raw, name)
    unpacked = io.BufferedReader(_LimitedDecompressor(raw, name))
    return io.TextIOWrapper(unpacked, encoding, errors="surrogateescape")


def lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. A line is never read beyond the size limit of a record."""
    limit = records.MAX_CHARACTERS
    last_filled = 0
    for number, line in enumerate(iter(lambda: text.readline(limit + 2), ""), 1):
        if len(line) > limit + 1:
            raise records.too_large(name, number)
        if not line.isspace():
            last_filled = number
        elif number - last_filled > records.MAX_BLANK_LINES:
            raise UserError(
                f"{name}:{last_filled + 1}: more than the limit of {records.MAX_BLANK_LINES:,} "
                "blank lines follow each other. Take them out."
            )
        # Files that were joined with `cat` keep their byte-order marks.
        yield number, line.removeprefix("\ufeff")


class _LimitedDecompressor(io.RawIOBase):
    """The decompressed bytes of a file, up to the limit on how far it may expand."""

    def __init__(self, raw: io.FileIO, name: str) -> None:
        self._raw, self._name = raw, name
        self._stream, self._unpacked = _decompress(raw), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._unpacked += len(data)
        limit = max(records.MAX_UNPACKED_BYTES, records.MAX_EXPANSION * self._raw.tell())
        if self._unpacked > limit:
            raise UserError(
                f"{self._name} unpacks to more than the limit of {records.MAX_EXPANSION:,} times "
                "its size. If it really is your data, unpack it yourself."
            )
        buffer[: len(data)] = data
        return len(data)


def _refuse_early_expansion(raw: io.FileIO, name: str) -> None:
    """Decompress the start of `raw`, so that a file past the limit is refused before any work."""
    trial = _LimitedDecompressor(raw, name)
    try:
        while raw.tell() * records.MAX_EXPANSION < records.MAX_UNPACKED_BYTES:
            if not trial.read(1 << 18):
                break
    except UserError:
        raise
    except Exception:
        pass  # Damage is reported when the reader gets there, with its line.


def _decompress(raw: io.FileIO) -> IO[bytes]:
    raw.seek(0)
    # xopen trusts a file's suffix. This file object has no name, so xopen looks at the content.
    unnamed = open(raw.fileno(), "rb", closefd=False)  # noqa: SIM115
    return xopen(unnamed, "rb", threads=0)


def _is_binary(head: bytes, encoding: str) -> bool:
    """Whether `head` has NULs, and more control characters than the odd one that a text has."""
    text = head.decode(encoding, "replace")
    return "\0" in text and len(_CONTROL.findall(text)) > 1 + len(head) / 100
