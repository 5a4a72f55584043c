"""Reads `--datasets-file`, a TOML file that maps the names of data sets to their files."""

import os
import re
import tomllib
from io import FileIO
from pathlib import Path

from pulse_train import limits
from pulse_train.data.readers.streams import open_text
from pulse_train.errors import UserError, did_you_mean

_KEYS = ("splits", "root", "doc", "encoded")
_MAX_CHARACTERS = 1 << 20
#: Each dot in a key is a level, and tomllib's memory grows with the square of their number.
_LONG_DOTTED_KEY = re.compile(
    rf"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{limits.MAX_DEPTH}}}""",
    re.MULTILINE,
)


class DatasetRegistry:
    """The data sets in a `--datasets-file`. Each is a TOML table with its splits and file names."""

    def __init__(self, file: str) -> None:
        self._file = file
        try:
            with FileIO(Path(file).expanduser()) as raw:
                text = open_text(raw, file, "utf-8").read(_MAX_CHARACTERS + 1)
            if len(text) > _MAX_CHARACTERS:
                raise limits.too_large(file, _MAX_CHARACTERS)
            if _LONG_DOTTED_KEY.search(text):
                raise limits.too_deep(file)
            self._tables = tomllib.loads(text)
        except RecursionError:
            raise limits.too_deep(file) from None
        except OSError as error:
            raise UserError(f"--datasets-file {file}: {error.strerror}.") from None
        except ValueError as error:
            raise UserError(f"--datasets-file {file} is not valid TOML: {error}.") from None
        if limits.is_too_deep(self._tables):
            raise limits.too_deep(file)

    def path(self, name: str, split: str) -> str:
        """Return the pre-encoded folder of a split if it exists, or else its raw file."""
        table = self._table(name)
        place = f"{self._file}: [{name}]"
        if split not in table["splits"]:
            raise UserError(f"{place} has no {split} split, only {table['splits']}.")
        folder = Path(self._file).expanduser().parent
        data = os.environ.get("DATA_DIR")
        values = {"DATA_DIR": os.path.abspath(os.path.expanduser(data or folder)), "name": name}
        root = folder / Path(_fill(table.get("root", "."), values, f"{place} root")).expanduser()
        candidates = []
        # Files of the dev split are often named "validation".
        for alias in (split, "validation") if split == "dev" else (split,):
            values = {"name": name, "split": alias}
            if "encoded" in table:
                candidates.append(root / _fill(table["encoded"], values, f"{place} encoded"))
            if "doc" in table:
                doc = _fill(table["doc"], values, f"{place} doc")
                candidates += [root / f"{doc}.jsonl{end}" for end in ("", ".gz", ".zst")]
        for candidate in candidates:
            if candidate.exists():
                return str(candidate)
        message = f"{place}: there is no {' and no '.join(map(str, candidates[:2]))}."
        if not data and "{DATA_DIR}" in table.get("root", ""):
            message += " DATA_DIR is not set, so it stands for the registry's folder."
        raise UserError(message)

    def _table(self, name: str) -> dict:
        names = [key for key, table in self._tables.items() if isinstance(table, dict)]
        if name not in names:
            raise UserError(
                f"{self._file} has no data set {name}, only: {', '.join(names) or 'none'}."
                + did_you_mean(name, names)
            )
        table, place = self._tables[name], f"{self._file}: [{name}]"
        for key, value in table.items():
            if key not in _KEYS:
                raise UserError(f"{place} has the unknown key {key}.{did_you_mean(key, _KEYS)}")
            if key != "splits" and not isinstance(value, str):
                raise UserError(f"{place} {key} must be a string.")
        if not isinstance(table.get("splits"), list):
            raise UserError(f'{place} needs a list of splits, as in splits = ["train", "dev"].')
        if "doc" not in table and "encoded" not in table:
            raise UserError(f'{place} needs doc or encoded, as in doc = "{{name}}-{{split}}".')
        return table


def _fill(pattern: str, values: dict[str, str], place: str) -> str:
    """Replace each `{name}` in `pattern` with its value. `place` is for the error message."""
    for word in re.findall(r"\{(.*?)\}", pattern):
        if word not in values:
            allowed = " and ".join(f"{{{name}}}" for name in values)
            raise UserError(f"{place} holds {{{word}}}, and may hold only {allowed}.")
    return re.sub(r"\{(.*?)\}", lambda match: values[match[1]], pattern)
