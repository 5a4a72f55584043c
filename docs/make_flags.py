"""Writes docs/flags.md from the fields of the commands' configs: `python docs/make_flags.py`."""

from dataclasses import Field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_origin

from pulse_train.cli import COMMANDS
from pulse_train.config.command_line import groups_of, help_of, metavar_of, title_of
from pulse_train.config.megatron import IdleOptions, ShapeOptions, SynonymOptions
from pulse_train.config.options import REQUIRED, base_type, flag, rules_of
from pulse_train.config.runs import TrainConfig

PAGE = Path(__file__).with_name("flags.md")
INTRODUCTION = """\
# Flags

<!-- `python docs/make_flags.py` writes this page from the fields in pulse_train/config/. -->

Each flag is also a key of the YAML file that `--config` names, and a flag wins over the file.
Those of `train` and `eval` are also the arguments of `TrainConfig` and `EvalConfig`. Dashes and
underscores are interchangeable, and `--no-FLAG` turns a switch off. For the flags of other tools,
see [Migrating](migrating.md)."""
#: `--help` leaves these groups out. The page only names their flags.
MEGATRON_GROUPS = {
    ShapeOptions: "The model's shape, which must match `--model` unless `--from-scratch` is given",
    SynonymOptions: "Other names for a flag above, or for what is always on",
    IdleOptions: "Accepted, without effect",
}


def page() -> str:
    blocks = [INTRODUCTION, *_train()]
    for name, command in COMMANDS.items():
        if name != "train":
            blocks += _other_command(name, resolve_name(f"pulse_train.{command.config}"))
    return "\n\n".join(blocks) + "\n"


def _train() -> list[str]:
    blocks = ["## train", _summary(TrainConfig)]
    groups = groups_of(TrainConfig)
    for group, fields in groups.items():
        if _shown(fields):
            title = title_of(group)
            blocks += [f"### {title[0].upper()}{title[1:]}", _list(_shown(fields))]
    blocks.append("### Megatron's other flags")
    for group, meaning in MEGATRON_GROUPS.items():
        blocks.append(f"{meaning}: {', '.join(f'`{flag(each.name)}`' for each in groups[group])}.")
    return blocks


def _other_command(name: str, kind: Any) -> list[str]:
    """A group that the command shares with `train` is named, and not listed again."""
    of_train = groups_of(TrainConfig)
    shared, own = [], []
    for group, fields in groups_of(kind).items():
        if group not in of_train:
            own += _shown(fields)
        elif _shown(fields):
            shared.append(title_of(group))
    text = _summary(kind)
    if issubclass(kind, TrainConfig):
        text += " It takes all flags of `train`."
    elif shared:
        text += f" It takes these groups of `train`: {'; '.join(shared)}."
    return [f"## {name}", text, _list(own)] if own else [f"## {name}", text]


def _summary(kind: type) -> str:
    return (kind.__doc__ or "").splitlines()[0]


def _shown(fields: list[Field[Any]]) -> list[Field[Any]]:
    return [field for field in fields if not rules_of(field).hidden]


def _list(fields: list[Field[Any]]) -> str:
    rows = []
    for field in fields:
        meaning = help_of(field)
        if field.default is REQUIRED and field.default_factory is REQUIRED:
            meaning += " (required)"
        rows.append(f"- {_usage(field)}: {meaning}")
    return "\n".join(rows)


def _usage(field: Field[Any]) -> str:
    rules, value = rules_of(field), metavar_of(field)
    if rules.positional:
        return f"`{value}`"
    words = [flag(field.name), value] if value else [flag(field.name)]
    if get_origin(base_type(field.type)) is list:
        words.append("...")
    return ", ".join(f"`{each}`" for each in [" ".join(words), *map(flag, rules.aliases)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
