"""Reads the records of one file. The content decides what kind of file it is."""

import re
from collections.abc import Callable, Iterator
from io import FileIO
from typing import IO

from pulse_train.config.data import RecordOptions
from pulse_train.data.formats.conversation import BadRecord, Notes
from pulse_train.data.readers import in_memory, json_text, records, tables
from pulse_train.data.readers.files import DataFile
from pulse_train.data.readers.megatron_index import MAGIC, MegatronIndex
from pulse_train.data.readers.records import RawRecord
from pulse_train.data.readers.streams import lines, open_text
from pulse_train.errors import UserError

_HEAD_CHARACTERS = 1 << 18
_ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


class FileReader:
    """Yields a file's records. `is_format` tells whether column names match a record format."""

    def __init__(
        self, file: DataFile, options: RecordOptions, is_format: Callable[[list[str]], bool]
    ) -> None:
        self._path, self._name, self._suffix_kind = file.path, file.name, file.suffix_kind()
        self._options, self._is_format, self._from_memory = options, is_format, file.from_memory
        #: The share of the file that has been read.
        self.progress = 0.0
        self.notes = Notes()

    def __iter__(self) -> Iterator[RawRecord]:
        line = 0
        try:
            with FileIO(self._path) as raw:
                for record in self._records(raw):
                    line = record.line
                    yield record
        except UserError:
            raise
        except Exception as error:  # Each decompressor behind xopen has its own error class.
            if isinstance(error, OSError) and error.errno:
                raise UserError(f"{self._name}: {error.strerror}.") from None
            place = f" after line {line}" if line else ""
            raise UserError(
                f"{self._name} is cut off or damaged{place} ({error}). Copy or write it again."
            ) from None
        if not line:
            raise UserError(f"{self._name} is empty: it holds no records. Leave it out.")

    def _records(self, raw: FileIO) -> Iterator[RawRecord]:
        magic = raw.read(len(MAGIC))
        if magic == MAGIC:
            index = MegatronIndex(self._path, self._name)
            for number in range(index.documents):
                ids = index.document(number)
                self.progress = (number + 1) / index.documents
                yield RawRecord(number + 1, {"input_ids": ids}, len(ids) + 1)
        elif magic.startswith(_ARROW_MAGIC):
            from pulse_train.data.readers.arrow import read_table

            for record, progress in read_table(self._path, self._name, magic):
                self.progress = progress
                yield record
        elif self._from_memory:
            for record, progress in in_memory.read_rows(self._path, self._name):
                self.progress = progress
                yield record
        else:
            size = self._path.stat().st_size
            head = open_text(raw, self._name, self._options.data_encoding).read(_HEAD_CHARACTERS)
            text = open_text(raw, self._name, self._options.data_encoding)
            for count, record in enumerate(self._text_records(text, head)):
                if count % 64 == 0:
                    self.progress = raw.tell() / size
                yield record

    def _text_records(self, text: IO[str], head: str) -> Iterator[RawRecord]:
        first_lines = head.split("\n", tables.HEADER_LINES)[: tables.HEADER_LINES]
        nonblank = [line.strip() for line in first_lines if line.strip()]
        if not nonblank:
            return self._plain_text(text)
        if re.match(r'\[\s*\{\s*"(role|content|from)".*\]$', nonblank[0]):
            return json_text.read_lines(text, self._name)
        if re.match(r"\s*\[\s*(\{|\[\s*[{\[]|\]\s*$|$)", head) or _is_multiline_object(nonblank):
            return json_text.read_values(text, self._name)
        objects = sum(bool(re.match(r"""\{\s*["']""", line)) for line in nonblank)
        if nonblank[0].startswith('{"') or objects * 2 > len(nonblank):
            return json_text.read_lines(text, self._name)
        header = tables.find_header(first_lines, self._is_format, self._suffix_kind)
        has_table_suffix = self._suffix_kind in ("csv", "tsv")
        may_be_text = self._suffix_kind == "other" and not self._options.text_unit
        apparent = tables.apparent_header(head.split("\n")) if may_be_text else None
        # Prose can also have a line such as "text, and more".
        if header and (
            has_table_suffix or header == apparent or tables.is_regular(head.split("\n"), header)
        ):
            if above := sum(bool(line.strip()) for line in first_lines[: header.line - 1]):
                self.notes["lines above the header, not read"] = above
            return tables.read_rows(text, self._name, header)
        if has_table_suffix or apparent:
            candidates = [apparent] if apparent else tables.header_candidates(first_lines)
            widest = max(candidates, key=lambda header: len(header.columns), default=None)
            raise UserError(
                f"{self._name}: no header names the fields of a record; the columns seem to be "
                f"{widest.columns if widest else []!r:.200}. Add a header such as "
                "prompt,completion or text, or map yours with --field, as in --field "
                "question=prompt answer=completion."
                + " If it is plain text, say so with --text-unit line."
                * (not has_table_suffix)
            )
        if self._suffix_kind == "json":
            # It is better to report broken JSON than to train on it as plain text.
            read = json_text.read_values if nonblank[0][0] == "[" else json_text.read_lines
            return read(text, self._name)
        return self._plain_text(text)

    def _plain_text(self, text: IO[str]) -> Iterator[RawRecord]:
        self.notes["files read as plain text"] = 1
        if self._options.text_unit == "file":
            whole = text.read(records.MAX_CHARACTERS + 1)
            if len(whole) > records.MAX_CHARACTERS:
                raise records.too_large(self._name, 1)
            if whole.strip():
                yield RawRecord(1, {"text": whole}, len(whole))
            return
        for number, line in lines(text, self._name):
            if line.strip():
                yield RawRecord(number, {"text": line.removesuffix("\n")}, len(line))


def _is_multiline_object(nonblank: list[str]) -> bool:
    """Whether the text starts with an object of several lines, and not a broken JSON line."""
    if not re.match(r'\{\s*("|$)', nonblank[0]) or len(nonblank) < 2:
        return False
    if all(line.startswith('{"') for line in nonblank[:3]):
        return False
    try:
        json_text.parse(nonblank[0])
    except BadRecord:
        return nonblank[0].endswith(("{", "[", ",")) or nonblank[1] == "}"
    return False
