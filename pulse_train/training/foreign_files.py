"""Refuses a `--save` in which a run would replace files that no run has written."""

import re
from pathlib import Path

from pulse_train.checkpoint.manager import checkpoints_in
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


def refuse_foreign_files(path: Path) -> None:
    foreign = [name for name, start in _BEGINNINGS.items() if _is_foreign(path / name, start)]
    if not (path / "run.json").exists():
        foreign += [name for name in _AFTER_RUN_JSON if (path / name).exists()]
    if foreign:
        raise UserError(
            f"--save {path} holds a {foreign[0]} that no run of pulse-train made, and that this "
            "one would replace. Choose another folder."
        )
    if (path / "model").exists() and not checkpoints_in(path):
        raise UserError(
            f"--save {path} holds a finished model and no checkpoint to go on from, so this run "
            "would replace it. Choose another folder."
        )


def _is_foreign(file: Path, beginning: bytes) -> bool:
    if not file.is_file():
        return file.exists()
    with file.open("rb") as stream:
        # A kill or a power cut can leave one of our files empty, or full of zeros.
        head = stream.read(256).strip(b"\0")
    return bool(head) and not re.match(beginning, head)
