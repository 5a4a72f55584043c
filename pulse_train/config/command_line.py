"""Reads the flags of a command line, and builds its `--help`."""

import argparse
import dataclasses
import re
import textwrap
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn

from pulse_train.config.config_file import Entry, plain_name
from pulse_train.config.options import (
    REQUIRED,
    TRUTH,
    Options,
    accepted_names,
    base_type,
    flag,
    rules_of,
)
from pulse_train.config.output import TRACKERS
from pulse_train.errors import UserError

#: A long `--help` opens with these.
MOST_NEEDED = (
    *("model", "data_path", "valid_data_path", "split", "save", "epochs", "lr"),
    *("global_batch_size", "seq_length", "lora_rank", "objective", "nproc"),
)
_LONG_HELP = 2 * len(MOST_NEEDED)
_FLAG = re.compile(r"(--\w[\w.-]*)(?:=(.*))?", re.DOTALL)


def flags_in(arguments: Sequence[str]) -> list[Entry]:
    """Each flag with the words after it: `True` for none, and a list for several."""
    return [
        Entry(plain_name(typed), words[0] if len(words) == 1 else words or True, typed)
        for typed, words, _ in _groups(arguments)
        if typed
    ]


def read_flags(
    kind: type[Options], arguments: Sequence[str], program: str
) -> tuple[dict[str, Any], list[Entry], list[str]]:
    """The values of `kind`'s own flags, all other flags, and the words that belong to none."""
    accepted = accepted_names(kind)
    has_positional = any(rules_of(field).positional for field in dataclasses.fields(kind))
    ours: list[str] = []
    others: list[Entry] = []
    for typed, words, attached in _groups(arguments):
        name = plain_name(typed)
        field, negated = accepted.get(name, (None, False))
        is_switch = field is not None and base_type(field.type) is bool
        truth = TRUTH.get(words[0].lower()) if words else None
        # In `export --merge 1`, the 1 is a folder.
        if has_positional and not attached and words and words[0].lower() not in ("true", "false"):
            truth = None
        if not typed:
            ours += words
        elif is_switch and field and truth is not None:
            ours += [flag(field.name if truth != negated else f"no_{field.name}"), *words[1:]]
        elif (field is None and name not in ("config", "help")) or (
            field and is_shared(name, words)
        ):
            others += flags_in([f"{typed}={words[0]}", *words[1:]] if attached else [typed, *words])
        elif is_switch and attached:
            raise UserError(f"{typed} takes true or false, not {words[0]!r}.")
        else:
            ours += [f"{flag(name)}={words[0]}", *words[1:]] if attached else [flag(name), *words]
    namespace, left = _parser(kind, program).parse_known_args(ours)
    return vars(namespace), others, left


def is_shared(name: str, value: Any) -> bool:
    """Whether this is a name of ours with a value that only transformers has."""
    words = value if isinstance(value, list) else [value]
    if name == "report_to":
        return value is not None and any(word not in TRACKERS for word in words)
    # Megatron's is a switch, and theirs names a file.
    return name == "deepspeed" and bool(words) and not isinstance(words[0], bool)


def _groups(arguments: Sequence[str]) -> Iterator[tuple[str, list[str], bool]]:
    """Each flag, its words, and whether `=` joins the first. Words before all flags have ""."""
    typed, words, attached = "", list[str](), False
    for number, argument in enumerate(arguments):
        match = _FLAG.fullmatch(argument)
        if not match and argument not in ("--", "-h"):
            words.append(argument)
            continue
        yield typed, words, attached
        if argument == "--":
            typed, words = "", list(arguments[number:])
            break
        typed, value = match.groups() if match else ("--help", None)
        words, attached = [] if value is None else [value], value is not None
    yield typed, words, attached


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` lists the flags.")


def _parser(kind: type[Options], program: str) -> argparse.ArgumentParser:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    positionals = [f"{rules_of(f).metavar} " for f in fields.values() if rules_of(f).positional]
    summary, _, details = (kind.__doc__ or "").partition("\n")
    epilog = "Dashes and underscores are interchangeable. --no-FLAG turns a switch off."
    if "lr" in fields:
        epilog += "\nThe flags of transformers, TRL and peft work too: see docs/switching.md."
    parser = _Parser(
        prog=program,
        usage=f"%(prog)s {''.join(positionals)}[--config FILE] [FLAG ...]",
        description=f"{summary}\n{textwrap.dedent(details)}",
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    for title, names in _sections(kind):
        group = parser.add_argument_group(title)
        for name in names:
            if name == "config":
                group.add_argument(
                    "--config", metavar="FILE", help="YAML with flags as keys; flags win"
                )
                group.add_argument("-h", "--help", action="help", help="show this help")
            else:
                _add_flag(parser if rules_of(fields[name]).hidden else group, fields[name])
    return parser


def _sections(kind: type[Options]) -> list[tuple[str, list[str]]]:
    """The headings of `--help` with their options. argparse leaves out one that shows none."""
    names = [field.name for field in dataclasses.fields(kind)]
    shown = [field.name for field in dataclasses.fields(kind) if not rules_of(field).hidden]
    first = [name for name in MOST_NEEDED if name in shown and len(shown) > _LONG_HELP]
    sections = []
    for owner in kind.__mro__:
        own = [name for name in names if name in vars(owner).get("__annotations__", {})]
        title = "this command" if owner is kind else (owner.__doc__ or "").rstrip(".")
        sections.append((title, [name for name in own if name not in first]))
        names = [name for name in names if name not in own]
    sections.insert(1, ("what most runs need", first))
    sections.insert(2, ("general", ["config"]))
    return sections


def _add_flag(group: Any, field: dataclasses.Field[Any]) -> None:
    rules, kind = rules_of(field), base_type(field.type)
    text = rules.help.replace("%", "%%")
    if kind is not bool and field.default not in (REQUIRED, None):
        text += f" (default: {field.default})"
    if rules.hidden:
        text = argparse.SUPPRESS
    names = (field.name, *rules.aliases)
    if rules.positional:
        group.add_argument(field.name, nargs="?", metavar=rules.metavar, help=text)
    elif kind is bool:
        # The help lists only the form that changes the default: --FLAG or --no-FLAG.
        for value, prefix in ((True, ""), (False, "no_")):
            group.add_argument(
                *(flag(prefix + name) for name in names),
                dest=field.name,
                action="store_const",
                const=value,
                help=text if value != bool(field.default) else argparse.SUPPRESS,
            )
    else:
        settings = {"metavar": rules.metavar or {int: "N", float: "X"}.get(kind)}
        if typing.get_origin(kind) is Literal:
            settings["metavar"] = "|".join(map(str, typing.get_args(kind)))
        if typing.get_origin(kind) is list:
            settings |= {"nargs": "+", "action": "extend"}
        group.add_argument(*map(flag, names), dest=field.name, help=text, **settings)
