"""A run: a model on an engine, with its run directory, checkpoints and export."""

import sys
from collections.abc import Iterator, Mapping, Sequence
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
from pulse_train.checkpoint.format import Checkpoint, Piece, write_checkpoint
from pulse_train.checkpoint.model_card import data_summary, start_notice
from pulse_train.checkpoint.progress import Progress
from pulse_train.checkpoint.run_result import replace_lost_best
from pulse_train.data.templates.base import Template
from pulse_train.distributed.device import keep_freed_memory
from pulse_train.distributed.world import World, explaining_lost_contact
from pulse_train.engine.engine import STATE_KINDS, Engine
from pulse_train.errors import TrainingError, UserError
from pulse_train.launch.environment import command_process
from pulse_train.model.placement import WeightSource
from pulse_train.replies import LossFunction
from pulse_train.results import TrainResult
from pulse_train.run.checkpoint_contents import CheckpointContents
from pulse_train.run.directory import RunDirectory, record_failure
from pulse_train.run.downloads import fetch_model
from pulse_train.run.export import RunExport
from pulse_train.run.foreign_files import refuse_foreign_files
from pulse_train.run.lock import lock_directory
from pulse_train.run.loss_identity import loss_fingerprint
from pulse_train.run.resume import (
    adapter_identity,
    find_start,
    forget_other_scores,
    identity_of,
)
from pulse_train.trainer.setup import RunSetup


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
                    refuse_foreign_files(path, setup.config)
            process = world.broadcast(command_process())
            try:
                with explaining_lost_contact(world.timeout):
                    yield path
            except (Exception, KeyboardInterrupt) as error:
                record_failure(path, str(error) or type(error).__name__, process)
                raise


class Run:
    def __init__(
        self,
        setup: RunSetup,
        path: Path,
        template: Template | None,
        data_fingerprint: str | None,
        loss_function: LossFunction | None = None,
    ) -> None:
        """Find the checkpoint to start from, and check that it fits. No weight is loaded yet."""
        self.setup, self.config, self.world = setup, setup.config, setup.mesh.world
        self.directory, self._keeps = RunDirectory(path), setup.config.save is not None
        source = setup.model_source
        fetch_model(source, self.world, fingerprint=True)
        self.directory.hub_commits = source.folders.commits
        self._contents = CheckpointContents(setup, template)
        self._export = RunExport(self.directory, self.config, source.folder)
        # A function may read values that differ between the ranks, so that of rank 0 counts.
        of_loss = loss_fingerprint(loss_function) if loss_function and not self.world.rank else None
        loss_identity = self.world.broadcast(of_loss)
        with self.world.together():
            if self.world.rank == 0:
                self.directory.open()
            self.identity = identity_of(
                self.config,
                weights=source.fingerprint(),
                model=source.corner_fingerprint(),
                loss_function=loss_identity,
                tokenizer=source.tokenizer.fingerprint,
                template=template.jinja if template else None,
                data=data_fingerprint,
            ) | {
                "objective": self.config.objective + " with a loss function" * bool(loss_function),
                "adapter": adapter_identity(source),
                "settings": source.spec.checkpoint_identity(),
                "template_date": template.date.isoformat() if template and template.date else None,
            }
        save = path if self._keeps else None
        self._start = find_start(
            self.config, save, self.identity, self._contents.shapes, source, self.world
        )
        self.progress, start = self._start.progress, self._start
        #: The manifest of the checkpoint whose run this one continues, if there is one.
        resumes = start.checkpoint and (start.own or not self.config.finetune)
        self.resumed_manifest = start.checkpoint.manifest if start.checkpoint and resumes else None
        self._saved = self.progress.iteration if self._start.own else None
        with self.world.together():
            _ = source.weights  # This refuses an adapter whose base has changed.
        self._contents.start_from(start.checkpoint)
        #: Whether the run has no step left to take. `plan` finds that out.
        self.idle = False
        self._total: int | None = None
        #: The step of `model/`, if an earlier start has exported what this one would.
        self._exported: int | None = None
        #: The best step, if its checkpoint is lost.
        self._lost_best: int | None = None
        self._writer: BackgroundWriter | None = None

    def plan(self, total: int, validation: str | None = None) -> None:
        """Find out whether any of `total` steps are left. Call this before `begin`.

        `validation` is the fingerprint of the data that chooses the best checkpoint.
        """
        start, progress, self._total = self._start, self.progress, total
        self.idle = start.own and progress.iteration >= total
        if self.idle:
            start.notes = [
                f"This run has taken {progress.iteration} steps and has none left. To train "
                "more, raise --epochs or --train-iters; to try other flags, choose a new --save."
            ]
        else:
            self.identity["validation"] = validation
            start.notes += forget_other_scores(start, self.config, self.identity)
        if start.own and progress.out_of_patience(self.config.early_stopping_patience):
            self.idle = True
            start.notes = [
                f"This run has stopped early, after {progress.iteration} steps. To train "
                "more, raise --early-stopping-patience; to try other flags, choose a new --save."
            ]

    def earlier_result(self, tests: Mapping[str, str]) -> TrainResult | None:
        """If an earlier start has done all that this one would, return its result.

        `tests` has the fingerprint of each test set.
        """
        world, progress, last = self.world, self.progress, self._start.checkpoint
        tested = self.directory.record.get("tests", {}) == tests
        self.directory.record["tests"] = dict(tests)
        finished = self.idle and self._export.finished_at(progress.iteration)
        if not world.broadcast(finished):
            return None
        assert last is not None
        self._exported = world.broadcast(self._export.step_if_current(self._final_step(), last))
        if self._exported is None or not world.broadcast(tested):
            step = self._final_step() if self._exported is None else self._exported
            folder = manager.folder_for(self.directory.path, step)
            if (fault := manager.fault_of(folder, world)) is None:
                return None
            if self._exported is None:
                raise UserError(
                    f"{folder} cannot be exported with these flags: {fault}. Restore it, or give "
                    f"the flags that the run finished with. {self._export.folder} is unharmed."
                )
            if tests:
                world.print(
                    f"The test sets are not scored, because {folder} is lost: {fault}. "
                    f"`pulse-train eval --model {self.directory.path}` scores the exported model.",
                    file=sys.stderr,
                )
        with world.together():
            if world.rank == 0:
                self.directory.repair_logs()
                self._export.repair()
        world.print(*self._start.notes)
        world.print(f"The model of step {self._exported} is in {self._export.folder}")
        return TrainResult(progress.iteration, finished=True, model=self._export.folder)

    def start(self, model: nn.Module) -> None:
        """Start the engine on `model`, and load this rank's share of the weights."""
        start, setup = self._start, self.setup
        self.engine = engine = Engine(model, self.config, setup.settings, setup.mesh)
        self.load_weights()
        if start.checkpoint and start.with_optimizer:
            for kind in STATE_KINDS[1:]:
                engine.load(kind, start.checkpoint.tensors(kind))
            engine.restore(start.checkpoint.manifest["optimizer"])
        if self.world.device.type == "cpu":
            keep_freed_memory()

    def begin(self) -> None:
        """Record this start in the run directory, and clear away what follows its checkpoint."""
        own, setup, directory = self._start.own, self.setup, self.directory
        self.world.print(*self._start.notes)
        with self.world.together():
            if self.world.rank == 0:
                manager.set_aside_after(directory.path, self.progress.iteration)
                directory.begin(
                    self.config, setup.settings, self.progress, self.idle, setup.kernels, own
                )
                self._contents.data_sets = data_summary(directory.path)
                before = directory.kernels_before()
                if own and not self.idle and before != setup.kernels:
                    self.world.print(
                        f"The kernels were {before} and are now {setup.kernels}, so this run "
                        "agrees with one that never stopped within rounding, and not bit for bit."
                    )
        if not self.idle and self.progress.best != self.progress.iteration:
            self._check_best()

    def load_weights(self, other: WeightSource | None = None) -> None:
        """Load the weights that this start goes on from, or else `other` in their place."""
        source, checkpoint = self.setup.model_source, self._start.checkpoint
        weights = other or (checkpoint.tensors() if checkpoint else source.weights)
        self.engine.load_frozen(other or (source.weights if source.lora else weights))
        self.engine.load("weight", weights)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Allow saves in the background within this block. It ends only when they have."""
        if not (self._keeps and self.config.async_save) or self.idle:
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

    def _check_best(self) -> None:
        """If the run is to export its best step and that checkpoint is lost, take the next best."""
        best = self.progress.best
        if not (self._keeps and self.config.load_best_model_at_end and best):
            return
        if note := replace_lost_best(self.directory.path, self.progress, self.world):
            self._lost_best = best
            self.world.print(note, file=sys.stderr)
            with self.world.together():
                if self.world.rank == 0:
                    self._export.spare_weights_of(best)

    def _final_step(self) -> int:
        progress, wants_best = self.progress, self._keeps and self.config.load_best_model_at_end
        best = progress.best if wants_best and not progress.improved else None
        return best or progress.iteration

    def load_final_weights(self) -> int:
        """Go back to the best checkpoint if the flags ask for it. Return the weights' step."""
        self._wait_for_write()
        if self._exported is None and self._final_step() != self.progress.iteration:
            self._check_best()
        step = self._final_step() if self._exported is None else self._exported
        if step != self.progress.iteration:
            folder = manager.folder_for(self.directory.path, step)
            with self.world.together():
                weights = Checkpoint(folder).tensors()
            self.engine.load("weight", weights)
        return step

    def export(self, iteration: int) -> Path | None:
        """Write `model/` from the checkpoint of `iteration`, unless it is that export."""
        if not self._keeps:
            return None
        self._wait_for_write()
        with self.world.together():
            if self.world.rank == 0 and self._exported is None:
                self._export.write(iteration, self._lost_best)
            elif self.world.rank == 0:
                self._export.repair()
        return self._export.folder

    def remark_on(self, iteration: int) -> str:
        """Say so if the starting model had a lower validation loss than step `iteration`."""
        progress = self.progress
        if iteration != progress.iteration and self.world.rank == 0:
            manifest = Checkpoint(manager.folder_for(self.directory.path, iteration)).manifest
            progress = Progress.from_manifest(manifest)
        return start_notice(progress)
