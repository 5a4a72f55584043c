"""The checkpoint that a run starts from. It is found once, before the config is resolved.

The rule: the newest intact checkpoint in `--save`, so that the same command always resumes. If
there is none, that of `--load`. With `--finetune`, `--load` gives only the weights.
"""

import json
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from typing import Any

from pulse_train.checkpoint.format import Checkpoint
from pulse_train.checkpoint.manager import checkpoints_in, newest_intact
from pulse_train.checkpoint.manifest import Manifest
from pulse_train.checkpoint.run_result import result_checkpoints
from pulse_train.config.runs import TrainConfig
from pulse_train.distributed.world import World
from pulse_train.errors import UserError
from pulse_train.run.directory import gpu_memory_at
from pulse_train.run_record import RECORD
from pulse_train.weights.folders import EarlierChoices
from pulse_train.weights.megatron_files import is_megatron, step_folder


@dataclass(frozen=True)
class ResumePoint:
    """Where a run starts. It is the same on all ranks, and its defaults are those of a new run."""

    #: Where the trained weights come from, if not from the model. Its checksums are verified.
    checkpoint: Checkpoint | None = None
    #: Whether the run goes on from the checkpoint's step. If not, it takes only the weights.
    continues: bool = False
    #: Whether the checkpoint is in the run's own directory.
    own: bool = False
    #: The date for a chat template that writes one. A run keeps the date on which it began.
    template_date: date = field(default_factory=date.today)
    #: The GiB of GPU memory that the continued run's layout was chosen for. It is 0 for a CPU,
    #: and None if the run did not record it.
    gpu_memory: float | None = None
    #: Tells the user where the run starts, unless that is simply at the beginning.
    note: str | None = None

    @property
    def manifest(self) -> Manifest | None:
        """The manifest of the run that is continued, if one is."""
        return self.checkpoint.manifest if self.checkpoint and self.continues else None

    @property
    def options(self) -> dict[str, Any]:
        """The options of the run that is continued. A new run has none."""
        return self.manifest.config if self.manifest else {}

    @property
    def ranks(self) -> int:
        """The number of processes of the run that is continued, or 0."""
        return self.manifest.ranks if self.manifest else 0

    @property
    def model_choices(self) -> EarlierChoices | None:
        """How the checkpoint's run read its model. Its weights fit only a model read alike."""
        if self.checkpoint is None:
            return None
        manifest = self.checkpoint.manifest
        return EarlierChoices(
            commits=manifest.origin.commits,
            shapes=manifest.shapes,
            tied=manifest.tied,
            lora_dropout=manifest.config.get("lora_dropout"),
            reads_adapter_beside_model=manifest.origin.reads_adapter_beside_model,
        )


@dataclass
class _Candidates:
    """What rank 0 finds: the checkpoints to try, oldest first, or a note on why there are none."""

    folders: list[Path] = field(default_factory=list)
    own: bool = False
    note: str | None = None


def find_resume_point(config: TrainConfig, world: World) -> ResumePoint:
    """Find the checkpoint to start from. All ranks call this, within a `DirectoryOpener`."""
    with world.together():
        candidates = _candidates(config) if world.rank == 0 else _Candidates()
    candidates = world.broadcast(candidates)
    today = world.broadcast(date.today())
    if not candidates.folders:
        return ResumePoint(template_date=today, note=candidates.note)
    checkpoint = newest_intact(candidates.folders, world)
    if config.finetune and not candidates.own:
        note = f"Taking the weights of {checkpoint.folder}."
        return ResumePoint(checkpoint, template_date=today, note=note)
    run = checkpoint.folder.resolve().parent.parent
    began = checkpoint.manifest.identity.template_date or world.broadcast(_first_day(run))
    return ResumePoint(
        checkpoint,
        continues=True,
        own=candidates.own,
        template_date=began or today,
        gpu_memory=world.broadcast(gpu_memory_at(run, checkpoint.iteration)),
        note=f"Resuming after step {checkpoint.iteration} from {checkpoint.folder}.",
    )


def _candidates(config: TrainConfig) -> _Candidates:
    save = Path(config.save).expanduser() if config.save else None
    load = Path(config.load).expanduser() if config.load else None
    own = checkpoints_in(save) if save else []
    given = checkpoints_in(load) if load else []
    if save and own:
        if load and given:
            _refuse_older_checkpoint(load, given[-1], save, own[-1])
        return _Candidates(own, own=True)
    if load is None:
        if config.finetune:
            return _Candidates(note="--finetune has no --load: the weights are those of --model.")
        return _Candidates()
    if given:
        return _Candidates(result_checkpoints(load) if config.finetune else given)
    if is_megatron(load):
        # The model's source reads these weights.
        note = f"Taking the weights of {step_folder(load)}. The optimizer and the data start anew."
        return _Candidates(note=note)
    if save and load.resolve() == save.resolve():
        # Megatron's scripts name one folder for both, also on their first start.
        return _Candidates()
    raise UserError(
        f"--load {load} holds no checkpoint. Give a run directory or a checkpoint; "
        "a Hugging Face folder goes to --model."
    )


def _refuse_older_checkpoint(load: Path, given: Path, save: Path, newest: Path) -> None:
    """Going back within a run would overwrite its later steps."""
    of_this_run = load.resolve().is_relative_to(save.resolve() / "checkpoints")
    if of_this_run and given.resolve() != newest.resolve():
        raise UserError(
            f"--load {load} is older than {newest}, from which this --save resumes. "
            "To branch off there, choose a new --save; to resume, leave --load out."
        )


def _first_day(run: Path) -> date | None:
    """The day of the run's first start, for a checkpoint that holds no date."""
    try:
        first_start = json.loads((run / RECORD).read_text())["starts"][0]
        return datetime.fromisoformat(first_start["time"]).astimezone().date()
    except (OSError, ValueError, LookupError, TypeError):
        return None
