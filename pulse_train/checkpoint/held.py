"""Reading a checkpoint of a run that is still going, and that may delete it at any time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_train.checkpoint.files import LazyTensor
from pulse_train.checkpoint.format import MANIFEST, Checkpoint, CheckpointTensors
from pulse_train.checkpoint.manager import checkpoints_in, newest_intact
from pulse_train.distributed.world import World
from pulse_train.errors import UserError

#: How often to start again if the run deletes its newest checkpoint while that is being verified.
_ATTEMPTS = 5


class HeldCheckpoint(Checkpoint):
    """A checkpoint whose files stay open until `stack` closes, and so outlive their deletion."""

    def __init__(self, checkpoint: Checkpoint, stack: ExitStack) -> None:
        vars(self).update(vars(checkpoint))
        links = Path(stack.enter_context(TemporaryDirectory(prefix="pulse-train-")))
        for name in (MANIFEST, *self.manifest.files):
            try:
                file = stack.enter_context((self.folder / name).open("rb"))
            except OSError as error:
                raise UserError(f"{self.folder / name}: {error.strerror}.") from None
            # safetensors opens files only by their paths.
            (links / name).parent.mkdir(parents=True, exist_ok=True)
            (links / name).symlink_to(f"/dev/fd/{file.fileno()}")
        self._held = Checkpoint(links)

    def config_files(self) -> dict[str, bytes]:
        return self._held.config_files()

    def passed_through(self) -> list[LazyTensor]:
        return self._held.passed_through()

    def tensors(self, kind: str = "weight") -> CheckpointTensors:
        return self._held.tensors(kind)


@contextmanager
def newest_held(path: Path, world: World | None = None) -> Iterator[HeldCheckpoint]:
    """Hold the newest intact checkpoint in `path`: a run, its `checkpoints`, or one of them."""

    def listing() -> list[Path]:
        # The run may save between the looks of two ranks.
        return world.broadcast(checkpoints_in(path)) if world else checkpoints_in(path)

    for _ in range(_ATTEMPTS):
        folders = listing()
        if not folders:
            break
        with ExitStack() as stack:
            try:
                checkpoint = newest_intact(folders, world)
                if checkpoint.folder != folders[-1] and folders[-1] not in listing():
                    continue
                with world.together() if world else nullcontext():
                    held = HeldCheckpoint(checkpoint, stack)
            except UserError:
                if listing() == folders:
                    raise
                continue
            try:
                yield held
            except OSError:
                # An open file does not protect against another host of a network file system.
                if held.folder.exists():
                    raise
                break
            return
    raise UserError(
        f"The checkpoint in {path} was deleted while it was read, as --save-total-limit does in "
        "a run that is still going. Try again."
    )
