"""Refuses a `--save` in which a run would replace files that no run has written."""

import os
import re
from pathlib import Path

from pulse_train.atomic import keep_as_orig
from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.config.runs import TrainConfig
from pulse_train.errors import UserError

#: How these files of ours begin. A run writes the first two before its `run.json`.
_BEGINNINGS = {
    "data.json": rb'{\s*"version": \d+,\s*"template": ',
    "set_aside.jsonl": rb'{"set": ',
    "run.json": rb'{\s*"version": \d+,\s*"id": "[0-9a-f]{16}"',
    **dict.fromkeys(("metrics.jsonl", "eval.jsonl", "samples.jsonl"), rb'{"iteration": '),
}
#: These are ours if `run.json` is. A foreign `config.yaml` is renamed instead.
_AFTER_RUN_JSON = "model", "metrics.jsonl", "eval.jsonl", "progress.svg", "deepspeed.resolved.json"


def refuse_foreign_files(path: Path, config: TrainConfig) -> None:
    """Refuse the folder `path` if a file in it has a name of ours, but is the user's."""
    foreign = [name for name, start in _BEGINNINGS.items() if _is_foreign(path / name, start)]
    if checkpoints_in(path):
        # The folder is a run's, so such a file is a damaged one. It is kept beside a new one.
        inputs = _input_files(config)
        files = [path / name for name in foreign if (path / name).is_file()]
        damaged = [file.name for file in files if file.resolve() not in inputs]
        foreign = [name for name in foreign if name not in damaged]
        for name in {"data.json", "set_aside.jsonl"}.intersection(damaged):
            keep_as_orig(path / name, path)
    elif not (path / "run.json").exists():
        foreign += [name for name in _AFTER_RUN_JSON if (path / name).exists()]
    if foreign:
        raise UserError(
            f"--save {path} holds a {foreign[0]} that no run of pulse-train made, and that this "
            "one would replace. Choose another folder, or move that file."
        )
    if (path / "model").exists() and not checkpoints_in(path):
        raise UserError(
            f"--save {path} holds a finished model and no checkpoint to go on from, so this run "
            "would replace it. Choose another folder."
        )


def _input_files(config: TrainConfig) -> set[Path]:
    """The paths that the flags name as data, some of them as `NAME=PATH`."""
    words = [*config.data_path, *config.valid_data_path, *config.test_data_path]
    paths = [*words, *(word.partition("=")[2] for word in words), config.sample_prompts]
    return {Path(os.path.expanduser(path)).resolve() for path in paths if path}


def _is_foreign(file: Path, beginning: bytes) -> bool:
    if not file.is_file():
        return file.exists()
    with file.open("rb") as stream:
        # A kill or a power cut can leave one of our files empty, or full of zeros.
        head = stream.read(256).strip(b"\0")
    return bool(head) and not re.match(beginning, head)
