"""A run that an earlier release began goes on by that release's rules."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pulse_train.checkpoint.format import Checkpoint, DamagedCheckpoint
from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.config.data import FIRST_RELEASE
from pulse_train.config.options import amended, explicit
from pulse_train.config.runs import TrainConfig
from pulse_train.errors import UserError

Config = TypeVar("Config", bound=TrainConfig)


def resumed_options(config: TrainConfig) -> dict[str, Any]:
    """The options in the checkpoint that `config` resumes from. A new run has none."""
    for place in (config.save, not config.finetune and config.load):
        # Whatever is wrong with a checkpoint is reported later, when the run loads it.
        with suppress(OSError):
            for folder in reversed(checkpoints_in(Path(place).expanduser()) if place else []):
                with suppress(DamagedCheckpoint, UserError):
                    return Checkpoint(folder).manifest["config"]
    return {}


def as_begun(config: Config) -> Config:
    """Take `--compatible-with` from the run that `config` resumes, unless the user gave it."""
    if "compatible_with" in explicit(config):
        return config
    stored = resumed_options(config)
    if not stored:
        return config
    # The first release did not have this flag.
    return amended(config, compatible_with=stored.get("compatible_with", FIRST_RELEASE))


def compatibility_notes(config: TrainConfig, weighted: bool) -> list[str]:
    """Say that earlier rules apply, if the run has anything that they could change."""
    if config.compatible_with != FIRST_RELEASE or not (weighted or config.deepspeed_config):
        return []
    return [
        f"This run keeps the meanings that mixtures and DeepSpeed's scheduler keys had in release "
        f"{FIRST_RELEASE}. `--compatible-with current` gives it today's."
    ]
