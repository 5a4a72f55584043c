"""The trainer: a model on an engine, with its run directory, checkpoints and export."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

from torch import nn

from pulse_train.checkpoint import manager
from pulse_train.checkpoint.background import BackgroundWriter
from pulse_train.checkpoint.export import export_checkpoint
from pulse_train.checkpoint.format import Checkpoint, Piece, write_checkpoint
from pulse_train.data.templates.base import Template
from pulse_train.distributed.device import keep_freed_memory
from pulse_train.distributed.world import World, explaining_lost_contact
from pulse_train.engine.engine import STATE_KINDS, Engine
from pulse_train.errors import TrainingError
from pulse_train.launch.environment import command_process
from pulse_train.model.placement import WeightSource
from pulse_train.reporting.run_directory import RunDirectory, record_failure
from pulse_train.training.checkpoint_contents import CheckpointContents
from pulse_train.training.downloads import once_per_host
from pulse_train.training.foreign_files import refuse_foreign_files
from pulse_train.training.frozen_tokens import frozen_token_warnings
from pulse_train.training.resume import (
    adapter_identity,
    find_start,
    forget_other_scores,
    identity_of,
)
from pulse_train.training.run_lock import lock_directory
from pulse_train.training.setup import RunSetup


@contextmanager
def run_directory(setup: RunSetup) -> Iterator[Path]:
    """Lock `--save` for this run. Without that flag, use a temporary folder for the metrics."""
    if setup.config.save is None:
        with TemporaryDirectory(prefix="pulse-train-") as scratch:
            yield Path(scratch)
    else:
        path = Path(setup.config.save).expanduser()
        world = setup.mesh.world
        with lock_directory(path, world):
            with world.together():
                if world.rank == 0:
                    refuse_foreign_files(path)
            process = world.broadcast(command_process())
            try:
                with explaining_lost_contact(world.timeout):
                    yield path
            except (Exception, KeyboardInterrupt) as error:
                record_failure(path, str(error) or type(error).__name__, process)
                raise


class Trainer:
    def __init__(
        self,
        setup: RunSetup,
        path: Path,
        template: Template | None,
        data_fingerprint: str | None,
        own_loss: bool = False,
    ) -> None:
        """Find the checkpoint to start from, and check that it fits. No weight is loaded yet."""
        self.setup, self.config, self.world = setup, setup.config, setup.mesh.world
        self.directory, self._keeps = RunDirectory(path), setup.config.save is not None
        source = setup.model_source
        once_per_host(self.world, source.download)
        self.directory.hub_commits = source.folders.commits
        self._contents = CheckpointContents(setup, template)
        with self.world.together():
            self.identity = identity_of(
                self.config,
                model=source.fingerprint(),
                tokenizer=source.tokenizer.fingerprint,
                template=template.jinja if template else None,
                data=data_fingerprint,
            ) | {
                "objective": self.config.objective + " with a loss function" * own_loss,
                "adapter": adapter_identity(source),
                "settings": source.spec.checkpoint_identity(),
                "template_date": template.date.isoformat() if template and template.date else None,
            }
            warnings = frozen_token_warnings(source, template.special_ids if template else [])
        self.world.print(*warnings, file=sys.stderr)
        save = path if self._keeps else None
        self._start = find_start(
            self.config, save, self.identity, self._contents.shapes, self.world
        )
        self.progress, start = self._start.progress, self._start
        #: The manifest of the checkpoint whose run this one continues, if there is one.
        resumes = start.checkpoint and (start.own or not self.config.finetune)
        self.resumed_manifest = start.checkpoint.manifest if start.checkpoint and resumes else None
        self._saved = self.progress.iteration if self._start.own else None
        self._contents.start_from(start.checkpoint)
        self._writer: BackgroundWriter | None = None

    def start(
        self, model: nn.Module, total: int | None = None, validation: str | None = None
    ) -> None:
        """Start the engine on `model`, and load this rank's share of the weights.

        `validation` is the fingerprint of the data that chooses the best checkpoint.
        """
        start, setup, notes = self._start, self.setup, self._start.notes
        idle = start.own and total is not None and self.progress.iteration >= total
        if idle:
            notes = [
                f"This run has taken {self.progress.iteration} steps and has none left. To train "
                "more, raise --epochs or --train-iters; to try other flags, choose a new --save."
            ]
        else:
            self.identity["validation"] = validation
            notes += forget_other_scores(start, self.config, validation)
        if start.own and self.progress.out_of_patience(self.config.early_stopping_patience):
            idle = True
            notes = [
                f"This run has stopped early, after {self.progress.iteration} steps. To train "
                "more, raise --early-stopping-patience; to try other flags, choose a new --save."
            ]
        self._idle, self._total = idle, total
        self.world.print(*notes)
        self.engine = engine = Engine(model, self.config, setup.settings, setup.mesh)
        self.load_weights()
        if start.checkpoint and start.with_optimizer:
            for kind in STATE_KINDS[1:]:
                engine.load(kind, start.checkpoint.tensors(kind))
            engine.restore(start.checkpoint.manifest["optimizer"])
        if self.world.device.type == "cpu":
            keep_freed_memory()
        with self.world.together():
            if self.world.rank == 0:
                manager.set_aside_after(self.directory.path, self.progress.iteration)
                self.directory.begin(
                    self.config, setup.settings, self.progress, idle, setup.kernels
                )
                before = self.directory.kernels_before()
                if start.own and not idle and before != setup.kernels:
                    self.world.print(
                        f"The kernels were {before} and are now {setup.kernels}, so this run "
                        "agrees with one that never stopped within rounding, and not bit for bit."
                    )

    def load_weights(self, other: WeightSource | None = None) -> None:
        """Load the weights that this start goes on from, or else `other` in their place."""
        source, checkpoint = self.setup.model_source, self._start.checkpoint
        weights = other or (checkpoint.tensors() if checkpoint else source.weights)
        self.engine.load_frozen(other or (source.weights if source.lora else weights))
        self.engine.load("weight", weights)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Allow saves in the background within this block. It ends only when they have."""
        if not (self._keeps and self.config.async_save) or self._idle:
            yield
            return
        with self.world.together():
            # The writer's thread must not use the tokenizer, and no save should wait for it.
            _ = self._contents.config_files
        self._writer = writer = BackgroundWriter(self.world)
        try:
            yield
            writer.wait()
        except BaseException as error:
            # A second Ctrl-C asks to stop without saving.
            earlier = writer.close(cancel=isinstance(error, KeyboardInterrupt))
            if isinstance(earlier, TrainingError) and isinstance(error, TrainingError):
                raise earlier from None
            raise
        else:
            writer.close()
        finally:
            self._writer = None

    def after_step(self) -> None:
        """Raise the error of a write that has failed, and get ready if the next step is saved."""
        if self._writer is None:
            return
        self._writer.poll()
        coming, interval = self.progress.iteration + 1, self.config.save_interval
        if interval and coming % interval == 0 and coming != self._total:
            self._writer.reserve(partial(self._contents.live, self.engine))

    def save(self, background: bool = False) -> None:
        """Write a checkpoint of this iteration, unless there is one.

        It is on disk when this returns. In the `background`, its state may only have been copied.
        """
        self._wait_for_write()
        progress = self.progress
        if not self._keeps or self._saved == progress.iteration:
            return
        if progress.improved:
            progress.best, progress.best_loss = progress.iteration, progress.validation_loss
        state = {
            **progress.manifest_entries(),
            "optimizer": self.engine.state(),
            "identity": self.identity,
            "config": asdict(self.config),
            **self._contents.description(progress.iteration),
        }
        pieces, write = self._contents.live(self.engine), partial(self._write, state)
        if background and self._writer:
            self._writer.start(pieces, write)
        else:
            write(pieces, self.world, None)
        self._saved = progress.iteration

    def _write(
        self, state: dict[str, Any], pieces: Sequence[Piece], world: World, cancelled: Event | None
    ) -> None:
        """This may run in a thread beside later steps, so it reads nothing that they change."""
        contents, path, progress = self._contents, self.directory.path, state["progress"]
        with world.together():
            if world.rank == 0:
                self.directory.sync()
        folder = manager.folder_for(path, progress["iteration"])
        tensors, copies = [*pieces, *contents.unchanging()], contents.passed_through()
        write_checkpoint(folder, tensors, state, contents.config_files, world, copies, cancelled)
        with world.together():
            if world.rank == 0 and self.config.save_total_limit:
                manager.prune(path, self.config.save_total_limit, progress["best"])

    def _wait_for_write(self) -> None:
        if self._writer:
            self._writer.wait()

    def load_final_weights(self) -> int:
        """Go back to the best checkpoint if the flags ask for it. Return the weights' step."""
        self._wait_for_write()
        progress, wants_best = self.progress, self._keeps and self.config.load_best_model_at_end
        best = progress.best if wants_best and not progress.improved else None
        if best and best != progress.iteration:
            folder = manager.folder_for(self.directory.path, best)
            self.engine.load("weight", manager.newest_intact([folder], self.world).tensors())
        return best or progress.iteration

    def export(self, iteration: int) -> Path | None:
        """Write `model/` from the checkpoint of `iteration`."""
        if not self._keeps:
            return None
        self._wait_for_write()
        path = self.directory.path
        with self.world.together():
            if self.world.rank == 0:
                self._write_model(Checkpoint(manager.folder_for(path, iteration)), path / "model")
        return path / "model"

    def _write_model(self, checkpoint: Checkpoint, output: Path) -> None:
        """Export `checkpoint`, unless `output` is that export. The user may have edited it."""
        dtype, earlier = self.config.export_dtype, self.directory.record.get("export", {})
        wanted = {"iteration": checkpoint.iteration, "dtype": dtype}
        if earlier:
            done = wanted.items() <= earlier.items()
        else:
            # A run of the first release has no record of its export.
            trained_with = checkpoint.manifest["config"]
            done = self.directory.was_finished and all(
                trained_with[name] == getattr(self.config, name)
                for name in ("export_dtype", "load_best_model_at_end")
            )
        if not (done and self._idle and output.exists()):
            files = export_checkpoint(checkpoint, output, dtype, earlier.get("files"))
            self.directory.record["export"] = wanted | {"files": files}
            self.directory.write_record()
