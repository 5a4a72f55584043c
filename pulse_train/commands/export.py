"""`pulse-train export`."""

import shlex
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_train.checkpoint.config_files import config_files_of
from pulse_train.checkpoint.export import (
    export_checkpoint,
    model_files,
    passed_through,
    published_entries,
)
from pulse_train.checkpoint.folder import write_folder
from pulse_train.checkpoint.format import Checkpoint
from pulse_train.checkpoint.held import newest_held
from pulse_train.checkpoint.manager import checkpoints_in, folder_for
from pulse_train.checkpoint.model_card import CARD, training_part
from pulse_train.commands.export_megatron import export_megatron
from pulse_train.config.runs import RunOptions
from pulse_train.config.tools import ExportConfig
from pulse_train.errors import UserError
from pulse_train.model.config import DTYPES
from pulse_train.printing import show
from pulse_train.training.newest_state import exported_step, refuse_unfinished
from pulse_train.weights import adapter_folder
from pulse_train.weights.megatron_files import is_megatron
from pulse_train.weights.model_source import resolve_model


def export(config: ExportConfig) -> None:
    path = Path(config.checkpoint).expanduser().resolve()
    if is_megatron(path) and not (path / "run.json").exists():
        export_megatron(config, path, _new_folder(config, path.with_name(f"{path.name}_hf")))
        return
    if config.tokenizer:
        raise UserError("--tokenizer is for checkpoints of Megatron-DeepSpeed. Leave it out.")
    if config.merge and (path / adapter_folder.CONFIG).exists():
        _merge(path, config, output := _new_folder(config, path.with_name(f"{path.name}_merged")))
        show(f"The merged model is in {output}")
        return
    refuse_unfinished(path)
    if checkpoints_in(path):
        with newest_held(path) as checkpoint:
            _export_checkpoint(checkpoint, path, config)
    elif not (path / "run.json").exists():
        raise UserError(f"{config.checkpoint} holds no checkpoint. Give one, or a run directory.")
    elif not (path / "model").is_dir():
        raise UserError(
            f"{config.checkpoint} holds no checkpoint yet. A run saves every --save-interval "
            "steps, and when it is stopped."
        )
    else:
        _merge_export(path, config)


def _merge_export(run: Path, config: ExportConfig) -> None:
    """Of a run whose checkpoints were deleted, only `model/` is left."""
    model, step = run / "model", exported_step(run)
    which = "The model" if step is None else f"The model of step {step}"
    if not (config.merge and (model / adapter_folder.CONFIG).exists()):
        raise UserError(f"{run} holds no checkpoint any more. {which} is exported in {model}.")
    _merge(model, config, output := _new_folder(config, run / "model_merged"))
    show(f"{which} is in {output}")


def _export_checkpoint(checkpoint: Checkpoint, path: Path, config: ExportConfig) -> None:
    parent = checkpoint.folder.parent
    run = parent.parent if parent.name == "checkpoints" else parent
    output = _new_folder(
        config, run / f"model_{checkpoint.iteration:07d}{'_merged' * config.merge}"
    )
    if not config.merge:
        export_checkpoint(checkpoint, output, config.export_dtype)
    elif checkpoint.manifest["identity"]["adapter"] is None:
        raise UserError(f"--merge: {checkpoint.folder} holds a whole model. Leave the flag out.")
    else:
        with TemporaryDirectory() as scratch:
            export_checkpoint(checkpoint, Path(scratch, "adapter"))
            _merge(Path(scratch, "adapter"), config, output)
    show(f"The model of step {checkpoint.iteration} is in {output}")
    if checkpoint.folder != path:
        _point_to_the_best(checkpoint, run, config.merge)


def _point_to_the_best(checkpoint: Checkpoint, run: Path, merge: bool) -> None:
    """A run that was asked for its best model may have another step in its `model/`."""
    best = checkpoint.manifest["progress"]["best"]
    asked = checkpoint.manifest["config"]["load_best_model_at_end"]
    if asked and best not in (None, checkpoint.iteration):
        command = ["pulse-train", "export", str(folder_for(run, best)), *["--merge"] * merge]
        show(
            f"WARNING: Step {checkpoint.iteration} is the newest, but step {best} has the best "
            f"validation loss. To export that one, run: {shlex.join(command)}",
            file=sys.stderr,
        )


def _new_folder(config: ExportConfig, default: Path) -> Path:
    output = Path(config.output or default).expanduser().resolve()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not empty. Name a new folder with --output.")
    return output


def _merge(adapter: Path, config: ExportConfig, output: Path) -> None:
    if config.model:
        source = resolve_model(RunOptions(model=config.model, adapter=str(adapter)))
    else:
        source = resolve_model(RunOptions(model=str(adapter)))
    assert source.adapter is not None and source.folder is not None
    if source.adapter.note.get("base_fingerprint") not in (None, source.fingerprint()):
        raise UserError(
            f"{source.folder.name} does not hold the weights that this adapter was trained on. "
            "Name those with --model."
        )
    # The default is fp32, because bf16 would round away much of a small adapter.
    dtype = DTYPES[config.export_dtype or "fp32"]
    entries = published_entries(source.spec, source.merged, lambda _: dtype)
    files = config_files_of(source, None)
    files[CARD] += training_part(adapter / CARD)
    write_folder(output, model_files(entries, files, passed_through(source)))
