"""`pulse-train export` for a checkpoint of Megatron-DeepSpeed."""

from pathlib import Path

from pulse_train.checkpoint.config_files import config_files_of
from pulse_train.checkpoint.export import model_files, published_entries
from pulse_train.checkpoint.folder import write_folder
from pulse_train.config.commands import ExportConfig
from pulse_train.config.runs import TrainConfig
from pulse_train.errors import UserError
from pulse_train.model.config import DTYPES
from pulse_train.printing import show
from pulse_train.weights.megatron_files import step_folder
from pulse_train.weights.model_source import resolve_model


def export_megatron(config: ExportConfig, path: Path, output: Path) -> None:
    """Write the model that `train --load` would start from."""
    step = step_folder(path)
    if config.merge:
        raise UserError(f"--merge: {step} holds a whole model. Leave the flag out.")
    if not (config.model or config.tokenizer):
        raise UserError(
            f"{step} is a checkpoint of Megatron-DeepSpeed, which holds no tokenizer. Name that "
            "with --tokenizer, or give a --model whose config and tokenizer fit."
        )
    flags = {name: getattr(config, name) for name in ("model", "tokenizer", "qkv_order")}
    source = resolve_model(TrainConfig(load=str(step), **flags))
    entries = published_entries(
        source.spec,
        source.weights,
        lambda name: DTYPES[config.export_dtype or source.stored_as(name)],
    )
    write_folder(output, model_files(entries, config_files_of(source, None)))
    show(f"The model of {step} is in {output}")
