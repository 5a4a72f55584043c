"""The pass that computes the reference model's log-probabilities, once and before training.

The reference's weights take the place of the trained ones meanwhile, so no second model is held.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from pulse_train.checkpoint.format import Checkpoint
from pulse_train.checkpoint.manager import checkpoints_in, newest_intact
from pulse_train.checkpoint.manifest import ReferenceRecord
from pulse_train.checkpoint.reference_file import ReferenceFile
from pulse_train.checkpoint.run_result import result_checkpoints
from pulse_train.config.rope import ROPE_FIELDS
from pulse_train.config.runs import RunOptions
from pulse_train.data.dataset.corpus import Corpus
from pulse_train.data.dataset.example import Example
from pulse_train.data.dataset.preference_corpus import PreferenceCorpus
from pulse_train.data.dataset.preference_example import KtoExample
from pulse_train.data.store.cache import cache_folder
from pulse_train.distributed.world import World
from pulse_train.errors import TrainingError, UserError
from pulse_train.launch.signals import StopMonitor, StopReason
from pulse_train.losses.preference import SideSums
from pulse_train.model.placement import TensorSlice, WeightSource
from pulse_train.run.directory import writing
from pulse_train.run.downloads import fetch_model, shared_folders
from pulse_train.trainer.batch_builder import BatchBuilder
from pulse_train.trainer.run_on_engine import RunOnEngine
from pulse_train.weights.model_source import ModelSource, resolve_model
from pulse_train.weights.reference import (
    Reference,
    other_reference,
    starting_reference,
)

#: Corpora, each with the numbers of some of its examples.
Wanted = Sequence[tuple[Corpus, Sequence[int]]]


def named_reference(name: str, policy: ModelSource, world: World) -> Reference:
    """Open `--reference-model`, and check that it fits."""
    try:
        # It runs in the model that is trained, and so with that model's rope flags.
        rope = {key: getattr(policy.options, key) for key in ROPE_FIELDS}
        length = policy.spec.max_length if policy.rope_settings else None
        cache = policy.options.data_cache_path
        options = RunOptions(model=name, seq_length=length, data_cache_path=cache, **rope)
        folders = shared_folders(options, world)
        with world.together():
            other = resolve_model(options, folders)
        fetch_model(other, world)
        with world.together():
            _ = other.weights  # This refuses an adapter whose base has changed.
    except UserError as error:
        raise UserError(f"--reference-model: {str(error).removeprefix('--model ')}") from None
    with world.together():
        return other_reference(policy, other)


def measure_missing(
    builder: BatchBuilder, wanted: Wanted, table: dict[int, SideSums], world: World
) -> Iterator[list[tuple[int, SideSums]]]:
    """Add the examples that `table` lacks to it, and yield the new values batch by batch."""
    missing = _missing(wanted, table)
    hidden = True if world.rank else None
    with tqdm(desc="reference", total=len(missing), unit="example", disable=hidden) as bar:
        for values in builder.measure(_read(*place) for place in missing.values()):
            for key, sums in values:
                if not math.isfinite(sum(sums)):
                    raise TrainingError(
                        f"{_read(*missing[key]).samples[0].origin}: the reference model's "
                        "log-probability is not finite. Check its weights, or train with --bf16."
                    )
            table.update(values)
            bar.update(len(values))
            yield values


def _missing(
    wanted: Wanted, table: Mapping[int, SideSums]
) -> dict[int, tuple[PreferenceCorpus, int, bool]]:
    missing: dict[int, tuple[PreferenceCorpus, int, bool]] = {}
    for corpus, numbers in wanted:
        assert isinstance(corpus, PreferenceCorpus)
        for mismatched in (False,) if corpus.paired else (False, True):
            keys = (corpus.mismatched_keys if mismatched else corpus.keys)[np.array(numbers, int)]
            for key, number in zip(keys.tolist(), numbers, strict=True):
                if key not in table:
                    missing.setdefault(key, (corpus, number, mismatched))
    return missing


def _read(corpus: PreferenceCorpus, number: int, mismatched: bool) -> Example:
    example = corpus.example(number)
    return example.mismatched if mismatched and isinstance(example, KtoExample) else example


class ReferencePass:
    def __init__(self, trainer: RunOnEngine) -> None:
        """Settle which model is the reference, before any weights are loaded."""
        self._trainer, self._world, self._weights = trainer, trainer.world, None
        resume = trainer.run.resume
        #: The reference's fingerprint, and the checkpoint that it comes from, if from one.
        self._record = resume.manifest.identity.reference if resume.manifest else None
        named = trainer.config.reference_model or resume.options.get("reference_model")
        # A resumed run needs the model that it started from only if values are missing.
        if named or self._record is None:
            self._weights = self._open()
        assert self._record is not None
        trainer.run.identity.reference = self._record
        precision, fingerprint = trainer.config.precision, self._record.fingerprint
        self._file = ReferenceFile(trainer.directory.path, f"{fingerprint}-{precision}")
        self._unnamed = None
        if self._record.unnamed_precision == precision:
            self._unnamed = ReferenceFile(trainer.directory.path, fingerprint)

    def run(
        self,
        builder: BatchBuilder,
        wanted: Wanted,
        table: dict[int, SideSums],
        monitor: StopMonitor,
    ) -> StopReason | None:
        """Fill `table` for the `wanted` examples. If the run must stop first, return why."""
        trainer, world = self._trainer, self._world
        with world.together():
            stored: dict[int, SideSums] = {}
            if world.rank == 0:
                for file in filter(None, (self._unnamed, self._file)):
                    stored |= file.read()
        table.update(world.broadcast(stored))
        if not (count := len(_missing(wanted, table))):
            return None
        world.print(f"reference: {count} log-probabilities to compute, {len(table)} stored")
        # A new run has just loaded the model that it starts from.
        loaded = not trainer.run.resume.continues and not trainer.config.reference_model
        if not loaded:
            trainer.load_weights(self._weights or self._open())
        with monitor.during_training():
            for values in measure_missing(builder, wanted, table, world):
                with world.together():
                    if world.rank == 0:
                        with writing(self._file.path):
                            self._file.append(values)
                if stops := set[StopReason]().union(*world.gather(monitor.reasons())):
                    return max(stops)
        if not loaded:
            trainer.load_weights()
        return None

    def _open(self) -> WeightSource:
        config, world, policy = self._trainer.config, self._world, self._trainer.setup.model_source
        checkpoint = None
        if config.reference_model:
            reference = named_reference(config.reference_model, policy, world)
        else:
            with world.together():
                reference = starting_reference(policy)
                folders = self._starting_checkpoints()
            if folders := world.broadcast(folders):
                checkpoint = newest_intact(folders, world)
                reference.weights = _Overlaid(checkpoint, reference.weights)
                reference.settings.append(checkpoint.manifest.files)
        with world.together():
            fingerprint = reference.fingerprint(cache_folder(config)) if world.rank == 0 else None
        fingerprint = world.broadcast(fingerprint)
        if self._record and self._record.fingerprint != fingerprint:
            if folder := self._record.checkpoint:
                remedy = f"It was {folder}. Give a copy of that with --load and --finetune"
            else:
                remedy = "Give the --model and --reference-model as they were then"
            raise UserError(
                f"This run began with another reference model. {remedy}, or choose a new --save."
            )
        assert fingerprint is not None
        folder = str(checkpoint.folder.resolve()) if checkpoint else None
        unnamed_precision = self._record.unnamed_precision if self._record else None
        self._record = ReferenceRecord(fingerprint, folder, unnamed_precision)
        return reference.weights

    def _starting_checkpoints(self) -> list[Path]:
        """Where the run's first weights are, unless they are those of the model."""
        config, policy = self._trainer.config, self._trainer.setup.model_source
        if self._record:
            if (folder := self._record.checkpoint) is None:
                return []
            if recorded := checkpoints_in(Path(folder)):
                return recorded
        is_megatron = policy.folder is None and policy.files is not None
        if config.load and config.finetune and not is_megatron:
            return result_checkpoints(Path(config.load).expanduser())
        return []


@dataclass
class _Overlaid:
    """A checkpoint's weights, and the model's where it has none, as under LoRA."""

    checkpoint: Checkpoint
    model: WeightSource

    def __post_init__(self) -> None:
        self._saved = self.checkpoint.tensors()

    def read(self, part: TensorSlice) -> Any:
        return (self._saved if part.name in self.checkpoint.shapes else self.model).read(part)
