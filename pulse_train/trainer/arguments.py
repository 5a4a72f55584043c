"""The `config` argument of the Python API, which may be an object or a YAML file."""

from dataclasses import fields
from os import PathLike, fspath
from typing import Any, TypeVar

from pulse_train.config.options import amended, explicit
from pulse_train.config.runs import EvalConfig, TrainConfig
from pulse_train.errors import UserError
from pulse_train.interop.parsing import parse

Config = TypeVar("Config", TrainConfig, EvalConfig)


def checked_config(kind: type[Config], config: Any) -> Config:
    """Return a checked copy of `config` as a `kind`. Evaluation also takes a training config."""
    if isinstance(config, str | PathLike):
        shared = TrainConfig if kind is EvalConfig else None
        config = parse(kind, [f"--config={fspath(config)}"], "pulse-train", shared)
    elif kind is EvalConfig and isinstance(config, TrainConfig):
        known = {field.name for field in fields(kind)}
        config = kind(**{name: value for name, value in explicit(config).items() if name in known})
    if not isinstance(config, kind):
        name, given = kind.__name__, type(config).__name__
        raise UserError(f"Give {name}(...) or the path of a YAML config, and no {given}.")
    return amended(config)
