"""Another tool's settings, and typed access to values that came as text or from YAML."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from pulse_train.config.options import TRUTH, parse_number
from pulse_train.errors import UserError


class Epoch(NamedTuple):
    """What one pass over the training data holds."""

    examples: int
    sequences: int


#: Reads the data that some values of our options name. None if that cannot be done.
Measure = Callable[[dict[str, Any]], Epoch | None]


@dataclass(frozen=True)
class Settings:
    """Everything that was given, under the names that it was given by. `None` means unset."""

    values: Mapping[str, Any]
    #: The GPUs that the settings were written for.
    gpus: int = 1
    #: Known only once the data has been read.
    epoch: Epoch | None = None
    #: Whether the chat template reads `enable_thinking`. It is assumed until that has been read.
    template_can_stop_thinking: bool = True

    def get(self, *names: str, default: Any = None) -> Any:
        """The value of the first of `names` that is set."""
        return next((self.values[n] for n in names if self.values.get(n) is not None), default)

    def word(self, *names: str) -> Any:
        """The value in a form to compare: a truth value, a number, or text in lower case."""
        value = self.get(*names)
        if not isinstance(value, str):
            return value
        number = parse_number(value)
        return TRUTH.get(value.lower(), value.lower()) if number is None else number

    def switch(self, name: str) -> bool:
        if self.word(name) not in (None, True, False):
            self.reject(name, "true or false")
        return bool(self.word(name))

    def number(self, name: str, default: float = 0) -> float:
        number = parse_number(self.get(name, default=default))
        return self.reject(name, "a number") if number is None else number

    def count(self, name: str, default: int = 1) -> int:
        number = self.number(name, default)
        if number < 1 or number != int(number):
            self.reject(name, "a whole number above 0")
        return int(number)

    def text(self, name: str, default: str = "") -> str:
        value = self.get(name, default=default)
        if isinstance(value, bool | list | dict):
            self.reject(name, "a name or a path")
        return str(value)

    def names(self, name: str) -> list[str]:
        """A list, which may also be written with commas."""
        value = self.get(name, default=[])
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, bool | list | dict) for item in items):
            self.reject(name, "a list of names")
        return [word.strip() for item in items for word in str(item).split(",") if word.strip()]

    def section(self, name: str) -> "Settings":
        """Nested settings, which a command line gives as JSON."""
        value = self.get(name, default={})
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                value = None
        if not isinstance(value, dict):
            self.reject(name, "keys with values")
        return Settings({str(key): each for key, each in value.items()})

    def sections(self, name: str) -> list["Settings"]:
        entries = self.get(name, default=[])
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            self.reject(name, "a list of entries such as `- path: train.jsonl`")
        return [Settings({name: entry}).section(name) for entry in entries]

    def reject(self, name: str, wanted: str) -> NoReturn:
        raise UserError(f"{name} takes {wanted}, not {self.get(name)!r}.")
