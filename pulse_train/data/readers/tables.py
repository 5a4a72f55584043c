"""Reads CSV and similar tables: finds the header and the separator, then reads the rows.

The csv module does the parsing. Its `Sniffer` would guess from statistics, so the header is found
by its meaning instead: it is the first line that some separator splits into the fields of a record
format. Lines above it, such as a title, are skipped.
"""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, NamedTuple

from pulse_train.data.formats.conversation import BadRecord
from pulse_train.data.readers import records
from pulse_train.data.readers.records import RawRecord
from pulse_train.data.readers.streams import lines
from pulse_train.errors import UserError
from pulse_train.limits import MAX_JSON_VALUES

#: A header must be within this many lines.
HEADER_LINES = 30
_SEPARATORS = ",\t;|"
_LONGEST_HEADER = 10_000
_NAME = re.compile(r"([\w.-]+( [\w.-]+){0,2})?")
_IDENTIFIER = re.compile(r"[a-z][a-z0-9_]*")
#: Words that often name a column of training data.
_USUAL_NAME = re.compile(
    r"(question|answer|prompt|completion|instruction|input|output|response|reply|query|context"
    r"|source|target|text|label|user|assistant)s?|q|a|id",
    re.I,
)


class Header(NamedTuple):
    """The line that names a table's columns, split at one separator."""

    #: The first line is 1.
    line: int
    separator: str
    columns: list[str]
    #: Whether a space follows each separator, as in "a, b, c".
    padded: bool


def header_candidates(head: list[str]) -> Iterator[Header]:
    """Split each line at each separator. For one line, the most columns come first."""
    for number, line in enumerate(head, 1):
        if line.strip() and len(line) < _LONGEST_HEADER:
            found = []
            for separator in _SEPARATORS:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                padded = separator in line and line.count(separator + " ") == line.count(separator)
                found.append(Header(number, separator, [cell.strip() for cell in cells], padded))
            yield from sorted(found, key=lambda header: -len(header.columns))


def find_header(
    head: list[str], is_format: Callable[[list[str]], bool], suffix_kind: str
) -> Header | None:
    """Find the first line whose cells name the fields of a record format."""
    above: list[Header] = []
    for header in header_candidates(head):
        if is_format(header.columns) and not _is_false_match(header, above, is_format, suffix_kind):
            one_tsv_column = len(header.columns) == 1 and suffix_kind == "tsv"
            return header._replace(separator="\t") if one_tsv_column else header
        above.append(header)
    return None


def _is_false_match(
    header: Header, above: list[Header], is_format: Callable[[list[str]], bool], suffix_kind: str
) -> bool:
    """Whether `header` is a data row or a sentence that contains a field name such as "text"."""
    above = [h for h in above if h.line < header.line and h.separator == header.separator]
    if not above or not any(is_format([column]) for column in header.columns):
        return False
    if header.padded and suffix_kind not in ("csv", "tsv"):
        return True
    width = len(header.columns)
    # A full row above is the real header. A title has one filled cell, or spaces after commas.
    rows = (row.columns for row in above if header.padded or not row.padded)
    return any(len(cells) == width and sum(map(bool, cells)) > 1 for cells in rows)


def apparent_header(head: list[str]) -> Header | None:
    """Find a header by its look, even if it matches no record format. Return None for prose."""
    for header in header_candidates(head[:HEADER_LINES]):
        if _has_usual_names(header) and (header.line == 1 or is_regular(head, header, 0.9)):
            return header
    first = next(header_candidates(head[:1]), None)
    if first is None or not all(map(_NAME.fullmatch, first.columns)):
        return None
    # Prose also has a space after each comma, as in "Hello, world", but it has capitals too.
    if first.padded and not all(map(_IDENTIFIER.fullmatch, first.columns)):
        return None
    return first if all(first.columns[1:]) and is_regular(head, first, 0.9) else None


def _has_usual_names(header: Header) -> bool:
    """Whether all cells are short names, and most are usual ones, as in "Question, Answer"."""
    usual = sum(bool(_USUAL_NAME.fullmatch(column)) for column in header.columns)
    return usual > max(1, len(header.columns) / 2) and all(map(_NAME.fullmatch, header.columns))


def is_regular(head: list[str], header: Header, share: float = 0.5) -> bool:
    """Whether at least `share` of the rows have as many cells as the header. Prose does not."""
    rows = csv.reader(head[header.line :], delimiter=header.separator, skipinitialspace=True)
    try:
        counts = [len(row) for row in rows if any(map(str.strip, row))]
    except csv.Error:
        return False
    width = len(header.columns)
    return width > 1 and bool(counts) and counts.count(width) >= share * len(counts)


def read_rows(text: IO[str], name: str, header: Header) -> Iterator[RawRecord]:
    """Yield each row below `header` as a dict, or as a `BadRecord` if its cells do not fit."""
    names = [column for column in header.columns if column]
    for column in names:
        if names.count(column) > 1:
            raise UserError(f"{name}:{header.line}: two columns are called {column!r}. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_CHARACTERS + 1))
    line = characters = separators = 0

    def body() -> Iterator[str]:
        """A row may run over many lines, so it is measured as the reader takes them."""
        nonlocal characters, separators
        for _, part in islice(lines(text, name), header.line, None):
            characters += len(part)
            separators += part.count(header.separator)
            if characters > records.MAX_CHARACTERS + 1:
                raise records.too_large(name, line)
            if separators > MAX_JSON_VALUES:
                raise records.too_many_values(name, line)
            yield part

    reader = csv.reader(
        body(), delimiter=header.separator, skipinitialspace=header.padded, strict=True
    )
    while True:
        line = header.line + reader.line_num + 1
        characters = separators = 0
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # We cannot know where the next row begins, so we cannot skip only this row.
            raise UserError(
                f"{name}:{line}: a quoted cell does not end properly ({error}). The file is cut "
                'off, or a " inside a cell is not doubled.'
            ) from None
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield RawRecord(line, _record(header, cells), sum(map(len, cells)))


def _record(header: Header, cells: list[str]) -> dict[str, str] | BadRecord:
    columns = header.columns
    needed = max(number for number, column in enumerate(columns, 1) if column)
    has_further_text = any(cell.strip() for cell in cells[needed:])
    # With one column, a separator at the end of the line belongs to the text and needs quotes.
    splits_only_column = len(columns) == 1 and len(cells) > 1
    if len(cells) < needed or has_further_text or splits_only_column:
        return BadRecord(
            "bad_row",
            f"{len(cells)} cells under {needed} columns; the row is cut off, or a cell that holds "
            f"{header.separator!r} or a line break is not in quotes",
        )
    if header.separator == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
        rows = [line.split("\t") for line in "\t".join(cells).split("\n")]
        if all(len(row) == len(columns) and all(row) for row in rows):
            return BadRecord(
                "bad_row",
                f'a " opens a cell that runs over {len(rows)} lines, each like a whole row; if '
                "quotes are text in this file, save it as JSON lines or as CSV",
            )
    if [cell.strip() for cell in cells[:needed]] == columns[:needed]:
        return BadRecord("bad_row", "the row repeats the header")
    return {column: cell for column, cell in zip(columns, cells, strict=False) if column}
