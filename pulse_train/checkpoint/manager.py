"""Managing the checkpoints of a run: finding the newest intact one, and deleting old ones."""

import re
import shutil
import sys
import time
from pathlib import Path

from pulse_train.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint
from pulse_train.distributed.world import World
from pulse_train.errors import UserError
from pulse_train.printing import show

_NAME = re.compile(r"iter_(\d+)")


def folder_for(run: Path, iteration: int) -> Path:
    return run / "checkpoints" / f"iter_{iteration:07d}"


def step_of(folder: Path) -> int:
    """The step in the name of a checkpoint's folder."""
    return int(folder.name.removeprefix("iter_"))


def checkpoints_in(path: Path) -> list[Path]:
    """List checkpoints, oldest first. `path` is a run, its `checkpoints` or one checkpoint."""
    if (path / MANIFEST).exists():
        return [path]
    parent = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    found = [folder for folder in parent.glob("iter_*") if _NAME.fullmatch(folder.name)]
    return sorted(found, key=step_of)


def newest_intact(folders: list[Path], world: World | None = None) -> Checkpoint:
    """Open the last of `folders` that matches its checksums."""
    faults: list[str] = []
    for folder in reversed(folders):
        found = _open_verified(folder, world)
        if isinstance(found, Checkpoint):
            if faults and (world is None or world.rank == 0):
                lines = [f"WARNING: {line}" for line in [*faults, f"Falling back to {folder}."]]
                show(*lines, file=sys.stderr)
            return found
        faults.append(f"{folder} is damaged: {found}.")
    remedy = "No whole checkpoint is left. Restore one, or start anew."
    if folders and set(checkpoints_in(folders[0].parent)) - set(folders):
        remedy = "Restore it, or name another checkpoint or the run's model/."
    raise UserError(" ".join([*faults, remedy]))


def fault_of(folder: Path, world: World | None = None) -> str | None:
    """Say what is wrong with the checkpoint `folder`, or return None if it is intact."""
    found = _open_verified(folder, world)
    return None if isinstance(found, Checkpoint) else str(found)


def _open_verified(folder: Path, world: World | None) -> Checkpoint | DamagedCheckpoint:
    """The ranks share the reading, and all get the same answer."""
    rank, ranks = (world.rank, world.size) if world else (0, 1)
    fault: DamagedCheckpoint | UserError | None = None
    try:
        checkpoint = Checkpoint(folder)
        checkpoint.verify(rank, ranks)
    except (DamagedCheckpoint, UserError) as error:
        fault = error
    if world:
        faults = [each for each in world.gather(fault) if each]
        fault = faults[0] if faults else None
    if isinstance(fault, UserError):
        raise fault
    return fault or checkpoint


def set_aside_after(run: Path, iteration: int) -> None:
    """Rename the checkpoints after `iteration`, which are damaged, and delete unfinished ones."""
    for folder in checkpoints_in(run):
        if step_of(folder) > iteration:
            folder.rename(folder.with_name(f"{folder.name}.damaged-{time.time_ns()}"))
    for draft in run.glob("checkpoints/iter_*.partial"):
        if _NAME.fullmatch(draft.stem):
            shutil.rmtree(draft, ignore_errors=True)


def prune(run: Path, limit: int, best: int | None) -> None:
    """Keep the newest `limit` checkpoints, that of step `best`, and any with a user's files."""
    for folder in checkpoints_in(run)[:-limit]:
        if step_of(folder) != best and _holds_only_a_checkpoint(folder):
            # Renamed first: a kill must not leave half a checkpoint under a good name.
            doomed = folder.rename(folder.with_name(f"{folder.name}.partial"))
            # On NFS, a file that `eval` or `chat` has open keeps its folder from being removed.
            shutil.rmtree(doomed, ignore_errors=True)


def _holds_only_a_checkpoint(folder: Path) -> bool:
    try:
        ours = {MANIFEST, *Checkpoint(folder).manifest.files}
    except (DamagedCheckpoint, UserError):
        return False
    files = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    return not folder.is_symlink() and ours.issuperset(map(str, files))
