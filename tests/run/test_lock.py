"""Two runs that want one --save, as real processes under the names of two hosts."""

import ctypes
import errno
import fcntl
import io
import multiprocessing
import os
import signal
import socket
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import pytest

from pulse_train import TrainConfig, UserError
from pulse_train.config.parallel import ProcessOptions
from pulse_train.distributed.world import join_world
from pulse_train.run import lock as run_lock
from tests.launch.hosts import wait_for
from tests.support.ranks import on_ranks

CLONE_NEWUTS = 0x04000000


@contextmanager
def locked(path, host):
    if host is not None:
        if ctypes.CDLL(None).unshare(CLONE_NEWUTS):
            pytest.skip("this machine does not allow namespaces")
        socket.sethostname(host)
    with join_world(ProcessOptions()) as world, run_lock.lock_directory(path, world):
        yield


def hold(path):
    with locked(path, None):
        (path / "held").touch()
        signal.pause()


@contextmanager
def first_run(path, failure=None):
    """Another process holds `path`. With a `failure`, every lock call raises it, as on some NFS."""

    def refuse(*_):
        raise OSError(failure, os.strerror(failure))

    if failure:
        fcntl.flock = fcntl.lockf = refuse
    run_lock._LEASE_S, run_lock._PATIENCE_S = 4, 2
    process = multiprocessing.get_context("fork").Process(target=hold, args=(path,))
    process.start()
    try:
        wait_for(lambda: (path / "held").exists() or process.exitcode, str)
        assert process.is_alive()
        yield process
    finally:
        process.kill()
        process.join()


def meet_a_live_run(path):
    with first_run(path, errno.ENOLCK), locked(path, "elsewhere"):
        pass


def test_without_locks_a_live_run_keeps_out_another_host(tmp_path):
    with pytest.raises(UserError, match="Another run is writing"):
        on_ranks(1, meet_a_live_run, tmp_path)


def follow_a_killed_run(path, failure):
    with first_run(path, failure):
        pass
    with redirect_stdout(io.StringIO()) as output, locked(path, None):
        return output.getvalue()


@pytest.mark.parametrize("failure", [errno.ENOLCK, errno.ENOSYS])
def test_without_locks_a_run_killed_on_this_host_is_not_waited_for(tmp_path, failure):
    assert on_ranks(1, follow_a_killed_run, tmp_path, failure) == [""]


def follow_a_frozen_host(path):
    with first_run(path) as first:
        # Like a dead host on NFS, it keeps its lock and gives no sign of life.
        os.kill(first.pid, signal.SIGSTOP)
        with locked(path, "elsewhere"):
            os.kill(first.pid, signal.SIGCONT)
            first.join(120)
            (error,) = Path(os.environ["PULSE_TRAIN_WORKSPACE"]).glob("error-*")
            return first.exitcode, error.read_text(), (path / ".lease").exists()


def test_a_frozen_host_is_taken_over_and_ends_its_run_when_it_wakes(tmp_path):
    ((status, message, still_held),) = on_ranks(1, follow_a_frozen_host, tmp_path)
    assert (status, still_held) == (1, True)
    assert f"lost its hold on --save {tmp_path}" in message


def test_a_new_folder_that_another_run_fills_meanwhile_is_not_started_over(tmp_path):
    config = TrainConfig(model="any", save=tmp_path / "run")
    with join_world(config) as world, run_lock.DirectoryOpener(config, world) as opener:
        assert not (tmp_path / "run").exists()
        (tmp_path / "run/checkpoints/iter_0000005").mkdir(parents=True)
        with pytest.raises(UserError, match="Another run has saved"):
            opener.open()
