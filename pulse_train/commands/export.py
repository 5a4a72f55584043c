"""`pulse-train export`."""

from pathlib import Path

from pulse_train.checkpoint.export import export_checkpoint
from pulse_train.checkpoint.shelf import checkpoints_in, newest_whole
from pulse_train.config.tools import ExportConfig
from pulse_train.errors import UserError


def export(config: ExportConfig) -> None:
    folders = checkpoints_in(Path(config.checkpoint).expanduser())
    if not folders:
        raise UserError(f"{config.checkpoint} holds no checkpoint. Give one, or a run directory.")
    checkpoint = newest_whole(folders)
    shelf = checkpoint.folder.resolve().parent
    run = shelf.parent if shelf.name == "checkpoints" else shelf
    output = Path(config.output or run / f"model_{checkpoint.iteration:07d}").expanduser().resolve()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not empty. Name a new folder with --output.")
    export_checkpoint(checkpoint, output, config.export_dtype)
    print(f"The model of step {checkpoint.iteration} is in {output}")
