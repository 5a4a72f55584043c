"""Implements `--nproc`: starts ranks on this machine, and kills all when one fails."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dill
import yaml

from pulse_train.config.options import Options, explicit
from pulse_train.errors import TrainingError, UserError
from pulse_train.launch.environment import NOTEBOOK, WORKSPACE, in_notebook
from pulse_train.launch.relay import Relay
from pulse_train.launch.signals import STOP_SIGNALS, handling

_USUAL_CAUSES: dict[int, str] = {
    signal.SIGKILL: ", as when the system runs out of memory",
    signal.SIGABRT: ", as when NCCL waits for longer than --distributed-timeout-minutes",
}


def run_command(
    name: str,
    config: Options,
    nproc: int,
    arguments: tuple[Any, ...] = (),
    answer: Callable[[Any], Any] | None = None,
) -> Any:
    """Run `pulse-train NAME` as `nproc` ranks, and return what they passed to `send_result`.

    They get `arguments` from `received_arguments`, and `answer` replies to rank 0's `ask_parent`.
    """

    def command(workspace: Path) -> list[str]:
        (workspace / "config.yaml").write_text(yaml.safe_dump(explicit(config)))
        if arguments:
            (workspace / "arguments").write_bytes(pickle.dumps((sys.path, _pickled(arguments))))
        return ["-m", "pulse_train", name, "--config", str(workspace / "config.yaml")]

    return run_ranks(command, nproc, answer)


def _pickled(arguments: tuple[Any, ...]) -> bytes:
    # Unlike pickle, dill takes a lambda, and a function that a script or a notebook defines.
    try:
        return dill.dumps(arguments, recurse=True)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"With nproc, the loss function is sent to each rank, and that fails: {error}. Define "
            "it in a module of its own, or start the ranks with torchrun."
        ) from None


def received_arguments() -> tuple[Any, ...]:
    """Under `--nproc`, return the `arguments` that `run_command` was given."""
    if (
        WORKSPACE not in os.environ
        or not (file := Path(os.environ[WORKSPACE], "arguments")).exists()
    ):
        return ()
    paths, arguments = pickle.loads(file.read_bytes())
    sys.path += [path for path in paths if path not in sys.path]
    return dill.loads(arguments)


def send_result(result: Any) -> None:
    """Under `--nproc`, pass rank 0's `result` to the process that started the ranks."""
    if WORKSPACE in os.environ and os.environ["RANK"] == "0":
        workspace = Path(os.environ[WORKSPACE])
        if workspace.exists():
            (workspace / "result").write_bytes(pickle.dumps(result))


def run_ranks(
    arguments: Callable[[Path], Sequence[str]],
    nproc: int,
    answer: Callable[[Any], Any] | None = None,
) -> Any:
    """Run Python with `arguments(workspace)` as `nproc` ranks. Raises the earliest failure."""
    ranks: list[subprocess.Popen[bytes]] = []
    received, relay = set[int](), Relay()

    def forward(number: int) -> None:
        if number == signal.SIGINT and number in received and relay.answering:
            raise KeyboardInterrupt  # Or a callback that hangs could never be left.
        received.add(number)
        # The terminal has sent Ctrl-C to the ranks too. On a second SIGINT they would not save.
        for rank in ranks:
            rank.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

    with (
        TemporaryDirectory(prefix="pulse-train-") as folder,
        handling(STOP_SIGNALS, forward),
        closing(relay),
    ):
        workspace = Path(folder)
        command = [sys.executable, *arguments(workspace)]
        shared = {WORKSPACE: folder, "WORLD_SIZE": str(nproc), "LOCAL_WORLD_SIZE": str(nproc)}
        try:
            for rank in range(nproc):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                ranks.append(_start(command, shared | own, relay, None if rank else answer))
            while not any(statuses := [rank.poll() for rank in ranks]) and None in statuses:
                relay.serve(0.05)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        while relay.serve(0):
            pass
        if signal.SIGINT in received and {-signal.SIGTERM, -signal.SIGINT} & {*statuses}:
            raise KeyboardInterrupt  # It came before training, when there was nothing to save.
        if any(statuses):
            raise _first_failure(workspace, statuses)
        result = workspace / "result"
        return pickle.loads(result.read_bytes()) if result.exists() else None


def _start(
    command: list[str], variables: dict[str, str], relay: Relay, answer: Callable[[Any], Any] | None
) -> subprocess.Popen[bytes]:
    options: dict[str, Any] = {}
    with ExitStack() as stack:
        if answer is not None:
            connection, its_variables = relay.answer(answer)
            options["pass_fds"] = [stack.enter_context(connection).fileno()]
            variables = variables | its_variables
        if in_notebook():
            # A cell shows what goes to the kernel's `sys.stdout`, which a rank does not inherit.
            options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            variables = variables | {NOTEBOOK: "1", "PYTHONIOENCODING": "utf-8"}
        process = subprocess.Popen(command, env=os.environ | variables, **options)
    if process.stdout and process.stderr:
        relay.copy(process.stdout, sys.stdout)
        relay.copy(process.stderr, sys.stderr)
    return process


def _first_failure(workspace: Path, statuses: list[int | None]) -> BaseException:
    errors = sorted(workspace.glob("error-*"))
    status = int(errors[0].name.rpartition("-")[2]) if errors else None
    if status == 128 + signal.SIGINT:
        return KeyboardInterrupt()
    for rank, code in enumerate(statuses):
        # A killed rank is the cause. The other ranks only report a closed connection.
        if code is not None and code < 0:
            hint = _USUAL_CAUSES.get(-code, "")
            return TrainingError(f"rank {rank} was ended by {signal.Signals(-code).name}{hint}.")
    if not errors:
        return TrainingError(f"The ranks exited with the statuses {statuses}.")
    return (UserError if status == UserError.exit_status else TrainingError)(errors[0].read_text())
