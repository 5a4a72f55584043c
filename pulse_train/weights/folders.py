"""From `--model`, `--adapter` and `--tokenizer` to folders, on this host or from the hub."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pulse_train.config.runs import RunOptions, TrainConfig
from pulse_train.data.store.cache import cache_folder
from pulse_train.errors import UserError
from pulse_train.hub import ModelFolder, export_hint, open_folder, open_model
from pulse_train.run_record import has_finished, is_run
from pulse_train.weights.adapter_folder import CONFIG, adapter_file, adapter_inside, base_of
from pulse_train.weights.export_check import refuse_damaged_export
from pulse_train.weights.pretrained import WEIGHT_FILES


@dataclass(frozen=True)
class EarlierChoices:
    """How a stopped run read its model. A resume reads it alike, whatever has changed since."""

    #: The commit of each `NAME@REVISION` on the hub.
    commits: dict[str, str] = field(default_factory=dict)
    #: The shapes of the tensors in the checkpoint.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    tied: bool = True
    lora_dropout: float | None = None
    #: The first release passed over an adapter in a folder that also has a `config.json`.
    reads_adapter_beside_model: bool = True


@dataclass
class Folders:
    """One process of a host finds these, and sends them to the others."""

    model: ModelFolder | None = None
    adapter: ModelFolder | None = None
    tokenizer: ModelFolder | None = None
    earlier: EarlierChoices = field(default_factory=EarlierChoices)
    #: Lines for the user that say what is being read.
    notes: list[str] = field(default_factory=list)

    @property
    def commits(self) -> dict[str, str]:
        folders = filter(None, (self.model, self.adapter, self.tokenizer))
        return {folder.asked: folder.commit for folder in folders if folder.commit}

    def record(self) -> dict[str, Any]:
        """What a checkpoint stores under `source`, for `EarlierChoices`."""
        beside = self.earlier.reads_adapter_beside_model
        return {"commits": self.commits, "reads_adapter_beside_model": beside}


def find_folders(options: RunOptions, earlier: EarlierChoices | None = None) -> Folders:
    """`--model` may name a model, a finished run, or an adapter, which then names its base."""
    found = Folders(earlier=earlier or EarlierChoices())
    opened = partial(open_folder, commits=found.earlier.commits)
    revision = options.revision
    if options.adapter:
        name = options.adapter
        if is_run(Path(name).expanduser()) and Path(name, "model").expanduser().is_dir():
            _check_run(name, "--adapter", cache_folder(options))
            name = str(Path(name, "model"))
        found.adapter = opened(name, "--adapter")
        found.adapter = adapter_inside(found.adapter) or found.adapter
        base, its_revision = base_of(found.adapter)
        revision = revision or (its_revision if base == options.model else None)
    if options.model:
        _check_run(options.model, "--model", cache_folder(options))
        model = found.model = open_model(options.model, revision, commits=found.earlier.commits)
        if not (found.adapter or options.from_scratch) and (inside := adapter_inside(model)):
            model = _adapter_or_merged(model, inside, options, found)
        if not found.adapter and _has_adapter(model, options, found):
            found.adapter = model
            # transformers takes the weights beside an adapter only from a local folder.
            if model.on_hub or not (model.has("config.json") and model.first_of(*WEIGHT_FILES)):
                base, revision = base_of(model)
                if not base:
                    raise UserError(
                        f"{options.model} names no base. Give one as --model, and --adapter."
                    )
                if _is_gone(base):
                    raise UserError(
                        f"The adapter's base {base}: no such folder. Give its new place as "
                        "--model, and the adapter to --adapter or to `export --merge`."
                    )
                found.model = opened(base, "The adapter's base", revision=revision)
            if model.has("config.json"):
                found.notes.append(
                    f"{model.name} has a model's and an adapter's config. As in transformers, the "
                    f"model is the adapter on top of the weights in {found.model.name}."
                )
    if options.tokenizer:
        same = options.revision if options.tokenizer == options.model else None
        found.tokenizer = opened(options.tokenizer, "--tokenizer", revision=same)
    if found.adapter and (file := adapter_file(found.adapter)):
        found.adapter.fetch(file)
    found.notes += [
        f"{asked} is commit {commit}."
        for asked, commit in found.commits.items()
        if not asked.endswith(f"@{commit}")  # A name with its commit says that already.
    ]
    return found


def _check_run(name: str, flag: str, cache: Path) -> None:
    """Refuse a checkpoint as `--model`, and a run whose `model/` is out of date or damaged."""
    run = Path(name).expanduser()
    if (run / "checkpoint.json").exists():
        raise UserError(f"--model {name} is a checkpoint. Give it to --load, or export it.")
    if not (is_run(run) and (run / "model").is_dir()):
        return
    if not has_finished(run):
        raise UserError(
            f"{flag} {name} has gone on since it wrote its model/. {export_hint(name)} "
            f"For the earlier model, give {Path(name, 'model')}."
        )
    refuse_damaged_export(run, cache)


def _adapter_or_merged(
    merged: ModelFolder, adapter: ModelFolder, options: RunOptions, found: Folders
) -> ModelFolder:
    """Both are the same model. With the adapter, training keeps the method that made it."""
    base, _ = base_of(adapter)
    if not _is_gone(base):
        return adapter
    if isinstance(options, TrainConfig):
        raise UserError(
            f"{merged.name} stands for the adapter in {adapter.name}, whose base {base} is gone. "
            "Name the base with --model and the adapter with --adapter. Or move the adapter out "
            "of that folder, to train the merged model that is there."
        )
    found.notes.append(f"The adapter's base {base} is gone, so the merged model is used.")
    return merged


def _is_gone(base: str | None) -> bool:
    return base is not None and Path(base).is_absolute() and not Path(base).exists()


def _has_adapter(folder: ModelFolder, options: RunOptions, found: Folders) -> bool:
    if not (folder.has(CONFIG) and folder.has("config.json")):
        return folder.has(CONFIG)
    if adapter_file(folder) and found.earlier.reads_adapter_beside_model:
        return not options.from_scratch
    why = "this run began without it" if adapter_file(folder) else "it has no weights"
    found.notes.append(f"WARNING: the adapter in {folder.name} is not used, as {why}.")
    return False
