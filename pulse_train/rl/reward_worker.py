"""The process in which one reward function runs. `reward_process.py` starts it and talks to it.

It forks once. The child loads the function and answers calls. The parent is a guard that runs no
code of the user's, so it can act even while the child is stuck in C code: when the training process
tells it to, or dies, it kills the child and all that the child has started.
"""

import asyncio
import importlib
import importlib.util
import inspect
import math
import os
import pickle
import reprlib
import signal
import socket
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pulse_train.errors import UserError, did_you_mean
from pulse_train.launch.signals import STOP_SIGNALS
from pulse_train.rl.builtin_rewards import BUILTIN_REWARDS

#: What a function gave for one reply: a number, None for "does not apply", or why it is unusable.
Value = float | str | None
_LONGEST_REASON = 300


@dataclass(frozen=True)
class Parameters:
    """The keyword arguments that a reward function takes."""

    named: frozenset[str]
    required: frozenset[str]
    takes_others: bool


@dataclass
class CallResult:
    """What one call of a reward function gave."""

    values: list[Value] = field(default_factory=list)
    #: Why the call as a whole failed, if it did.
    failure: str | None = None
    #: Whether the process was lost, by a crash or the time limit.
    stopped: bool = False
    #: What the function passed to TRL's helpers `log_extra` and `log_metric`.
    extra: dict[str, list[str]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)


def main(channel_descriptor: int, lifeline: int) -> None:
    # A scheduler signals every process of a job. Training needs its rewards until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    child = os.fork()
    if child:
        os.close(channel_descriptor)
        _guard(child, lifeline)
    else:
        os.setpgid(0, 0)
        os.close(lifeline)
        os.set_inheritable(channel_descriptor, False)
        os.register_at_fork(after_in_child=_restore_signals)
        with socket.socket(fileno=channel_descriptor) as channel, suppress(EOFError, OSError):
            _serve(channel)


def _guard(child: int, lifeline: int) -> None:
    """Wait for a byte or the end of the pipe. Then kill the child's group, and exit as it did."""
    with suppress(OSError):
        os.setpgid(child, child)
    os.read(lifeline, 1)
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    sys.exit(128 - status if status < 0 else status)


def _restore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _serve(channel: socket.socket) -> None:
    requests = channel.makefile("rb")
    source, sys.path[:] = pickle.load(requests)
    try:
        function = _load(source)
    except UserError as error:
        channel.sendall(pickle.dumps(str(error)))
        return
    except (Exception, SystemExit) as error:
        channel.sendall(pickle.dumps(f"loading it raised {_describe(error)}"))
        return
    channel.sendall(pickle.dumps(_parameters_of(function)))
    # One event loop serves all calls, because an async client is bound to its loop.
    with asyncio.Runner() as runner:
        while True:
            count, arguments = pickle.load(requests)
            channel.sendall(pickle.dumps(_call(function, count, arguments, runner)))


def _load(source: str | bytes) -> Callable[..., Any]:
    """Find the function. `source` is a value of `--reward`, or a function that dill has pickled."""
    if isinstance(source, bytes):
        import dill

        return dill.loads(source)
    if source in BUILTIN_REWARDS:
        if source == "math":
            importlib.import_module("math_verify")  # So that it does not count against a call.
        return lambda replies, golds: list(map(BUILTIN_REWARDS[source], replies, golds))
    place, _, name = source.rpartition(":")
    module = _import_file(place) if place.endswith(".py") else importlib.import_module(place)
    if not hasattr(module, name):
        raise UserError(f"{place} has no function {name}.{did_you_mean(name, dir(module))}")
    function = getattr(module, name)
    if not callable(function) or inspect.isclass(function):
        raise UserError(f"{name} is not a function, but {reprlib.repr(function)}.")
    return function


def _import_file(name: str) -> Any:
    """Import a file, which may import its neighbours as a script can."""
    path = Path(name).expanduser().resolve()
    sys.path.insert(0, str(path.parent))
    module_name = f"reward_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _parameters_of(function: Callable[..., Any]) -> Parameters:
    # A decorator may supply arguments of the function that it wraps, so its own signature counts.
    every = inspect.signature(function, follow_wrapped=False).parameters.values()
    named = [each for each in every if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    return Parameters(
        named=frozenset(each.name for each in named),
        required=frozenset(each.name for each in named if each.default is each.empty),
        takes_others=any(each.kind is each.VAR_KEYWORD for each in every),
    )


def _call(
    function: Callable[..., Any], count: int, arguments: dict[str, Any], runner: asyncio.Runner
) -> CallResult:
    """Call `function` for `count` replies. Of `arguments`, it gets those that it takes."""
    extra: dict[str, list[str]] = defaultdict(list)
    metrics: dict[str, list[float]] = defaultdict(list)
    arguments["log_extra"] = lambda column, values: extra[str(column)].extend(map(str, values))
    arguments["log_metric"] = lambda name, value: metrics[str(name)].append(float(value))
    parameters = _parameters_of(function)
    if not parameters.takes_others:
        arguments = {name: arguments[name] for name in parameters.named & arguments.keys()}
    try:
        returned = function(**arguments)
        if inspect.iscoroutine(returned):
            returned = runner.run(returned)
        if hasattr(returned, "tolist"):  # An array or a tensor.
            returned = returned.tolist()
        if isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
            return CallResult(failure=f"returned {reprlib.repr(returned)}, and not a list")
        values = [_checked(value) for value in returned]
    except BaseException as error:  # Code under test may call `sys.exit`.
        return CallResult(failure=f"raised {_describe(error)}")
    if len(values) != count:
        return CallResult(failure=f"returned a list of {len(values)}, and not of {count}")
    return CallResult(values, extra=dict(extra), metrics=dict(metrics))


def _checked(value: Any) -> Value:
    if value is None:
        return None
    if not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if math.isfinite(float(value)):
                return float(value)
    return f"returned {reprlib.repr(value)}, which is not a finite number"


def _describe(error: BaseException) -> str:
    """The error in one line, with the first place in the user's code that it passed."""
    text = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_REASON]
    not_the_users = (__file__, "<", os.path.dirname(asyncio.__file__), importlib.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not frame.filename.startswith(not_the_users)]
    if not frames:
        return text
    innermost = [frame for frame in frames if frame.filename == frames[0].filename][-1]
    return f"{text} ({Path(innermost.filename).name}:{innermost.lineno})"
