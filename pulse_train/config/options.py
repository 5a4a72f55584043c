"""Defines options: dataclass fields with a help text, limits, and conversion of their values."""

import dataclasses
import json
import math
import os
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

from pulse_train.errors import UserError

REQUIRED: Any = dataclasses.MISSING
Config = TypeVar("Config", bound="Options")
#: The words that may follow a switch, as on transformers' command line.
TRUTH = dict.fromkeys(("true", "yes", "t", "y", "1"), True)
TRUTH |= dict.fromkeys(("false", "no", "f", "n", "0"), False)


@dataclass(frozen=True)
class Option:
    """What the command line knows about a field, beyond its name, type and default."""

    help: str
    metavar: str | None = None
    minimum: float | None = None
    above: float | None = None
    below: float | None = None
    maximum: float | None = None
    aliases: tuple[str, ...] = ()
    #: Only one option of this group may be set. A flag overrides the group's key in a YAML file.
    one_of: str | None = None
    positional: bool = False
    hidden: bool = False


def option(default: Any, help: str, metavar: str | None = None, **rules: Any) -> Any:
    """A dataclass field that is also a flag and a YAML key. `rules` are `Option`'s fields."""
    metadata = {"option": Option(help, metavar, **rules)}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    """The spelling of a field on the command line."""
    return "--" + name.replace("_", "-")


def rules_of(field: dataclasses.Field[Any]) -> Option:
    return field.metadata["option"]


def base_type(annotation: Any) -> Any:
    """Return `X` for the annotation `X | None`."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        return next(arg for arg in typing.get_args(annotation) if arg is not type(None))
    return annotation


@dataclass(kw_only=True)
class Options:
    """A group of options. Values are converted and checked when the object is made.

    A subclass's docstring is its heading in `--help`. It checks options against each other in
    `check`, after calling its parent's.
    """

    def __new__(cls, *_: Any, **values: Any) -> Self:
        self = super().__new__(cls)
        # A DeepSpeed config may override a default, but not the same value if the user gave it.
        vars(self)["_given"] = frozenset(values)
        return self

    def __post_init__(self) -> None:
        chosen: dict[str, str] = {}
        for field in dataclasses.fields(self):
            value = convert(field, getattr(self, field.name))
            setattr(self, field.name, value)
            group = field.metadata["option"].one_of
            if group and value is not None and value is not False:
                first = chosen.setdefault(group, field.name)
                if first != field.name:
                    raise UserError(f"Give either {flag(first)} or {flag(field.name)}, not both.")
        self.check()

    def check(self) -> None:
        """Raise `UserError` for options that do not go together."""


def accepted_names(kind: type[Options]) -> dict[str, tuple[dataclasses.Field[Any], bool]]:
    """Every name that `kind` accepts, with its field and whether the name negates it."""
    found = {}
    for field in dataclasses.fields(kind):
        for name in (field.name, *rules_of(field).aliases):
            found[name] = (field, False)
            if base_type(field.type) is bool:
                found[f"no_{name}"] = (field, True)
    return found


def explicit(config: Options) -> dict[str, Any]:
    """The values that were given to `config`, or set on it since."""
    values = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        default = [] if field.default is REQUIRED else field.default
        if value != default or (value is not None and field.name in vars(config)["_given"]):
            values[field.name] = value
    return values


def amended(config: Config, **changes: Any) -> Config:
    """Return a checked copy of `config`. The `changes` count as values that the user gave."""
    return type(config)(**explicit(config) | changes)


def convert(field: dataclasses.Field[Any], value: Any) -> Any:
    """Convert a value from the command line or YAML to the field's type, and check its limits."""
    kind = base_type(field.type)
    if value is None and kind is not field.type:
        return None
    name = flag(field.name)
    if typing.get_origin(kind) is list:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [_convert_scalar(name, typing.get_args(kind)[0], item) for item in items]
    rules: Option = field.metadata["option"]
    if rules.metavar == "JSON" and isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    value = _convert_scalar(name, kind, value)
    limits: list[tuple[str, float | None, Callable[[float], bool]]] = [
        ("at least", rules.minimum, lambda limit: value >= limit),
        ("above", rules.above, lambda limit: value > limit),
        ("below", rules.below, lambda limit: value < limit),
        ("at most", rules.maximum, lambda limit: value <= limit),
    ]
    for words, limit, holds in limits:
        if limit is not None and not holds(limit):
            raise UserError(f"{name} must be {words} {limit}, not {value}.")
    return value


def _convert_scalar(name: str, kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is Literal:
        choices = {str(choice).lower(): choice for choice in typing.get_args(kind)}
        if str(value).lower() in choices:
            return choices[str(value).lower()]
        wanted = "one of " + ", ".join(choices)
    elif kind is bool:
        if isinstance(value, bool):
            return value
        wanted = "true or false"
    elif kind is str:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, str | int | float) and not isinstance(value, bool) and value != "":
            return str(value)
        wanted = "a name or a path"
    else:
        number = parse_number(value)
        if number is not None and (kind is float or number == int(number)):
            return kind(number)
        wanted = "a whole number" if kind is int else "a number"
    raise UserError(f"{name} takes {wanted}, not {value!r}.")


def parse_number(value: Any) -> float | None:
    # Strings are accepted too: flags are strings, and YAML 1.1 reads 1e-4 as a string.
    if isinstance(value, bool):
        return None
    try:
        return int(str(value))
    except ValueError:
        try:
            return float(value) if math.isfinite(float(value)) else None
        except (TypeError, ValueError):
            return None
