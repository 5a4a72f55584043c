"""Reads a config file, and keeps the line of each key."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pulse_train.errors import UserError


class Entry(NamedTuple):
    """A key of a config file, or a flag."""

    #: With underscores, and without the dashes in front.
    name: str
    value: Any
    typed: str
    #: `FILE:LINE`, or None for a flag.
    place: str | None = None

    @property
    def label(self) -> str:
        return f"{self.place}: {self.typed}" if self.place else self.typed


def plain_name(typed: str) -> str:
    return typed.lstrip("-").replace("-", "_")


def read_entries(path: str, role: str = "--config") -> list[Entry]:
    """The keys of a YAML file in their order. One that is there twice is listed twice."""
    try:
        content = Path(path).read_bytes()
        document, tree = yaml.safe_load(content), yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"{role} {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:  # The latter for a date such as 2025-13-01.
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else path
        raise UserError(f"{place}: not valid YAML: {getattr(error, 'problem', error)}.") from None
    if document is None or tree is None:
        return []
    if not isinstance(document, dict):
        raise UserError(f"{path}: expected lines of `key: value`, such as `lr: 1e-4`.")
    # YAML reads some keys, such as `no` and `1`, as other things than text. None of them is ours.
    return [
        Entry(plain_name(key), document.get(key, key), key, f"{path}:{node.start_mark.line + 1}")
        for node, _ in tree.value
        for key in [node.value]
    ]
