"""Two hosts on one machine. Each has its own network, name, mounts and process ids."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
#: What a shell, pdsh or deepspeed would split, expand or unquote.
AWKWARD = """it's a "run" $HOME `id` 100%n; back\\slash é"""
ADDRESSES = {"node-1": "192.0.2.1", "node-2": "192.0.2.2"}
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])


def require(*programs):
    missing = [name for name in programs if not shutil.which(name, path=PATH)]
    if missing:
        pytest.skip(f"{', '.join(missing)} not installed; .ci/debian-packages lists the packages")


def wait_for(condition, explain, seconds=300):
    """The first true value of `condition()`. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)
    return value


def steps_taken(run):
    metrics = run / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


class Host:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self._daemons = []
        spaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc"]
        # Its first process lasts no longer than this one, and its end ends all on the host.
        idle = "echo; cat; exit"
        self._keeper = subprocess.Popen(
            ["unshare", *spaces, "--fork", "--kill-child", "bash", "-c", idle],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._keeper.stdout.readline():
            pytest.skip("this machine does not allow namespaces")
        self.pid = psutil.Process(self._keeper.pid).children()[0].pid

    def command(self, *words, cwd="/"):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid"]
        return [*enter, "env", f"--chdir={cwd}", *map(str, words)]

    def run(self, *words, cwd="/", env=None, check=True):
        environ = os.environ | {"PATH": PATH} | (env or {})
        result = subprocess.run(
            self.command(*words, cwd=cwd), env=environ, capture_output=True, text=True, timeout=300
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def start(self, log, *words, cwd="/", env=None):
        with open(log, "a") as output:
            process = subprocess.Popen(
                self.command(*words, cwd=cwd),
                env=os.environ | {"PATH": PATH} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._daemons.append(process)
        return process

    def ranks(self):
        """The processes of `pulse-train train` on this host."""
        found = []
        for root in [self._keeper, *(d for d in self._daemons if d.poll() is None)]:
            for process in psutil.Process(root.pid).children(recursive=True):
                try:
                    words = process.cmdline()
                except psutil.NoSuchProcess:
                    continue
                if [Path(word).name for word in words[1:3]] == ["pulse-train", "train"]:
                    found.append(process)
        return found

    @contextmanager
    def own_disk(self, folder):
        """Meanwhile this host sees an empty disk of its own at `folder`."""
        self.run("mount", "-t", "tmpfs", "tmpfs", folder)
        try:
            yield
        finally:
            self.run("umount", "--lazy", folder)

    def close(self):
        self._keeper.communicate()
        for process in self._daemons:
            process.wait()


@contextmanager
def two_hosts(folder):
    """They are joined by one cable, and have no route to anything else."""
    require("unshare", "nsenter", "ip")
    if os.geteuid():
        pytest.skip("making hosts needs root")
    hosts = []
    try:
        for name in ADDRESSES:
            hosts.append(Host(name, folder))
        ends = [["name", "eth0", "netns", str(host.pid)] for host in hosts]
        cable = ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]]
        subprocess.run(cable, check=True, env={"PATH": PATH})
        for host in hosts:
            # As on a stock Debian, a host's own name leads to loopback.
            names = ADDRESSES | {host.name: "127.0.1.1", "localhost": "127.0.0.1"}
            table = folder / f"hosts-{host.name}"
            table.write_text("".join(f"{address} {name}\n" for name, address in names.items()))
            host.run("hostname", host.name)
            host.run("mount", "--bind", table, "/etc/hosts")
            host.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
            host.run("ip", "address", "add", f"{ADDRESSES[host.name]}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                host.run("ip", "link", "set", device, "up")
        yield hosts
    finally:
        for host in hosts:
            host.close()
