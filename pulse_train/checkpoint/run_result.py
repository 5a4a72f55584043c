"""Which step a run gives as its result, also when the checkpoint of its best step is lost."""

import math
from contextlib import suppress
from pathlib import Path

from pulse_train.checkpoint.format import Checkpoint, DamagedCheckpoint
from pulse_train.checkpoint.manager import checkpoints_in, fault_of, folder_for
from pulse_train.checkpoint.manifest import Manifest
from pulse_train.checkpoint.progress import Progress
from pulse_train.config.objective import ObjectiveOptions
from pulse_train.distributed.world import World
from pulse_train.errors import UserError
from pulse_train.results import LOSS
from pulse_train.run_record import has_finished, intact_record, is_run


def exported_step(run: Path) -> int | None:
    """The step of the run's `model/`, if it is known."""
    record = intact_record(run) or {}
    if "export" in record:
        return record["export"]["iteration"]
    # A run of the first release has no record of its export.
    return (best_step(run) or record["iteration"]) if record.get("status") == "finished" else None


def best_step(run: Path) -> int | None:
    """The step with the best validation, if the run was asked to export that one."""
    with suppress(DamagedCheckpoint, IndexError):
        manifest = Checkpoint(checkpoints_in(run)[-1]).manifest
        if manifest.config["load_best_model_at_end"]:
            return manifest.progress.best
    return None


def result_checkpoints(path: Path) -> list[Path]:
    """The checkpoints that `path` stands for: for a finished run, only that of its `model/`."""
    folders = checkpoints_in(path)
    if not (folders and is_run(path) and has_finished(path)):
        return folders
    step = exported_step(path)
    assert step is not None
    folder = folder_for(path, step)
    if folder not in folders:
        raise UserError(
            f"The result of {path} is its step {step}, and {folder} is gone. Use "
            f"{path / 'model'}, which has those weights, or name another checkpoint."
        )
    return [folder]


def replace_lost_best(run: Path, progress: Progress, world: World) -> str | None:
    """If the best checkpoint is lost, let the best intact one take its place, and say so."""
    if progress.best is None:
        return None
    lost = folder_for(run, progress.best)
    fault = fault_of(lost, world)
    if fault is None:
        return None
    best = "lowest validation loss" if progress.metric == LOSS else f"highest {progress.metric}"
    note = f"WARNING: {lost} had the {best}, {progress.best_value:.4f}, but {fault}."
    progress.best, progress.best_value = None, None
    for value, step in world.broadcast(_validated_checkpoints(run, progress)):
        if fault_of(folder_for(run, step), world) is None:
            progress.best, progress.best_value = step, value
            return f"{note} The best checkpoint that is left is that of step {step}: {value:.4f}."
    return f"{note} No other checkpoint has been validated."


def _validated_checkpoints(run: Path, now: Progress) -> list[tuple[float, int]]:
    """The value and step of each checkpoint that was validated like the newest, best first."""
    manifests = []
    for folder in checkpoints_in(run):
        with suppress(DamagedCheckpoint):
            checkpoint = Checkpoint(folder)
            if checkpoint.iteration <= now.iteration:
                manifests.append(checkpoint.manifest)
    found = []
    for manifest in manifests:
        step, value = manifest.progress.iteration, manifest.progress.validation_value
        validated = step > 0 and manifest.progress.validated == step
        comparable = _validation(manifest) == _validation(manifests[-1])
        comparable = comparable and manifest.progress.metric == now.metric
        if validated and comparable and value is not None and math.isfinite(value):
            found.append((value, step))
    return sorted(found, key=lambda pair: (now.badness(pair[0]), pair[1]))


def _validation(manifest: Manifest) -> list[object]:
    """What two validation losses must have in common to be compared."""
    flags = [manifest.config.get(name) for name in ("eval_iters", *ObjectiveOptions.LOSS_FIELDS)]
    return [manifest.identity.validation, manifest.identity.loss_function, *flags]
