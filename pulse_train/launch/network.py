"""The network interface on which the ranks listen."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil

from pulse_train.launch.environment import ProcessInfo


@contextmanager
def choosing_interface(process: ProcessInfo) -> Iterator[None]:
    """Name the interface for the groups that are made in the block, unless the user has."""
    chosen = {}
    if process.on_one_host:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        chosen = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    elif "GLOO_SOCKET_IFNAME" not in os.environ:
        interface = _interface_to_master(process)
        if interface is not None:
            chosen = {"GLOO_SOCKET_IFNAME": interface}
    added = {name: value for name, value in chosen.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _interface_to_master(process: ProcessInfo) -> str | None:
    """An interface for gloo if it would listen on loopback, where no other host reaches it.

    By default gloo uses the address of the host's name. Debian and Ubuntu map that to 127.0.1.1.
    """
    master = urlsplit(process.meeting or "").hostname or os.environ.get("MASTER_ADDR")
    if master is None or not _is_loopback(_address_towards(socket.gethostname())):
        return None
    states = psutil.net_if_stats()
    interfaces = {
        found.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for found in addresses
        if found.family == socket.AF_INET and not _is_loopback(found.address)
        if name in states and states[name].isup
    }
    # On the master, the route to itself is loopback. It takes its first interface, as NCCL does.
    first = next(iter(interfaces.values()), None)
    return interfaces.get(_address_towards(master), first)


def _address_towards(host: str) -> str:
    """This host's address on the route to `host`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((host, 9))
        return probe.getsockname()[0]
    return "127.0.0.1"


def _is_loopback(address: str) -> bool:
    return address.startswith("127.")
