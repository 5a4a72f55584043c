"""A run: a model on an engine, with its directory, its checkpoints and its export."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from pulse_train.checkpoint import shelf
from pulse_train.checkpoint.adapter import adapter_companions, brought_tables
from pulse_train.checkpoint.companions import companion_files
from pulse_train.checkpoint.export import export_checkpoint
from pulse_train.checkpoint.format import Checkpoint, write_checkpoint
from pulse_train.data.templates.encoded import Template
from pulse_train.engine.engine import KINDS, Engine
from pulse_train.model.llama import tensors_of
from pulse_train.model.origin import Origin
from pulse_train.model.untrained import frozen_token_warnings
from pulse_train.parallel.machine import keep_freed_memory
from pulse_train.training.directory import RunDirectory, claim
from pulse_train.training.resume import find_start, identity_of
from pulse_train.training.setup import Setup


@contextmanager
def run_directory(setup: Setup) -> Iterator[Path]:
    """`--save`, held for this run; without it, a scratch folder for the metrics."""
    if setup.config.save is None:
        with TemporaryDirectory(prefix="pulse-train-") as scratch:
            yield Path(scratch)
    else:
        path = Path(setup.config.save).expanduser()
        with claim(path, setup.grid.world):
            yield path


class Run:
    def __init__(
        self, setup: Setup, path: Path, template: Template | None, data_fingerprint: str | None
    ) -> None:
        """Find out where the run starts, and refuse it if it must be. No weight is loaded yet."""
        self.setup, self.config, self.world = setup, setup.config, setup.grid.world
        self.directory, self._keeps = RunDirectory(path), setup.config.save is not None
        origin, tensors = setup.origin, list(tensors_of(setup.blueprint))
        self._shapes = {part.name: part.shape for part, trained in tensors if trained}
        counts = [(math.prod(part.shape), trained) for part, trained in tensors]
        trainable, total = sum(n for n, trained in counts if trained), sum(n for n, _ in counts)
        brought = brought_tables(origin)
        self._brought = [part for part, _ in tensors if part.name in brought]
        self._shapes |= {part.name: part.shape for part in self._brought}
        with self.world.together():
            self._identity = identity_of(
                self.config,
                model=origin.fingerprint(),
                tokenizer=origin.tokenizer.fingerprint,
                template=template.jinja if template else None,
                data=data_fingerprint,
            ) | {
                "adapter": _adapter_identity(origin),
                "settings": origin.architecture.beyond_shapes(),
            }
            warnings = frozen_token_warnings(origin, template.special_ids if template else [])
        self.world.say(f"parameters: {trainable:,} trainable of {total:,}")
        for warning in warnings:
            self.world.say(warning, sys.stderr)
        save = path if self._keeps else None
        self._start = find_start(self.config, save, self._identity, self._shapes, self.world)
        self.progress = self._start.progress
        self._saved = self.progress.iteration if self._start.own else None
        self._template = template

    def start(self, model: nn.Module, total: int | None = None) -> None:
        """Start the engine on `model`, and load this rank's share of the weights."""
        start, setup, notes = self._start, self.setup, self._start.notes
        idle = start.own and total is not None and self.progress.iteration >= total
        if idle:
            notes = [
                f"This run has taken {self.progress.iteration} steps and has none left. To train "
                "more, raise --epochs or --train-iters; to try other flags, choose a new --save."
            ]
        for line in notes:
            self.world.say(line)
        self.engine = engine = Engine(model, self.config, setup.settings, setup.grid)
        weights = start.checkpoint.tensors() if start.checkpoint else setup.origin.weights
        engine.load_frozen(setup.origin.weights if setup.origin.lora else weights)
        engine.load("weight", weights)
        if start.checkpoint and start.with_optimizer:
            for kind in KINDS[1:]:
                engine.load(kind, start.checkpoint.tensors(kind))
            engine.restore(start.checkpoint.manifest["optimizer"])
        if self.world.device.type == "cpu":
            keep_freed_memory()
        with self.world.together():
            if self.world.rank == 0:
                shelf.set_aside_after(self.directory.path, self.progress.iteration)
                self.directory.begin(
                    self.config, setup.settings, self.progress, idle, setup.kernels
                )
                before = self.directory.kernels_before()
                if start.own and not idle and before != setup.kernels:
                    self.world.say(
                        f"The kernels were {before} and are now {setup.kernels}, so this run "
                        "agrees with one that never stopped within rounding, and not bit for bit."
                    )

    def save(self) -> None:
        """Write a checkpoint of this iteration, unless there is one."""
        progress, path, origin = self.progress, self.directory.path, self.setup.origin
        if not self._keeps or self._saved == progress.iteration:
            return
        if progress.improved:
            progress.best, progress.best_loss = progress.iteration, progress.validation_loss
        with self.world.together():
            if self.world.rank == 0:
                self.directory.sync()
        state = {
            "progress": asdict(progress),
            "optimizer": self.engine.state(),
            "identity": self._identity,
            "config": asdict(self.config),
            "tied": origin.architecture.tied,
            "export_dtypes": {name: self._export_dtype(name) for name in self._shapes},
        }
        tensors = [(kind, *piece) for kind in KINDS for piece in self.engine.owned(kind)]
        if origin.lora is None:
            tensors += [("weight", *piece) for piece in self.engine.owned_frozen()]
        if self.world.rank == 0:
            tensors += [("weight", part, origin.weights.read(part)) for part in self._brought]
        folder = shelf.folder_for(path, progress.iteration)
        write_checkpoint(folder, tensors, state, self._companions, self.world)
        self._saved = progress.iteration
        with self.world.together():
            if self.world.rank == 0 and self.config.save_total_limit:
                shelf.prune(path, self.config.save_total_limit, progress.best)

    def export(self) -> tuple[Path | None, int]:
        """Write `model/` from the last checkpoint or the best, and leave its weights loaded."""
        progress, path = self.progress, self.directory.path
        chosen = progress.iteration
        if not self._keeps:
            return None, chosen
        if self.config.load_best_model_at_end and progress.best and not progress.improved:
            chosen = progress.best
        folder = shelf.folder_for(path, chosen)
        if chosen != progress.iteration:
            self.engine.load("weight", shelf.newest_whole([folder], self.world).tensors())
        with self.world.together():
            if self.world.rank == 0:
                export_checkpoint(Checkpoint(folder), path / "model", self.config.export_dtype)
        return path / "model", chosen

    @cached_property
    def _companions(self) -> dict[str, bytes]:
        origin = self.setup.origin
        if self.world.rank:
            return {}
        files = companion_files(
            origin.architecture, origin.generation, origin.tokenizer, self._template
        )
        if origin.lora:
            # With a config.json, transformers would take the folder for a whole model.
            del files["config.json"]
            files |= adapter_companions(origin)
        return files

    def _export_dtype(self, name: str) -> str:
        """A type that holds the weights as they were validated, and untouched ones as they came."""
        stored = self.setup.origin.stored_as(name)
        untouched = not self.progress.iteration and self._start.checkpoint is None
        return stored if untouched or stored == "fp32" else self.config.precision


def _adapter_identity(origin: Origin) -> dict[str, Any] | None:
    """What an adapter's weights mean nothing without, by the flag that sets it."""
    if origin.lora is None:
        return None
    quantization = origin.quantization
    return {
        "lora_alpha": origin.lora.config.get("lora_alpha"),
        "quantize": quantization.kind if quantization else "none",
        "double_quant": quantization.double if quantization else True,
    }
