"""Opening the run directory, with a lock so that only one run at a time writes to it.

A shared file system may have no locks, or locks that reach only one host, or may keep the lock of
a dead host. So a run holds a lease: a file that it touches every second, and that others take over
when it has been left alone for long enough.
"""

import fcntl
import os
import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from filelock import SoftFileLease, Timeout

from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.config.runs import TrainConfig
from pulse_train.distributed.world import World, explaining_lost_contact
from pulse_train.errors import UserError
from pulse_train.launch.environment import command_process
from pulse_train.launch.failure import abort
from pulse_train.printing import show
from pulse_train.run.directory import RunDirectory, record_failure
from pulse_train.run.foreign_files import refuse_foreign_files

#: How long to wait for an ending run's lock, and for a new file to reach other hosts.
_PATIENCE_S = 5
#: This is stored in the lease, and filelock refuses a lease that has another value.
_LEASE_S = 30


class DirectoryOpener(ExitStack):
    """Holds the run directory until its `with` block ends. All ranks use it together.

    A folder that exists is locked on entry, so that no other run can move its resume point. A new
    one is made only by `open`, so that a run whose flags are refused leaves nothing behind.
    """

    def __init__(self, config: TrainConfig, world: World) -> None:
        super().__init__()
        self._config, self._world = config, world
        self._path = Path(config.save).expanduser() if config.save is not None else None
        self._directory: RunDirectory | None = None

    def __enter__(self) -> Self:
        if self._path and self._world.broadcast(os.path.exists(self._path)):
            self._directory = self.enter_context(_locked(self._path, self._config, self._world))
        return self

    def open(self) -> RunDirectory:
        """Return the locked directory. Without `--save`, the metrics go to a temporary folder."""
        if self._directory:
            return self._directory
        if self._path is None:
            scratch = self.enter_context(TemporaryDirectory(prefix="pulse-train-"))
            self._directory = RunDirectory(Path(scratch))
            return self._directory
        self._directory = self.enter_context(_locked(self._path, self._config, self._world))
        if self._world.broadcast(bool(checkpoints_in(self._path))):
            raise UserError(
                f"Another run has saved to --save {self._path} while this one was starting. Run "
                "the same command again to resume from there, or choose another folder."
            )
        return self._directory


@contextmanager
def _locked(path: Path, config: TrainConfig, world: World) -> Iterator[RunDirectory]:
    """Lock `path` for this run, and record there if the run fails."""
    directory = RunDirectory(path)
    with lock_directory(path, world):
        with world.together():
            if world.rank == 0:
                refuse_foreign_files(path, config)
                directory.open()
        process = world.broadcast(command_process())
        try:
            with explaining_lost_contact(world.timeout):
                yield directory
        except (Exception, KeyboardInterrupt) as error:
            record_failure(path, str(error) or type(error).__name__, process)
            raise


@contextmanager
def lock_directory(path: Path, world: World) -> Iterator[None]:
    """Lock the directory, and check that all ranks see the same one."""
    with ExitStack() as stack:
        probe = path / f".probe-{world.gather(secrets.token_hex(8))[0]}"
        with world.together():
            if world.rank == 0:
                _lock(path, probe, stack)
        try:
            with world.together():
                if not appears(probe):
                    raise UserError(
                        f"--save {path} on {os.uname().nodename} is not the folder that rank 0 "
                        "sees. Choose one on a file system that all hosts share."
                    )
        finally:
            if world.rank == 0:
                probe.unlink(missing_ok=True)
        yield


def appears(path: Path) -> bool:
    """Wait a little for a file that another host has just written. Return whether it came."""
    deadline = time.monotonic() + _PATIENCE_S
    # Listing a folder, unlike asking for a name, makes NFS look again.
    while not (path.parent.is_dir() and path.name in os.listdir(path.parent)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _lock(path: Path, probe: Path, stack: ExitStack) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        _lock_on_this_host(stack.enter_context((path / ".lock").open("ab")).fileno())
        stack.callback(_take_lease(path).release)
        probe.touch()
    except Timeout:
        raise UserError(
            f"Another run is writing to --save {path}. Wait, or choose another."
        ) from None
    except ValueError:  # The lease states another duration than any run writes.
        raise UserError(
            f"{path / '.lease'} is damaged. If no run is writing to that folder, delete it."
        ) from None
    except OSError as error:
        raise UserError(f"--save {path} cannot be written to: {error.strerror}.") from None


def _lock_on_this_host(descriptor: int) -> None:
    """Keep out this host's other runs even while this one is suspended, as by Ctrl-Z.

    Each host locks a byte of its own, so that the lock of a dead host stops no other host.
    """
    byte = zlib.crc32(os.uname().nodename.encode()) >> 1
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            time.sleep(0.2)
            continue
        except OSError:
            pass  # This file system has no locks, and the lease alone must do.
        return
    raise Timeout(".lock")


def _take_lease(path: Path) -> SoftFileLease:
    lease = SoftFileLease(
        path / ".lease",
        lease_duration=_LEASE_S,
        heartbeat_interval=1,
        thread_local=False,
        on_compromise=lambda _: abort(
            f"This run has lost its hold on --save {path}, so it ends without saving. Another run "
            "has taken the folder over, or the folder is gone or cannot be reached."
        ),
    )
    # The lease of a run that was killed on this host is taken over at once.
    with suppress(Timeout):
        lease.acquire(timeout=1)
        return lease
    show(f"Waiting up to {_LEASE_S + _PATIENCE_S} s to see whether the run in {path} is alive.")
    lease.acquire(timeout=_LEASE_S + _PATIENCE_S, poll_interval=0.5)
    return lease
