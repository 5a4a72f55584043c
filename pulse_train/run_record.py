"""Reading and encoding `run.json`, which says how a run stands and which step it has exported.

Its keys in version 1:

- `id`, and `status`: running, stopped, failed or finished. It stays `running` if all processes
  are killed. `reason` says why the run ended.
- `iteration`: the step at which the status was set. For a failed run, its newest checkpoint.
- `starts`: for each start its step, time, process, kernels, GPU size, package versions, git commit
  and `hub_commits`.
- `export`: the `iteration` of `model/`, the checksums of its `files`, the flags that it was
  written with, `start_was_better` and `lost_best`. `other_exports` has the checksums of what a
  user's loop has exported to other folders.
- `tests`: the fingerprints of the test sets that were scored.
- `config_crc32` and `crc32`: the checksums of `config.yaml` and of this file.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from pulse_train.errors import UserError
from pulse_train.limits import MAX_MODEL_JSON_BYTES, load_json

RECORD = "run.json"
_STATUSES = ("running", "stopped", "failed", "finished")


def is_run(path: Path) -> bool:
    """Whether `path` is a run directory. One that has lost its record still has checkpoints."""
    return (path / RECORD).exists() or any(path.glob("checkpoints/iter_*/checkpoint.json"))


def encode_record(record: dict[str, Any]) -> str:
    return json.dumps(record | {"crc32": _crc(record)}, indent=2) + "\n"


def intact_record(run: Path) -> dict[str, Any] | None:
    """Return the record of `run`, or None if it is missing or damaged."""
    try:
        record = load_json(run / RECORD, MAX_MODEL_JSON_BYTES)
        # Releases 0.1.0 and 0.2.0 wrote no checksum, so only the form of theirs can be checked.
        stored = record.pop("crc32", None)
        steps = [record, *record["starts"], record.get("export", record)]
        intact = (
            stored in (None, _crc(record))
            and record["status"] in _STATUSES
            and isinstance(record["id"], str)
            and all(isinstance(each["iteration"], int) for each in steps)
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, UserError):
        return None
    return record if intact else None


def read_record(run: Path) -> dict[str, Any]:
    """Return the record of `run`, and refuse one that is missing or damaged."""
    record = intact_record(run)
    if record:
        return record
    fault = "damaged" if (run / RECORD).exists() else "missing"
    raise UserError(
        f"{run / RECORD} is {fault}, so the state of that run is unknown. Run its train command "
        f"again, which writes a new one. Or name {run / 'model'} or one of its checkpoints."
    )


def has_finished(run: Path) -> bool:
    """Whether `model/` is the result of `run`. If not, its newest checkpoint stands for it."""
    return (run / "model").is_dir() and read_record(run)["status"] == "finished"


def _crc(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
