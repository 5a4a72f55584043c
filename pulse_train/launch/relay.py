"""What the ranks of `--nproc` send as they run: questions, results and a notebook's output."""

import codecs
import os
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any

#: Rank 0 gets this variable. It holds the descriptor of its end of the connection.
_QUESTIONS = "PULSE_TRAIN_QUESTIONS"


class Relay:
    """Reads the pipes from the ranks, in the process that has started them."""

    def __init__(self) -> None:
        #: What to do when each source is ready. It raises `EOFError` once the source has ended.
        self._readers: dict[Any, Callable[[], None]] = {}
        #: Whether the function of `answer` is running.
        self.answering = False

    def answer(self, function: Callable[[Any], Any]) -> tuple[Connection, dict[str, str]]:
        """Answer `ask_parent` by `function`. Return the end and the variables for rank 0."""
        ours, theirs = Pipe()

        def reply() -> None:
            question = ours.recv()
            self.answering = True
            answer = function(question)
            self.answering = False
            ours.send(answer)

        self._readers[ours] = reply
        return theirs, {_QUESTIONS: str(theirs.fileno())}

    def listen(self, connection: Connection, receive: Callable[[Any], None]) -> None:
        """Pass each value that arrives on `connection` to `receive`."""
        self._readers[connection] = lambda: receive(connection.recv())

    def copy(self, pipe: IO[bytes], stream: IO[str]) -> None:
        """Write to `stream` what a rank writes to `pipe`."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def read() -> None:
            data = os.read(pipe.fileno(), 1 << 16)
            if not data:
                raise EOFError
            stream.write(decoder.decode(data))
            stream.flush()

        # First, so that what a rank has printed appears before what a callback then prints.
        self._readers = {pipe: read, **self._readers}

    def serve(self, seconds: float) -> bool:
        """Wait up to `seconds` for the ranks to send something. Return whether they have."""
        ready = wait(list(self._readers), seconds)
        for source in [source for source in self._readers if source in ready]:
            try:
                self._readers[source]()
            except (EOFError, ConnectionError):
                del self._readers[source]
                source.close()
        return bool(ready)

    def drain(self) -> None:
        """Take all that the ranks have sent so far."""
        while self.serve(0):
            pass

    def close(self) -> None:
        for source in self._readers:
            source.close()


def parent_answers() -> bool:
    return _QUESTIONS in os.environ


def ask_parent(question: Any) -> Any:
    """On rank 0, return the answer of the function that `Relay.answer` was given."""
    _connection().send(question)
    return _connection().recv()


@cache
def _connection() -> Connection:
    return Connection(int(os.environ[_QUESTIONS]))
