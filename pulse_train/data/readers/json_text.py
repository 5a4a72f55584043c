"""Reads JSON lines, a JSON array, or a sequence of objects that each take several lines."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from pulse_train.data.formats.conversation import BadRecord
from pulse_train.data.readers import records
from pulse_train.data.readers.records import RawRecord, too_large, too_many_values
from pulse_train.data.readers.streams import lines
from pulse_train.errors import UserError
from pulse_train.limits import MAX_DEPTH, MAX_JSON_VALUES, has_too_many_values, is_too_deep

#: The fewest and the most characters that are read at once.
_BLOCK, _LARGEST_BLOCK = 1 << 18, 1 << 22
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"


class JsonFloat(float):
    """A float that remembers how it was written, because an answer of 1.10 is not 1.1."""

    __slots__ = ("literal",)
    literal: str


def _parse_float(literal: str) -> JsonFloat:
    number = JsonFloat(literal)
    number.literal = literal
    return number


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise BadRecord("bad_json", f"the key {key!r} has two values")
    return found


# strict=False accepts a literal tab or line break inside a string.
_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=_parse_float, strict=False)
_SCANNER = json.JSONDecoder(strict=False, parse_int=str)


def parse(text: str) -> Any:
    """Parse a JSON text. Raises `BadRecord`."""
    if has_too_many_values(text):
        problem = f"the record has more than the limit of {MAX_JSON_VALUES:,} values"
        raise BadRecord("bad_json", problem)
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}"
        if _ends_early(error):
            problem += "; it seems cut off"
        elif text.startswith("'", error.pos):
            problem += "; it seems printed by Python, so write it with json.dumps"
        raise BadRecord("bad_json", problem) from None
    except ValueError:
        raise BadRecord("bad_json", "a number has thousands of digits") from None
    except RecursionError:
        raise BadRecord("too_deep", _TOO_DEEP) from None
    if text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(value):
        raise BadRecord("too_deep", _TOO_DEEP)
    return value


def _ends_early(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip())


def read_lines(text: IO[str], name: str) -> Iterator[RawRecord]:
    """Yield each line that is not blank. A worker parses it later."""
    for number, line in lines(text, name):
        if line and not line.isspace():
            yield RawRecord(number, line, len(line))


def read_values(text: IO[str], name: str) -> Iterator[RawRecord]:
    """Yield the items of an array, or consecutive objects, without loading the whole file."""
    buffer = _TextBuffer(text, name)
    in_array = False
    for character in iter(buffer.peek, ""):
        if character == ",":
            buffer.take(1)
        elif character == ("]" if in_array else "["):
            in_array = not in_array
            buffer.take(1)
        else:
            yield buffer.value()
    if in_array:
        raise UserError(f"{name} is cut off: its array has no closing ]. Copy or write it again.")


class _TextBuffer:
    """Holds the part of a long text that is being parsed, and reads more when needed."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._position, self._line = "", 0, 1

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while True:
            match = _NOT_SPACE.search(self._buffer, self._position)
            if match:
                self.take(match.start() - self._position)
                return match[0]
            self.take(len(self._buffer) - self._position)
            if not self._read_more():
                return ""

    def take(self, count: int) -> str:
        taken = self._buffer[self._position : self._position + count]
        self._position += count
        self._line += taken.count("\n")
        return taken

    def value(self) -> RawRecord:
        """Take the next JSON value, as text."""
        while True:
            try:
                size = _SCANNER.raw_decode(self._buffer, self._position)[1] - self._position
            except RecursionError:
                raise UserError(f"{self._name}:{self._line}: {_TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                self._read_more_or_fail(error)
            else:
                if size > records.MAX_CHARACTERS:
                    raise too_large(self._name, self._line)
                return RawRecord(self._line, self.take(size), size)

    def _read_more_or_fail(self, error: json.JSONDecodeError) -> None:
        # The buffer may end inside a word such as `false` or an escape such as `\u00e9`.
        may_continue = _ends_early(error) or len(self._buffer) - error.pos < 16
        if may_continue and len(self._buffer) - self._position > records.MAX_CHARACTERS:
            raise too_large(self._name, self._line)
        if may_continue and has_too_many_values(self._buffer[self._position :]):
            raise too_many_values(self._name, self._line)
        if may_continue and self._read_more():
            return
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        fix = "The file seems cut off" if _ends_early(error) else "Correct it"
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise UserError(f"{self._name}:{line}: not valid JSON: {problem}. {fix}.") from None

    def _read_more(self) -> bool:
        unparsed = len(self._buffer) - self._position
        more = self._text.read(min(max(_BLOCK, unparsed), _LARGEST_BLOCK))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)
