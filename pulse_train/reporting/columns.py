"""Lays text out in columns for a terminal, where a Chinese character takes two cells."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from pulse_train.printing import visible

#: Of a longer text, only the beginning and the end are shown.
_MOST_LINES = 12
_BETWEEN = " | "


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align the first column to the left, and the others to the right."""
    rows = [[" ".join(visible(cell).split()) for cell in row] for row in rows]
    widths = [max(map(width_of, column)) for column in zip(*rows, strict=True)]
    lines = []
    for first, *others in rows:
        cells = [first + _padding(first, widths[0])]
        cells += [_padding(c, width) + c for c, width in zip(others, widths[1:], strict=True)]
        lines.append("  ".join(cells))
    return lines


def side_by_side(texts: Sequence[str], width: int) -> list[str]:
    """Wrap each of `texts` into its equal share of `width` cells."""
    each = max((width - len(_BETWEEN) * (len(texts) - 1)) // len(texts), 8)
    columns = [_shortened(list(_wrap(text, each))) for text in texts]
    return [
        _BETWEEN.join(cell + _padding(cell, each) for cell in row).rstrip()
        for row in zip_longest(*columns, fillvalue="")
    ]


def width_of(text: str) -> int:
    return sum(map(_cells, text))


def _cells(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _padding(text: str, width: int) -> str:
    return " " * (width - width_of(text))


def _wrap(text: str, width: int) -> Iterator[str]:
    """Break lines after a space where there is one. `textwrap` would count characters."""
    for paragraph in visible(text).expandtabs(4).splitlines():
        line = ""
        for character in paragraph:
            if width_of(line + character) > width:
                end = line.rfind(" ") + 1 or len(line)
                yield line[:end]
                line = line[end:]
            line += character
        yield line


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    half = _MOST_LINES // 2
    return [*lines[: half - 1], "[...]", *lines[-half:]]
