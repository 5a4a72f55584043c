"""How the ranks find each other: through a key-value store, in which each leaves its address."""

import os
import secrets
import socket
import time
from datetime import timedelta
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from pulse_train.errors import UserError
from pulse_train.launch.environment import ProcessInfo

_LOOPBACK = "127.0.0.1"


def rendezvous(process: ProcessInfo, timeout: timedelta) -> dict[str, Any]:
    """Return the arguments that tell `init_process_group` where to meet the other ranks."""
    if process.world == 1 or process.meeting is None:
        return {"store": dist.HashStore()}
    store: dist.Store
    port = urlsplit(process.meeting).port or os.environ.get("MASTER_PORT")
    if process.meeting.startswith("file:"):
        # Without a number of ranks, the store leaves its file for the next run of this process.
        store = dist.FileStore(process.meeting.removeprefix("file://"))
        store.set_timeout(timeout)
    # torchrun serves a store of its own on that port.
    elif process.on_one_host and port and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        if process.rank == 0:
            _serve_on_loopback(int(port))
        store = dist.TCPStore(_LOOPBACK, int(port), timeout=timeout)
    else:
        found = dist.rendezvous(process.meeting, process.rank, process.world, timeout=timeout)
        store = next(found)[0]
    return {"store": dist.PrefixStore(_new_prefix(store, process, timeout), store)}


@cache
def _serve_on_loopback(port: int) -> dist.TCPStore:
    """Serve the store until this process ends. torch alone would listen on every interface."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise UserError(
            f"The ranks cannot meet at port {port}: {os.strerror(error.errno or 0)}. Choose "
            "another in MASTER_PORT, or with deepspeed's --master_port."
        ) from None
    return dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _new_prefix(store: Any, process: ProcessInfo, timeout: timedelta) -> str:
    """Agree with the other ranks on a prefix under which `store` has no keys yet.

    A store outlives a run of this process, and torchrun's outlives the ranks that it restarts. A
    rank would then call an address that is gone. A count cannot be the prefix, because each host
    counts its restarts for itself. So each rank asks under a random name, which no old answer can
    have, and rank 0 answers.
    """
    name = secrets.token_hex(8)
    if process.rank:
        store.set(f"pulse-train/question/{process.rank}", name)
        prefix = store.get(f"pulse-train/answer/{name}").decode()
        store.add(f"{prefix}/agreed", 1)
        return prefix
    deadline = time.monotonic() + timeout.total_seconds()
    questions = [f"pulse-train/question/{rank}" for rank in range(1, process.world)]
    while store.add(f"{name}/agreed", 0) < len(questions):
        if time.monotonic() > deadline:
            raise dist.DistStoreError("Timed out waiting for all ranks to start")
        # Some of the questions may still be those of dead ranks, so we read them again.
        answers = [f"pulse-train/answer/{asker.decode()}" for asker in store.multi_get(questions)]
        store.multi_set(answers, [name] * len(answers))
        time.sleep(0.05)
    return name
