"""The training loop."""

import math
import time
from contextlib import closing
from typing import Any

from pulse_train.distributed.device import peak_flops
from pulse_train.errors import TrainingError
from pulse_train.launch.signals import StopMonitor, StopReason
from pulse_train.optim.schedule import learning_rate
from pulse_train.reporting.reporter import NullReporter, Reporter
from pulse_train.results import TrainResult
from pulse_train.trainer.global_batch import BatchSource, GlobalBatch, score
from pulse_train.trainer.run_on_engine import RunOnEngine
from pulse_train.training.callbacks import Callbacks, Verdict
from pulse_train.training.sample_replies import SampleReplies


def train_loop(
    trainer: RunOnEngine,
    data: BatchSource,
    monitor: StopMonitor,
    callbacks: Callbacks | None = None,
    replies: SampleReplies | None = None,
) -> TrainResult:
    """Take the steps that are left, then validate, save, test and export."""
    config, progress, total = trainer.config, trainer.progress, data.total_steps
    world, callbacks, reporter = trainer.world, callbacks or Callbacks(), NullReporter()
    with world.together():
        if world.rank == 0:
            directory = trainer.directory
            reporter = Reporter(
                trainer.setup.resolved, directory, world.size, progress, total, callbacks.notify
            )

    def due(interval: int) -> bool:
        return bool(interval) and progress.iteration % interval == 0

    def sample() -> list[StopReason]:
        return replies.report(reporter, monitor) if replies else []

    with (
        monitor.during_training(),
        closing(reporter),
        trainer.saving(),
        closing(data.steps(progress)) as steps,
    ):
        if progress.iteration == 0 and data.validates_first:
            _evaluate(trainer, data, "validation", 0, reporter)
        # A stop may have cut the replies of this step short.
        if progress.iteration < total and (progress.iteration == 0 or due(config.eval_interval)):
            sample()
        callbacks.agree(world)
        while progress.iteration < total and not _early_end(trainer, callbacks):
            started = time.perf_counter()
            batch = next(steps, None)
            if batch is None:
                reporter.print(f"The training data ran out after step {progress.iteration}.")
                break
            metrics, stops = _step(trainer, batch, total, monitor)
            reporter.step(metrics | _speed(trainer, batch, time.perf_counter() - started))
            trainer.after_step()
            if progress.iteration == total:
                break
            if due(config.eval_interval):
                _evaluate(trainer, data, "validation", progress.iteration, reporter)
                stops += sample()
            callbacks.agree(world)
            if callbacks.verdict is Verdict.FAILED:
                stops.append(StopReason.CALLBACK_ERROR)
            if due(config.exit_interval):
                stops.append(StopReason.EXIT_INTERVAL)
            if stops:
                return _stop(trainer, reporter, max(stops).name)
            best = config.load_best_model_at_end and progress.improved
            # A last step is saved below, after its validation.
            if (best or due(config.save_interval)) and not _early_end(trainer, callbacks):
                trainer.save(background=True)
        if reason := _early_end(trainer, callbacks) if progress.iteration < total else None:
            reporter.print(f"Finishing after step {progress.iteration} of {total} ({reason}).")
        _evaluate(trainer, data, "validation", progress.iteration, reporter)
        trainer.save()
        sample()
        return _finish(trainer, data, reporter, reason)


def _early_end(trainer: RunOnEngine, callbacks: Callbacks) -> str | None:
    """Why the run finishes before its last step, if it does."""
    if trainer.progress.out_of_patience(trainer.config.early_stopping_patience):
        return "EARLY_STOPPING"
    return "CALLBACK" if callbacks.verdict is Verdict.FINISH else None


def _stop(trainer: RunOnEngine, reporter: NullReporter, reason: str) -> TrainResult:
    iteration = trainer.progress.iteration
    trainer.save()
    reporter.end("stopped", reason)
    reporter.print(f"Stopped after step {iteration} ({reason}). The same command resumes.")
    return TrainResult(iteration, finished=False, model=None)


def _finish(
    trainer: RunOnEngine, data: BatchSource, reporter: NullReporter, reason: str | None
) -> TrainResult:
    """Test and export the last weights, or the best."""
    iteration = trainer.load_final_weights()
    # The test comes first, so that the model card has its scores.
    _evaluate(trainer, data, "test", iteration, reporter)
    model = trainer.export(iteration)
    reporter.end("finished", reason)
    if remark := trainer.remark_on(iteration):
        reporter.print(remark)
    if model:
        reporter.print(f"The model of step {iteration} is in {model}")
    return TrainResult(trainer.progress.iteration, finished=True, model=model)


def _step(
    trainer: RunOnEngine, batch: GlobalBatch, total: int, monitor: StopMonitor
) -> tuple[dict[str, Any], list[StopReason]]:
    """Take one step. Returns its metrics, and the reasons that any rank has to stop."""
    progress, scale = trainer.progress, trainer.engine.loss_scale
    lr = learning_rate(trainer.config, progress.iteration + 1, total)
    trainer.engine.accumulate(batch.forward_steps, last=True)
    norm = trainer.engine.update(lr)
    reasons = monitor.reasons()
    totals = batch.all_reduce(trainer.setup.mesh, [stop in reasons for stop in StopReason])
    loss = totals.loss_sum / totals.weight
    # In fp16, an overflow only lowers the loss scale, until that scale has reached 1.
    if not math.isfinite(loss) or (norm is None and (scale or 1) <= 1):
        what = "gradient" if math.isfinite(loss) else "loss"
        raise TrainingError(
            f"The {what} of step {progress.iteration + 1} is not finite, and nothing of that step "
            f"is saved. Check --lr and its samples: {', '.join(sorted(set(batch.origins)))}"
        )
    progress.iteration += 1
    progress.epoch, progress.offset = batch.position
    progress.samples += batch.samples
    progress.tokens += batch.tokens
    metrics: dict[str, Any] = {"iteration": progress.iteration, "loss": loss}
    metrics |= {"grad_norm": norm, "lr": lr}
    for count in ("samples", "tokens", "supervised_tokens", "computed_tokens"):
        metrics[count] = getattr(batch, count)
    if batch.examples is not None:
        metrics["examples"] = batch.examples
    metrics |= totals.metrics
    if scale is not None:
        metrics["loss_scale"] = scale
    if len(batch.metric_sums.sources) > 1:
        metrics["source_loss"] = totals.source_losses
    if totals.expert_imbalance:
        metrics["expert_imbalance"] = totals.expert_imbalance
    return metrics, [stop for stop in StopReason if totals.extra[stop]]


def _speed(trainer: RunOnEngine, batch: GlobalBatch, seconds: float) -> dict[str, float]:
    """Return the speed metrics. `tflops` is for one rank, and does not count recomputation."""
    flops = batch.flops / seconds / trainer.world.size
    peak = peak_flops(trainer.world.device) if trainer.config.precision != "fp32" else None
    speed = {"step_time_s": seconds, "tflops": flops / 1e12}
    return speed | {"mfu": flops / peak} if peak else speed


def _evaluate(
    trainer: RunOnEngine, data: BatchSource, split: str, iteration: int, reporter: NullReporter
) -> None:
    progress = trainer.progress
    if split == "validation" and progress.validated == iteration:
        return
    scores = []
    for name, batches in data.held_out(split):
        if result := score(name, batches, trainer.engine.forward, trainer.setup.mesh):
            reporter.score(split, iteration, result)
            scores.append(result)
    if split == "validation" and scores:
        progress.record_validation(scores[0].loss, scores)
