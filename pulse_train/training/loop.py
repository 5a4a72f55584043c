"""The training loop."""

import math
import time
from contextlib import closing
from typing import Any

from pulse_train.distributed.device import peak_flops
from pulse_train.errors import TrainingError
from pulse_train.launch.signals import StopMonitor, StopReason
from pulse_train.reporting.reporter import NullReporter, Reporter
from pulse_train.results import TrainResult
from pulse_train.training.global_batch import BatchSource, GlobalBatch, score
from pulse_train.training.schedule import learning_rate
from pulse_train.training.trainer import Trainer


def train_loop(trainer: Trainer, data: BatchSource, monitor: StopMonitor) -> TrainResult:
    """Take the steps that are left, then validate, save, test and export."""
    config, progress, total = trainer.config, trainer.progress, data.total_steps
    reporter = NullReporter()
    with trainer.world.together():
        if trainer.world.rank == 0:
            reporter = Reporter(config, trainer.directory, trainer.world.size, progress, total)

    def due(interval: int) -> bool:
        return bool(interval) and progress.iteration % interval == 0

    with monitor.during_training(), closing(reporter), closing(data.steps(progress)) as steps:
        if progress.iteration == 0 and data.validates_first:
            _evaluate(trainer, data, "validation", 0, reporter)
        while progress.iteration < total:
            started = time.perf_counter()
            batch = next(steps, None)
            if batch is None:
                reporter.print(f"The training data ran out after step {progress.iteration}.")
                break
            metrics, stops = _step(trainer, batch, total, monitor)
            reporter.step(metrics | _speed(trainer, batch, time.perf_counter() - started))
            if progress.iteration == total:
                break
            if due(config.eval_interval):
                _evaluate(trainer, data, "validation", progress.iteration, reporter)
            if due(config.exit_interval):
                stops.append(StopReason.EXIT_INTERVAL)
            best = config.load_best_model_at_end and progress.improved
            if stops or best or due(config.save_interval):
                trainer.save()
            if stops:
                reason = max(stops).name
                reporter.end("stopped", reason)
                reporter.print(
                    f"Stopped after step {progress.iteration} ({reason}). The same command resumes."
                )
                return TrainResult(progress.iteration, finished=False, model=None)
        _evaluate(trainer, data, "validation", progress.iteration, reporter)
        trainer.save()
        iteration = trainer.load_final_weights()
        # The test comes first, so that the model card has its scores.
        _evaluate(trainer, data, "test", iteration, reporter)
        model = trainer.export(iteration)
        reporter.end("finished")
        if model:
            reporter.print(f"The model of step {iteration} is in {model}")
        return TrainResult(progress.iteration, finished=True, model=model)


def _step(
    trainer: Trainer, batch: GlobalBatch, total: int, monitor: StopMonitor
) -> tuple[dict[str, Any], list[StopReason]]:
    """Take one step. Returns its metrics, and the reasons that any rank has to stop."""
    progress, scale = trainer.progress, trainer.engine.loss_scale
    lr = learning_rate(trainer.config, progress.iteration + 1, total)
    norm = trainer.engine.step(batch.forward_steps, lr)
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


def _speed(trainer: Trainer, batch: GlobalBatch, seconds: float) -> dict[str, float]:
    """Return the speed metrics. `tflops` is for one rank, and does not count recomputation."""
    flops = 3 * batch.forward_flops / seconds / trainer.world.size
    peak = peak_flops(trainer.world.device) if trainer.config.precision != "fp32" else None
    speed = {"step_time_s": seconds, "tflops": flops / 1e12}
    return speed | {"mfu": flops / peak} if peak else speed


def _evaluate(
    trainer: Trainer, data: BatchSource, split: str, iteration: int, reporter: NullReporter
) -> None:
    progress = trainer.progress
    if split == "validation" and progress.validated == iteration:
        return
    scores = []
    for name, batches in data.held_out(split):
        if result := score(name, batches, trainer.engine.score, trainer.setup.mesh):
            reporter.score(split, iteration, result)
            scores.append(result)
    if split == "validation" and scores:
        progress.validated, progress.validation_loss = iteration, scores[0].loss
