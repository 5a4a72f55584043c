"""Where a run starts: at the beginning, or from which checkpoint."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pulse_train.checkpoint.format import Checkpoint
from pulse_train.checkpoint.manager import checkpoints_in, newest_intact
from pulse_train.checkpoint.model_card import validation_scores
from pulse_train.checkpoint.progress import Progress
from pulse_train.checkpoint.run_result import result_checkpoints
from pulse_train.config.optimizer import OptimizerOptions
from pulse_train.config.options import flag
from pulse_train.config.runs import TrainConfig
from pulse_train.distributed.world import World
from pulse_train.errors import UserError
from pulse_train.model.rope_scaling import rope_flags
from pulse_train.weights.megatron_files import is_megatron, step_folder
from pulse_train.weights.model_source import ModelSource

_SIZES = ("global_batch_size", "rampup_batch_size")
#: What decides the samples of a step. The first three are fingerprints.
_ORDER = ("tokenizer", "template", "data", "seed", "seq_length", *_SIZES)


@dataclass
class StartingPoint:
    progress: Progress = field(default_factory=Progress)
    #: Where the trained weights come from, if not from the model.
    checkpoint: Checkpoint | None = None
    with_optimizer: bool = False
    #: The checkpoint is in this run's own directory.
    own: bool = False
    notes: list[str] = field(default_factory=list)


def identity_of(config: TrainConfig, **fingerprints: str | None) -> dict[str, Any]:
    """Return the settings that must stay the same when a run resumes."""
    return {key: getattr(config, key) for key in _ORDER[3:]} | fingerprints


def adapter_identity(source: ModelSource) -> dict[str, Any] | None:
    """The settings that an adapter's weights depend on, under the names of their flags."""
    if source.lora is None:
        return None
    quantization = source.quantization
    return {
        "lora_alpha": source.lora.peft_config.get("lora_alpha"),
        "quantize": quantization.kind if quantization else "none",
        "double_quant": quantization.double if quantization else True,
    }


def find_start(
    config: TrainConfig,
    save: Path | None,
    identity: dict[str, Any],
    shapes: dict[str, tuple[int, ...]],
    source: ModelSource,
    world: World,
) -> StartingPoint:
    """Prefer the run's own checkpoints to `--load`, so that the same command always resumes."""
    load = Path(config.load).expanduser() if config.load else None
    own, given = world.gather([checkpoints_in(path) if path else [] for path in (save, load)])[0]
    if load and not (own or given) and is_megatron(load):
        # The model's source has its weights.
        note = f"Taking the weights of {step_folder(load)}. The optimizer and the data start anew."
        return StartingPoint(notes=[note])
    inside = bool(load and save and load.resolve().is_relative_to(save.resolve() / "checkpoints"))
    if load and not given and not (save and load.resolve() == save.resolve()):
        if not own:
            raise UserError(
                f"--load {load} holds no checkpoint. Give a run directory or a checkpoint; "
                "a Hugging Face folder goes to --model."
            )
    elif inside and own and given and given[-1].resolve() != own[-1].resolve():
        raise UserError(
            f"--load {load} is older than {own[-1]}, from which this --save resumes. "
            "To branch off there, choose a new --save; to resume, leave --load out."
        )
    if not (own or given):
        if config.finetune and not load:
            return StartingPoint(
                notes=["--finetune has no --load: the weights are those of --model."]
            )
        return StartingPoint()
    if load and config.finetune and not own:
        with world.together():
            given = result_checkpoints(load) if world.rank == 0 else []
        given = world.broadcast(given)
    checkpoint = newest_intact(own or given, world)
    _check_model(checkpoint, identity, shapes, source, same_origin=bool(own))
    if config.finetune and not own:
        notes = [f"Taking the weights of {checkpoint.folder}."]
        if change := _change_of_rope_flags(config, checkpoint, identity):
            notes.append(f"They were trained {change}.")
        return StartingPoint(checkpoint=checkpoint, notes=notes)
    if change := _change_of_rope_flags(config, checkpoint, identity):
        raise UserError(
            f"{checkpoint.folder} was trained {change}. Undo that, or --finetune into a new --save."
        )
    for key, value in checkpoint.manifest["identity"]["settings"].items():
        if value != (now := identity["settings"].get(key)):
            raise UserError(
                f"{checkpoint.folder} was trained with {key} = {value} in the model's config, not "
                f"{now}. Undo that, or --finetune into a new --save."
            )
    objective = checkpoint.manifest["identity"].get("objective", "sft")
    if objective != identity["objective"]:
        raise UserError(
            f"{checkpoint.folder} was trained with --objective {objective}, and this run has "
            f"--objective {identity['objective']}. Undo that, or --finetune into a new --save."
        )
    progress = Progress.from_manifest(checkpoint.manifest)
    progress.scores = validation_scores(checkpoint)
    if not own:
        progress.forget_best()
    notes = [f"Resuming after step {progress.iteration} from {checkpoint.folder}."]
    notes += _accept_changes(config, checkpoint, identity, progress)
    if _loss_has_changed(checkpoint, identity):
        if not config.allow_loss_change:
            raise UserError(
                f"{checkpoint.folder} was trained with another loss function: its code or a value "
                "that it reads has changed, or the version of Python. Undo that, choose a new "
                "--save, or go on regardless with allow_loss_change=True."
            )
        notes.append("Going on with a changed loss function.")
    return StartingPoint(progress, checkpoint, bool(own) or config.load_optim, bool(own), notes)


def _loss_has_changed(checkpoint: Checkpoint, identity: dict[str, Any]) -> bool:
    """Release 0.2.0 stored no fingerprint of the function, so its runs accept any."""
    stored = checkpoint.manifest["identity"].get("loss_function")
    return stored not in (None, identity["loss_function"])


def forget_other_scores(
    start: StartingPoint, config: TrainConfig, identity: dict[str, Any]
) -> list[str]:
    """Forget the best validation loss if it was measured on other data. Return a notice if so."""
    progress, validation = start.progress, identity["validation"]
    if start.checkpoint is None or progress.validation_loss is None:
        return []
    before, old = start.checkpoint.manifest["identity"], start.checkpoint.manifest["config"]
    # A checkpoint of the first release has no fingerprint of its validation data.
    flags = ["eval_iters", *config.LOSS_FIELDS] + ["valid_data_path", "split"] * (
        "validation" not in before
    )
    same_data = before.get("validation", validation) == validation
    # A flag that an earlier release did not have counts as unchanged.
    same_flags = all(old[name] == getattr(config, name) for name in flags if name in old)
    if same_data and same_flags and not _loss_has_changed(start.checkpoint, identity):
        return []
    progress.forget_best()
    progress.validation_loss, progress.start_loss, progress.scores = None, None, []
    return ["The validation has changed, so the search for the best step starts afresh."]


def _check_model(
    checkpoint: Checkpoint,
    identity: dict[str, Any],
    shapes: dict[str, tuple[int, ...]],
    source: ModelSource,
    same_origin: bool,
) -> None:
    if bool(was := checkpoint.manifest["identity"]["adapter"]) != bool(identity["adapter"]):
        raise UserError(
            f"{checkpoint.folder} is of another model: that run trains "
            f"{'a LoRA adapter' if was else 'all weights'}, and this one does not. Give that "
            "run's flags, or a new --save."
        )
    for name in sorted(shapes.keys() | checkpoint.shapes.keys()):
        saved, wanted = checkpoint.shapes.get(name, "absent"), shapes.get(name, "absent")
        if saved != wanted:
            raise UserError(
                f"{checkpoint.folder} is of another model: among the trained weights, {name} is "
                f"{saved} there and {wanted} here. Give that run's flags, or a new --save."
            )
    before = checkpoint.manifest["identity"]
    same_weights = source.has_weights(before.get("weights"), before["model"])
    if not same_weights and (same_origin or before["adapter"]):
        old = checkpoint.manifest["config"]
        began = " ".join(f"{flag(name)} {old[name]}" for name in ("model", "load") if old[name])
        step = checkpoint.manifest.get("source", {}).get("base_step")
        if step is not None:
            began += f" at its step {step}, whose checkpoint `pulse-train export` takes"
        raise UserError(
            f"{checkpoint.folder} began from other weights than this run's: from {began}. "
            "Give those as they were then, or a new --save."
        )
    for name, value in (before["adapter"] or {}).items():
        if value != identity["adapter"][name]:
            raise UserError(
                f"{checkpoint.folder} was trained with {flag(name)} {value}, not "
                f"{identity['adapter'][name]}. Give that run's flags, or a new --save."
            )


def _change_of_rope_flags(
    config: TrainConfig, checkpoint: Checkpoint, identity: dict[str, Any]
) -> str | None:
    """Name the flags, if it is because of them that the rotary embedding is another."""
    manifest = checkpoint.manifest
    before, now = (each["settings"] for each in (manifest["identity"], identity))
    if before.get("rope_parameters") == now.get("rope_parameters"):
        return None
    configs = manifest["config"], vars(config)
    old, new = map(rope_flags, configs)
    if old == new and config.rope_scaling and not config.rope_scaling_factor:
        old, new = (f"{old} for --seq-length {each['seq_length']}" for each in configs)
    if old == new:
        return None
    was = f"with {old}" if old else f"without {new}"
    return f"{was}, and this run has {new or 'no such flag'}" if old else was


def _accept_changes(
    config: TrainConfig, checkpoint: Checkpoint, identity: dict[str, Any], progress: Progress
) -> list[str]:
    before, old = checkpoint.manifest["identity"], checkpoint.manifest["config"]
    changed = [key for key in _ORDER if before.get(key) != identity.get(key)]
    # A new tokenizer, template or length also changes the data. Name only the cause.
    causes = [
        key for key in changed if key != "data" or not {*_ORDER[:2], "seq_length"} & {*changed}
    ]
    words = [
        f"the {key}" if key in _ORDER[:3] else f"{flag(key)} ({before.get(key)} to {identity[key]})"
        for key in causes
    ]
    release = _earlier_release(checkpoint)
    if release and changed in (["data"], ["template", "data"]) and not config.allow_data_change:
        raise UserError(
            f"Changed since {checkpoint.folder}: {', '.join(words)}. If the files are the same, "
            f"release {release}, which began this run, read some of their records wrongly. Go on "
            "with the corrected data by --allow-data-change, which starts the epoch over. Or run "
            f"`data prepare` with {release}, and give its folder as --data-path to go on exactly."
        )
    if changed and not config.allow_data_change:
        raise UserError(
            f"Changed since {checkpoint.folder}: {', '.join(words)}. Undo that, choose a new "
            "--save, or go on regardless with --allow-data-change."
        )
    notes = []
    if changed:
        notes.append(f"Going on with changes to {', '.join(words)}.")
    if set(changed) - set(_SIZES):
        notes.append(f"Epoch {progress.epoch + 1} starts over, as its order is a new one.")
        progress.offset = 0
    now = asdict(config)
    for name in (*vars(OptimizerOptions)["__annotations__"], *config.LOSS_FIELDS):
        if old.get(name, now[name]) != now[name]:
            was, value = ("unset" if v is None else v for v in (old[name], now[name]))
            notes.append(f"{flag(name)} has changed from {was} to {value}.")
    return notes


def _earlier_release(checkpoint: Checkpoint) -> str | None:
    """The release that wrote `checkpoint`, if it is an earlier one. Each lacks a later key."""
    if "compatible_with" not in checkpoint.manifest["config"]:
        return "0.1.0"
    return None if "weights" in checkpoint.manifest["identity"] else "0.2.0"
