"""`pulse-train requeue`: asks SLURM to run the job again if it ran out of time or was preempted."""

import os
import subprocess
from pathlib import Path

from pulse_train.config.commands import RequeueConfig
from pulse_train.config.output import require_save
from pulse_train.errors import TrainingError, UserError
from pulse_train.hub import read_json
from pulse_train.launch.signals import StopReason
from pulse_train.printing import show

_OUT_OF_TIME = (StopReason.SIGUSR1.name, StopReason.EXIT_DURATION.name)


def requeue(config: RequeueConfig) -> None:
    job = _this_job()
    if config.after_failure:
        # Before the first step, the SIGTERM of a preemption ends the ranks at once.
        if _is_preempted(job):
            _requeue(job, "which was preempted")
        return
    require_save(config)
    run = read_json(Path(config.save or "").expanduser() / "run.json")
    reason = run.get("reason") if run.get("status") == "stopped" else None
    # SIGTERM may also come from a person who wants the run to end.
    if reason in _OUT_OF_TIME or (reason == StopReason.SIGTERM.name and _is_preempted(job)):
        _requeue(job, f"to go on after step {run['iteration']}")


def _this_job() -> str:
    job = os.environ.get("SLURM_JOB_ID")
    if job is None:
        raise UserError("SLURM_JOB_ID is not set. Call `pulse-train requeue` in a batch script.")
    # One task of an array has the array's own id, and to SLURM that id means all its tasks.
    if job == os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{job}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return job


def _is_preempted(job: str) -> bool:
    """Whether the job is in its `GraceTime`. SLURM before 24.05 lets such a job complete."""
    query = ["--noheader", "--states=RUNNING", "--Format=PreemptTime", f"--jobs={job}"]
    return _slurm(job, "squeue", *query) not in ("", "N/A")


def _requeue(job: str, why: str) -> None:
    show(f"Requeueing job {job}, {why}.")
    _slurm(job, "scontrol", "requeue", job)


def _slurm(job: str, *command: str) -> str:
    try:
        return subprocess.check_output(command, text=True).strip()
    except (OSError, subprocess.CalledProcessError) as error:
        raise TrainingError(
            f"SLURM did not requeue job {job} ({error}). Submit it again; the run will resume."
        ) from None
