"""Asynchronous checkpoints: a thread writes them while training goes on."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

import torch

from pulse_train.checkpoint.format import Piece
from pulse_train.checkpoint.snapshot import Snapshot, snapshot_bytes
from pulse_train.distributed.host_memory import free_host_memory
from pulse_train.distributed.world import World
from pulse_train.errors import TrainingError, UserError
from pulse_train.launch.environment import process_info

#: Writes and commits a checkpoint, together with the other ranks. The event makes it give up.
Write = Callable[[Sequence[Piece], World, Event | None], None]

#: The part of a host's free memory that snapshots may take. Later steps may need more than now.
_SNAPSHOT_SHARE = 0.5
#: How long a cancelled write has to remove its files. The next start removes what is left.
_GIVING_UP_S = 5


class BackgroundWriter:
    """Writes one checkpoint at a time. All ranks call each method but `close` together."""

    def __init__(self, world: World) -> None:
        self._world, self._cancelled = world, Event()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        #: The ranks' threads meet in a group of their own, so a commit need not wait for a step.
        self._writers: World | None = None
        self._snapshot: Future[Snapshot | None] | None = None
        self._write: Future[None] | None = None
        self._has_warned = False

    def reserve(self, pieces: Callable[[], Sequence[Piece]]) -> None:
        """Have the thread allocate memory for a copy of `pieces`, if every host can spare it."""
        if self._snapshot:
            return
        size = snapshot_bytes(pieces())
        ranks = self._world.gather((os.uname().nodename, size, free_host_memory()))
        for host, _, free in ranks:
            needed = sum(its_size for its_host, its_size, _ in ranks if its_host == host)
            if needed > _SNAPSHOT_SHARE * free:
                self._warn(
                    f"a copy of the state takes {needed / 2**30:.1f} GiB on {host}, which is more "
                    f"than half of its {free / 2**30:.1f} GiB of free memory"
                )
                return
        self._snapshot = self._thread.submit(self._allocate, size)

    def start(self, pieces: Sequence[Piece], write: Write) -> None:
        """Copy `pieces`, and have the thread write them. Without memory for that, write now."""
        self.wait()
        self.reserve(lambda: pieces)
        snapshot = self._snapshot.result() if self._snapshot else None
        if not all(self._world.gather(snapshot is not None)):
            self._warn("the system refuses the memory for a copy of the state")
            write(pieces, self._world, None)
            return
        assert snapshot is not None
        if self._writers is None:
            self._writers = World(process_info(), self._world.device, self._world.timeout)
        copies = snapshot.take(pieces)
        self._write = self._thread.submit(write, copies, self._writers, self._cancelled)

    def poll(self) -> None:
        """If the write has failed, raise its error. All ranks do so in the same call."""
        if self._write is None:
            return
        done = self._write.done()
        # The ranks share errors of these two kinds. After any other, their threads are stuck.
        crashed = done and not isinstance(self._write.exception(), TrainingError | UserError | None)
        if crashed or all(self._world.gather(done)):
            self.wait()

    def wait(self) -> None:
        """Return when the checkpoint is on disk, or raise the error that has kept it from that."""
        write = self._write
        if write:
            # An interrupt during this wait must leave the write for `close` to find.
            write.exception()
            self._write = None
            write.result()

    def close(self, cancel: bool = False) -> BaseException | None:
        """Let the write end, free the memory, and return the write's error if it is not yet raised.

        This needs only the other ranks' threads, so it is safe after a failure of this rank alone.
        """
        writes = [self._write] if self._write else []
        try:
            # A host that has gone silent would keep the thread waiting for days.
            futures.wait(writes, 0 if cancel else self._world.timeout.total_seconds())
        finally:
            self._cancelled.set()
            self._thread.shutdown(wait=False)
        if futures.wait(writes, _GIVING_UP_S).not_done:
            return None
        snapshot = self._snapshot.result() if self._snapshot else None
        if snapshot:
            snapshot.release()
        if self._writers:
            self._writers.close()
        return self._write.exception() if self._write else None

    def _allocate(self, size: int) -> Snapshot | None:
        try:
            return Snapshot(size, self._world.device)
        except (OSError, torch.cuda.CudaError):
            return None

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._world.print(f"Training waits for each checkpoint: {cause}.", file=sys.stderr)
        self._has_warned = True
