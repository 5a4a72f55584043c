"""The files that describe a run: `run.json`, its config, and the logs of its metrics."""

import json
import math
import os
import secrets
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pulse_train.atomic import keep_as_orig, write_atomically
from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.checkpoint.progress import Progress
from pulse_train.config.parsing import to_yaml
from pulse_train.config.runs import TrainConfig
from pulse_train.errors import TrainingError
from pulse_train.launch.environment import command_process
from pulse_train.printing import show
from pulse_train.reporting.replies import SAMPLES
from pulse_train.run.logs import LOGS, cut_log, repair_log
from pulse_train.run.provenance import provenance
from pulse_train.run_record import RECORD, encode_record, intact_record

#: The format version of `run.json` and of each line in `metrics.jsonl` and `eval.jsonl`.
VERSION = 1


class RunDirectory:
    """The files that rank 0 writes. Checkpoints are not among them: all ranks write those."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record: dict[str, Any] = {"version": VERSION, "id": secrets.token_hex(8), "starts": []}
        #: The GPU memory of one rank, in GiB, that the layout was chosen for. 0 if none was chosen.
        self.gpu_memory = 0.0
        #: The commit of each `NAME@REVISION` that the run reads from the hub.
        self.hub_commits: dict[str, str] = {}

    def open(self) -> None:
        """Read the record of the earlier starts, if there is an intact one."""
        self.record = intact_record(self.path) or self.record

    def begin(
        self,
        config: TrainConfig,
        settings: dict[str, Any],
        progress: Progress,
        idle: bool,
        kernels: str,
        resumes: bool,
    ) -> None:
        """Record this start, and delete the metrics of the steps that will run again."""
        path, iteration = self.path, progress.iteration
        if (path / RECORD).exists() and intact_record(path) is None:
            show(f"{path / RECORD} is damaged. The run writes a new one.", file=sys.stderr)
            keep_as_orig(path / RECORD, path)
        elif resumes and not (path / RECORD).exists():
            show(f"{path / RECORD} is missing. The run writes a new one.", file=sys.stderr)
        start = {"iteration": iteration, "kernels": kernels, "gpu_memory": self.gpu_memory}
        start |= {"hub_commits": self.hub_commits, "process": command_process()}
        self.record["starts"].append(start | provenance())
        self.set_status("running", iteration)
        self.repair_logs()
        with writing(path):
            # An `idle` start takes no step. It keeps the old config, which trained the model.
            if not (idle and (path / "config.yaml").exists()):
                self._write_config(to_yaml(config))
                _write_text(path / "deepspeed.resolved.json", json.dumps(settings, indent=2) + "\n")
            for name, last in (("metrics.jsonl", iteration), ("eval.jsonl", progress.validated)):
                found = cut_log(path / name, -1 if last is None else last)
                # A run that began with --load has no lines for the steps before that.
                logged = last is not None and last > self.record["starts"][0]["iteration"]
                if resumes and logged and found != last:
                    show(
                        f"{path / name} has lost lines up to step {last}. Training needs none.",
                        file=sys.stderr,
                    )
            if (path / SAMPLES).exists():
                cut_log(path / SAMPLES, iteration or -1)

    def repair_logs(self) -> None:
        for name in LOGS:
            with writing(self.path / name):
                repair_log(self.path / name)

    def _write_config(self, text: str) -> None:
        """Write `config.yaml`. If the user has written or edited the one that is there, keep it."""
        file, ours = self.path / "config.yaml", self.record.get("config_crc32")
        self.record["config_crc32"] = crc = zlib.crc32(text.encode())
        if file.exists() and zlib.crc32(file.read_bytes()) not in (ours, crc):
            keep_as_orig(file, self.path)
        _write_text(file, text)
        self.write_record()

    def kernels_before(self) -> str:
        """The kernels that computed the step we resume from. In a new run, the current ones."""
        *earlier, newest = self.record["starts"]
        before = [start for start in earlier if start["iteration"] < newest["iteration"]]
        return [newest, *before][-1].get("kernels", "torch")

    def set_status(self, status: str, iteration: int, reason: str | None = None) -> None:
        """`status` is `running`, `stopped`, `failed` or `finished`. Job scripts read it."""
        self.record |= {"status": status, "iteration": iteration, "reason": reason}
        self.write_record()

    def write_record(self) -> None:
        with writing(self.path):
            _write_text(self.path / RECORD, encode_record(self.record))

    def append(self, name: str, line: dict[str, Any]) -> None:
        with writing(self.path / name), (self.path / name).open("a") as file:
            file.write(json.dumps({**finite(line), "version": VERSION}) + "\n")

    def history(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl` and `eval.jsonl`, in the order in which they came about."""
        entries = []
        for name in ("metrics.jsonl", "eval.jsonl"):
            with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                for text in file:
                    with suppress(ValueError):  # A power cut can leave zeros in place of a line.
                        entries.append({"split": "train"} | json.loads(text))
                        entries[-1].pop("version", None)
        # The test comes last, but has the step of the best model.
        return sorted(entries, key=lambda entry: (entry["split"] == "test", entry["iteration"]))

    def sync(self) -> None:
        """Flush the metrics to disk, so that a power cut cannot keep a checkpoint without them."""
        for name in ("metrics.jsonl", "eval.jsonl", *[SAMPLES] * (self.path / SAMPLES).exists()):
            with writing(self.path / name), (self.path / name).open("a") as file:
                os.fsync(file.fileno())


def finite(line: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, so None stands for it."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()
    }


def record_failure(path: Path, reason: str, process: str) -> None:
    """Mark the run in `path` as failed, if it is running and `process` has started it."""
    directory = RunDirectory(path)
    # The failure may be a full disk, and its own message matters more than this record.
    with suppress(OSError, ValueError, LookupError, TypeError, TrainingError):
        directory.open()
        record = directory.record
        if record["status"] == "running" and record["starts"][-1]["process"] == process:
            saved = [int(folder.name[5:]) for folder in checkpoints_in(path)]
            directory.set_status("failed", max(saved, default=0), reason)


def gpu_memory_at(path: Path, iteration: int) -> float | None:
    """The `gpu_memory` with which the run in `path` took step `iteration`, if it is recorded."""
    starts = (intact_record(path) or {}).get("starts", [])
    before = [start for start in starts if start["iteration"] < iteration]
    return before[-1].get("gpu_memory") if before else None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write {path}: {error.strerror}. The checkpoints are unharmed. "
            "Make room, and run the same command again."
        ) from None


def _write_text(path: Path, text: str) -> None:
    write_atomically(path, text.encode(), durable=True)
