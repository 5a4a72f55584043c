"""Keeping a run's logs readable: after a kill, a resume from an earlier step, or damage."""

import json
import sys
from pathlib import Path
from typing import Any

from pulse_train.atomic import keep_as_orig, publish
from pulse_train.printing import show

#: The log of the replies to `--sample-prompts`.
SAMPLES = "samples.jsonl"
#: Each log, and the keys beside `iteration` that its readers rely on.
LOGS = {
    "metrics.jsonl": {"loss", "tokens", "supervised_tokens", "step_time_s"},
    "eval.jsonl": {"name", "split", "loss"},
    SAMPLES: {"prompt", "reply"},
}
_BEGINNING = b'{"iteration": '


def repair_log(path: Path) -> None:
    """If the log is damaged, keep it under another name, and write its intact lines anew."""
    if not path.exists():
        return
    with path.open("rb") as file:
        if all(_parse(text, path.name) or _is_unfinished(text) for text in file):
            return
    draft = path.with_name(f".{path.name}.repaired")
    with path.open("rb") as file, draft.open("wb") as repaired:
        repaired.writelines(text for text in file if _parse(text, path.name))
    show(f"{path} is damaged. The run goes on with its intact lines.", file=sys.stderr)
    keep_as_orig(path, path.parent)
    publish(draft, path)


def cut_log(path: Path, iteration: int) -> int | None:
    """Delete the lines after `iteration`, an incomplete last line, and the final test scores.

    Returns the step of the last line that is left.
    """
    end, last = 0, None
    with path.open("a+b") as file:
        file.seek(0)
        for text in iter(file.readline, b""):
            line = _parse(text, path.name)
            if line and line["iteration"] <= iteration and line.get("split") != "test":
                end, last = file.tell(), line["iteration"]
        file.truncate(end)
    return last


def _parse(text: bytes, log: str) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
        whole = isinstance(line["iteration"], int) and line.keys() >= LOGS[log]
    except (ValueError, LookupError, TypeError):
        return None
    return line if whole and text.endswith(b"\n") else None


def _is_unfinished(text: bytes) -> bool:
    """A kill can leave the start of a last line, and a power cut zeros in place of it."""
    start = text.strip(b"\0")[: len(_BEGINNING)]
    return not text.endswith(b"\n") and _BEGINNING.startswith(start)
