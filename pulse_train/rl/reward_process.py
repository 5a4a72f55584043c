"""Runs one reward function in a process of its own, so that a call can be stopped at any time."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import pulse_train
from pulse_train.errors import UserError
from pulse_train.launch.environment import WORKSPACE
from pulse_train.rl.reward_worker import CallResult, Parameters

#: Loading may import large libraries or read a model, so it gets at least this long.
_LOADING_SECONDS = 600
#: With these, a library in the worker would take itself for one of the ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", WORKSPACE)
_PROGRAM = """
import sys
sys.path.insert(0, sys.argv.pop())
from pulse_train.rl.reward_worker import main
main(int(sys.argv.pop()), int(sys.argv.pop()))
"""


class RewardProcess:
    """One reward function. After a hang or a crash, the next call starts a new process.

    `source` is a value of `--reward`, or a function that dill has pickled.
    """

    def __init__(self, name: str, source: str | bytes, timeout: float) -> None:
        self.name, self._source, self._timeout = name, source, timeout
        self._worker: _Worker | None = None
        self.parameters = self._start()

    def call(self, count: int, arguments: dict[str, Any]) -> CallResult:
        """Call the function with these keyword arguments, which describe `count` replies."""
        if self._worker is None:
            self._start()
        return self._ask((count, arguments), self._timeout)

    def close(self) -> int:
        """Kill the process and all that it has started. Return its exit status."""
        worker, self._worker = self._worker, None
        return worker.kill() if worker else 0

    def _start(self) -> Parameters:
        self._worker = _Worker()
        answer = self._ask((self._source, sys.path), max(_LOADING_SECONDS, self._timeout))
        if isinstance(answer, Parameters):
            return answer
        self.close()
        reason = f"loading it {answer.failure}" if isinstance(answer, CallResult) else answer
        shown = self._source if isinstance(self._source, str) else self.name
        raise UserError(f"--reward {shown}: {reason}")

    def _ask(self, request: Any, seconds: float) -> Any:
        assert self._worker is not None
        try:
            return self._worker.ask(request, seconds)
        except TimeoutError:
            self.close()
            failure = f"was stopped after {seconds:g} s (--reward-timeout)"
        except (EOFError, OSError, pickle.UnpicklingError):
            failure = f"ended its process with {_name_of_status(self.close())}"
        except BaseException:
            # After Ctrl-C, the answer that is still to come must not be taken for the next one.
            self.close()
            raise
        return CallResult(failure=failure, stopped=True)


class _Worker:
    """The processes of `reward_worker.py`, and the two connections to them."""

    def __init__(self) -> None:
        self._channel, their_channel = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        descriptors = [their_lifeline, their_channel.fileno()]
        home = Path(pulse_train.__file__).parent.parent
        environment = {k: v for k, v in os.environ.items() if k not in _RANK_VARIABLES}
        self._process = subprocess.Popen(
            # -P keeps a file such as `math.py` in the working directory from being imported.
            [sys.executable, "-u", "-P", "-c", _PROGRAM, *map(str, descriptors), str(home)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=2,  # What a reward prints must not end up in the output of --json.
            pass_fds=descriptors,
            start_new_session=True,
        )
        their_channel.close()
        os.close(their_lifeline)
        self._answers = self._channel.makefile("rb")

    def ask(self, request: Any, seconds: float) -> Any:
        self._channel.settimeout(seconds)
        self._channel.sendall(pickle.dumps(request))
        return pickle.load(self._answers)

    def kill(self) -> int:
        # Closing is not enough if a fork of this process holds the pipe too.
        with suppress(BrokenPipeError):
            os.write(self._lifeline, b"x")
        os.close(self._lifeline)
        self._answers.close()
        self._channel.close()
        return self._process.wait()


def _name_of_status(status: int) -> str:
    with suppress(ValueError):
        return signal.Signals(status - 128).name
    return f"exit status {status}"
