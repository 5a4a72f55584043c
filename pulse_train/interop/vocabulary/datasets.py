"""Names the data sets of other tools as data paths, and their columns as `--field` does."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pulse_train.interop.vocabulary.settings import Settings
from pulse_train.interop.vocabulary.terms import Meaning, Verdict

#: Names that our readers take for a field or a speaker without being told.
_UNDERSTOOD = {
    "messages": ("conversations",),
    "role": ("from",),
    "content": ("value",),
    "label": ("kto_tag",),
    "user": ("human",),
    "assistant": ("gpt",),
    "tool": ("observation",),
}
_LOADERS = ("json", "csv", "parquet", "arrow", "text")


def data_path(name: str, config: str = "", split: str = "train") -> str:
    """The path of what `datasets.load_dataset(name, config, split=split)` reads."""
    local = os.path.expanduser(name)
    if os.path.isfile(local) or os.path.exists(os.path.join(local, "state.json")):
        return name
    if os.path.exists(os.path.join(local, "dataset_dict.json")):
        return os.path.join(name, split.partition("[")[0])
    # Without `hf:` we would read all files of a local folder, those of its test split too.
    return f"hf:{name}{config and ':'}{config}@{split}"


def lost_slice(path: str, split: str) -> str:
    """A remark, if `split` is a slice such as `train[:10]`, which only the hub's loader applies."""
    if "[" in split and not path.startswith("hf:"):
        return f"All of {path} is read, and not only {split}."
    return ""


@dataclass
class DataSets:
    """Collects a list of data sets. `--field` and `--speaker` apply to all of them at once."""

    paths: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    #: Whether something that decides the training data was left behind.
    incomplete: bool = False
    _names: dict[str, dict[str, str]] = field(default_factory=lambda: {"field": {}, "speaker": {}})

    def add_entry(self, entry: Settings) -> None:
        """An entry of TRL's or Axolotl's list, with the arguments of `load_dataset`."""
        name, split = entry.text("path"), entry.text("split", "train")
        if not name:
            entry.reject("path", "a file, a folder or a data set on the hub")
        files: Any = entry.get("data_files", default=[])
        if isinstance(files, dict):
            files = files.get(split.partition("[")[0], [])
        files = [str(file) for file in (files if isinstance(files, list) else [files])]
        is_local = name in _LOADERS or os.path.exists(os.path.expanduser(name))
        if entry.get("data_dir") or (files and not is_local):
            self.lose(f"Of {name}, get the files with `hf download`, and add them to --data-path.")
            return
        paths = files or [data_path(name, entry.text("name"), split)]
        remark = lost_slice(paths[0], split)
        if remark:
            self.lose(remark)
        self.paths += paths

    def rename(self, option: str, names: Mapping[str, str]) -> None:
        """`names` has the data's name for each of ours. `option` is `field` or `speaker`."""
        for ours, theirs in names.items():
            if theirs and self._names[option].setdefault(theirs, ours) != ours:
                self.lose(f"The {option} {theirs} means two things. Rename it in one of the sets.")

    def lose(self, remark: str) -> None:
        self.incomplete = True
        self.remarks.append(remark)

    def meaning(self, option: str, weights: list[float] | None = None) -> Meaning:
        paths = self.paths
        if weights and len(weights) != len(paths):
            self.lose("The weights are left out, because each must go with one path.")
        elif weights:
            paths = [str(word) for pair in zip(weights, paths, strict=True) for word in pair]
        values = {option: paths}
        for kind, names in self._names.items():
            values[kind] = [
                f"{theirs}={ours}"
                for theirs, ours in names.items()
                if theirs not in (ours, *_UNDERSTOOD.get(ours, ()))
            ]
        verdict = Verdict.DIFFERS if self.remarks else Verdict.SAME
        return Meaning(
            Verdict.REFUSED if self.incomplete else verdict,
            {name: value for name, value in values.items() if value},
            " ".join(dict.fromkeys(self.remarks)),
        )
