"""Reporting to Weights & Biases."""

import json
import os
from contextlib import suppress
from typing import Any

import wandb

from pulse_train.atomic import write_atomically
from pulse_train.checkpoint.progress import Progress
from pulse_train.config.resolved import ResolvedConfig
from pulse_train.errors import UserError
from pulse_train.reporting.samples_log import SampleReply
from pulse_train.run.directory import RunDirectory


class WeightsAndBiases:
    """The tracker that logs to one W&B run, which a resumed run continues."""

    def __init__(self, config: ResolvedConfig, directory: RunDirectory, progress: Progress) -> None:
        path = directory.path.resolve()
        # W&B cannot delete logged steps, so a step that runs again after a resume is not sent.
        self._file = path / "wandb" / "sent.json"
        self._file.parent.mkdir(exist_ok=True)
        self._sent: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError):
            self._sent = json.loads(self._file.read_text())
        before = self._sent.get("run_id", directory.record["id"])
        run_id = os.environ.get("WANDB_RUN_ID") or before
        if run_id != before:
            self._sent = {}
        self._sent["run_id"] = run_id
        try:
            self._run = wandb.init(
                id=run_id,
                resume="allow",
                reinit="create_new",
                project=config.reports.wandb_project
                or os.environ.get("WANDB_PROJECT")
                or "pulse-train",
                name=config.reports.run_name or os.environ.get("WANDB_NAME") or path.name,
                dir=path,
                settings=wandb.Settings(console="off", quiet=True),
            )
        except (wandb.Error, ValueError) as error:
            raise UserError(
                f"Weights & Biases did not start: {str(error).rstrip('.')}. Check --wandb-project, "
                "WANDB_RUN_ID and `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self._run.config.update(config.stored(), allow_val_change=True)
        self._run.define_metric("*", step_metric="iteration")

    def log(self, series: str, iteration: int, values: dict[str, float]) -> None:
        self._send(series, iteration, {f"{series}/{name}": value for name, value in values.items()})

    def log_replies(self, iteration: int, replies: list[SampleReply]) -> None:
        rows = [[iteration, *reply] for reply in replies]
        table = wandb.Table(columns=["iteration", *SampleReply._fields], data=rows)
        self._send("samples", iteration, {"samples": table})

    def _send(self, series: str, iteration: int, row: dict[str, Any]) -> None:
        if iteration <= self._sent.get(series, -1):
            return
        self._sent[series] = iteration
        write_atomically(self._file, json.dumps(self._sent).encode())
        self._run.log({"iteration": iteration, **row})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
