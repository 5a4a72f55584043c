"""How much RAM a process may use: the host's, or less in a container or a SLURM job."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def host_memory(root: Path = Path("/")) -> int:
    """The bytes in all, whatever is in use just now."""
    return min([psutil.virtual_memory().total, *(limit for _, limit in _limits(root))])


def free_host_memory(root: Path = Path("/")) -> int:
    """The bytes that can still be allocated. Cached files count as free."""
    limited = (limit - _in_use(group) for group, limit in _limits(root))
    return max(min([psutil.virtual_memory().available, *limited]), 0)


def _limits(root: Path) -> Iterator[tuple[Path, int]]:
    """Yield the folder and the limit of each control group that binds this process."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        # Version 2 of control groups names no controller. A group is bound by its parents too.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                yield folder, int((folder / name).read_text())


def _in_use(group: Path) -> int:
    used = cached = 0
    with suppress(OSError):  # Some sandboxes show only the limit.
        second = (group / "memory.max").exists()
        used = int((group / ("memory.current" if second else "memory.usage_in_bytes")).read_text())
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        prefix = "" if second else "total_"
        cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return used - cached
