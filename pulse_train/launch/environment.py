"""Reads the rank and the world size of this process from its launcher's variables."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pulse_train.errors import UserError

#: The ranks of `--nproc` get this variable. It names a folder for their rendezvous and errors.
WORKSPACE = "PULSE_TRAIN_WORKSPACE"
#: They get this one if their output is passed on to a notebook.
NOTEBOOK = "PULSE_TRAIN_NOTEBOOK"


@dataclass(frozen=True)
class ProcessInfo:
    """This process's place among the ranks, as its launcher describes it."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1
    #: The `init_method` of `torch.distributed`, or None if no launcher started this process.
    meeting: str | None = None

    @property
    def on_one_host(self) -> bool:
        return self.world == self.local_world


def process_info(environ: Mapping[str, str] = os.environ) -> ProcessInfo:
    """Read the variables of `--nproc`, `deepspeed`, `torchrun` or `srun`."""
    if "RANK" in environ and "WORLD_SIZE" in environ:
        rank, world = int(environ["RANK"]), int(environ["WORLD_SIZE"])
        local_world = environ.get("LOCAL_WORLD_SIZE") or environ.get("LOCAL_SIZE") or 1
        meeting = f"file://{environ[WORKSPACE]}/meeting" if WORKSPACE in environ else "env://"
        return ProcessInfo(
            rank, world, int(environ.get("LOCAL_RANK", 0)), int(local_world), meeting
        )
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets SLURM_STEP_*.
    if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _typed_in_srun_shell(environ):
        host = environ.get("MASTER_ADDR") or first_host(environ["SLURM_STEP_NODELIST"])
        # The port is below Linux's ephemeral ports, and differs between jobs that share a node.
        offset = 16 * int(environ["SLURM_JOB_ID"]) + int(environ["SLURM_STEP_ID"]) % 16
        port = environ.get("MASTER_PORT") or 16000 + offset % 16000
        tasks = tasks_by_node(environ["SLURM_STEP_TASKS_PER_NODE"])[int(environ["SLURM_NODEID"])]
        rank, world = int(environ["SLURM_PROCID"]), int(environ["SLURM_STEP_NUM_TASKS"])
        return ProcessInfo(
            rank, world, int(environ["SLURM_LOCALID"]), tasks, f"tcp://{host}:{port}"
        )
    return ProcessInfo()


def _typed_in_srun_shell(environ: Mapping[str, str]) -> bool:
    """Whether a person has started this process in `srun --pty bash`, where no other task runs it.

    The variables cannot tell, because `srun --pty pulse-train` and any srun within the shell have
    them too. But only a task with a terminal leads a session, and an interactive shell gives each
    command a process group of its own.
    """
    if "SLURM_PTY_PORT" in environ:
        task = int(environ["SLURM_TASK_PID"])
        with suppress(OSError):  # A container may hide the task.
            return os.getsid(task) == task and os.getpgrp() != task
    return False


def starts_ranks(nproc: int | None) -> bool:
    """Whether this process must start `nproc` ranks. If not, it is a rank itself."""
    process = process_info()
    if process.world > 1 and nproc not in (None, 1, process.world):
        raise UserError(
            f"--nproc {nproc}: a launcher has already started {process.world} processes. "
            "Leave the flag out."
        )
    return process.world == 1 and (nproc or 1) > 1


def command_process() -> str:
    """The host and the id of this process, or under `--nproc` of the one that has started it."""
    return f"{os.uname().nodename}:{os.getppid() if WORKSPACE in os.environ else os.getpid()}"


def in_notebook() -> bool:
    """Whether standard output goes to a notebook's cell. That is no terminal, but shows a bar."""
    return NOTEBOOK in os.environ or type(sys.stdout).__module__.startswith("ipykernel.")


def first_host(hosts: str) -> str:
    """Return `gpu07` for SLURM's node list `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def tasks_by_node(counts: str) -> list[int]:
    """Return `[4, 4, 2]` for SLURM's task counts `4(x2),2`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
