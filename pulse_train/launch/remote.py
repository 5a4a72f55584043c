"""An object that lives on each rank of `nproc`, and whose methods the parent process calls.

The parent sends every call to all ranks, and waits for all their answers. An error after which the
object is still open comes back as an answer. Any other ends its rank, and the parent then kills the
rest, which may be waiting for it in a collective.
"""

import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import Any, Protocol

from pulse_train.errors import TrainingError, UserError
from pulse_train.launch.environment import process_info
from pulse_train.launch.failure import exit_after
from pulse_train.launch.local_ranks import LocalRanks
from pulse_train.launch.spawn import pack_for_ranks, unpack_on_rank


class Served(Protocol):
    """What an object needs to be served. `RemoteObject` has the same interface."""

    closed: bool

    def call(self, method: str, *arguments: Any) -> Any: ...

    def close(self, error: BaseException | None = None) -> None: ...


class RemoteObject:
    """The parent's handle on the ranks."""

    def __init__(self, nproc: int, class_name: str, *arguments: Any) -> None:
        """Start the ranks. Each builds the class `module:Name`, which the parent never imports."""
        self.closed = False
        self._ranks = LocalRanks(nproc)
        self._connections: list[Connection] = []
        self._answers: list[Any] = []
        try:
            for _ in range(nproc):
                self._start_rank()
            self.call(class_name, *arguments)
        except BaseException:
            self._kill()
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        """Call the method on every rank, and return rank 0's result."""
        request = pack_for_ranks((method, arguments))
        try:
            answers = self._exchange(request)
        except BaseException:
            self._kill()
            raise
        # Only rank 0 sends its result. An error is the same on all ranks.
        answer = next((each for each in answers if each is not None), None)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self, error: BaseException | None = None) -> None:
        """Let the ranks close their objects and end. An `error` of the parent's is not theirs."""
        if self.closed:
            return
        try:
            self._send(b"")
            statuses = self._ranks.wait()
            self._ranks.relay.drain()
            if any(statuses) and error is None:
                raise self._ranks.failure(statuses)
        finally:
            self._kill()

    def _start_rank(self) -> None:
        ours, theirs = Pipe()
        self._connections.append(ours)
        self._ranks.relay.listen(ours, self._answers.append)
        with theirs:
            command = ["-m", __name__, str(theirs.fileno()), str(os.getpid())]
            # In a process group of its own, a rank does not get the Ctrl-C of the parent.
            self._ranks.start_next(command, {}, pass_fds=[theirs.fileno()], process_group=0)

    def _send(self, request: bytes) -> None:
        for connection in self._connections:
            with suppress(OSError):  # The rank has died, and its exit status will say why.
                connection.send_bytes(request)

    def _exchange(self, request: bytes) -> list[Any]:
        ranks = self._ranks
        self._answers.clear()
        self._send(request)
        while len(self._answers) < len(self._connections):
            ranks.relay.serve(0.05)
            statuses = ranks.statuses()
            if any(status is not None for status in statuses):
                ranks.kill()
                ranks.relay.drain()
                raise ranks.failure(statuses)
        ranks.relay.drain()
        return self._answers

    def _kill(self) -> None:
        self.closed = True
        self._ranks.close()


def _serve(connection: Connection) -> None:
    """On a rank: build the object, and answer calls until the parent sends an empty request."""
    class_name, arguments = unpack_on_rank(connection.recv_bytes())
    served: Served = resolve_name(class_name)(*arguments)
    answer = None
    while True:
        # What the call has printed must appear before what the parent prints next.
        sys.stdout.flush()
        sys.stderr.flush()
        connection.send(answer)
        request = connection.recv_bytes()
        if not request:
            break
        answer = _answer(served, request)
    served.close()


def _answer(served: Served, request: bytes) -> Any:
    try:
        method, arguments = unpack_on_rank(request)
    except (ImportError, AttributeError, pickle.UnpicklingError) as error:
        return UserError(
            f"The ranks cannot load the loss function: {error}. Define it in the script or the "
            "notebook itself, or in a module that can be imported."
        )
    try:
        result = served.call(method, *arguments)
    except (UserError, TrainingError) as error:
        if served.closed:
            raise
        return error
    return result if process_info().rank == 0 else None


def _end_with_parent(parent: int) -> None:
    """End this rank when the parent dies, even in the middle of a call."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_end_with_parent, args=[parent], daemon=True).start()
    exit_after(lambda: _serve(Connection(descriptor)))
