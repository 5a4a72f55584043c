"""The training loop."""

import math
import time
from contextlib import closing
from typing import Any

from pulse_train.errors import TrainingError
from pulse_train.parallel.machine import peak_flops
from pulse_train.parallel.signals import Stop, StopWatch
from pulse_train.results import TrainResult
from pulse_train.training.reporter import Reporter, Silent
from pulse_train.training.run import Run
from pulse_train.training.schedule import learning_rate
from pulse_train.training.scoring import score
from pulse_train.training.work import Work, Workload


def train_loop(run: Run, workload: Workload, watch: StopWatch) -> TrainResult:
    """Take the steps that are left, then validate, save, export and test."""
    config, progress, total = run.config, run.progress, workload.total_steps
    reporter = Silent()
    with run.world.together():
        if run.world.rank == 0:
            reporter = Reporter(config, run.directory, run.world.size, progress, total)

    def due(interval: int) -> bool:
        return bool(interval) and progress.iteration % interval == 0

    with watch.during_training(), closing(reporter), closing(workload.steps(progress)) as steps:
        if progress.iteration == 0 and workload.validates_first:
            _evaluate(run, workload, "validation", 0, reporter)
        while progress.iteration < total:
            started = time.perf_counter()
            work = next(steps, None)
            if work is None:
                reporter.say(f"The training data ran out after step {progress.iteration}.")
                break
            metrics, stops = _step(run, work, total, watch)
            reporter.step(metrics | _speed(run, work, time.perf_counter() - started))
            if progress.iteration == total:
                break
            if due(config.eval_interval):
                _evaluate(run, workload, "validation", progress.iteration, reporter)
            if due(config.exit_interval):
                stops.append(Stop.EXIT_INTERVAL)
            best = config.load_best_model_at_end and progress.improved
            if stops or best or due(config.save_interval):
                run.save()
            if stops:
                reason = max(stops).name
                reporter.end("stopped", reason)
                reporter.say(
                    f"Stopped after step {progress.iteration} ({reason}). The same command resumes."
                )
                return TrainResult(progress.iteration, finished=False, model=None)
        _evaluate(run, workload, "validation", progress.iteration, reporter)
        run.save()
        model, iteration = run.export()
        _evaluate(run, workload, "test", iteration, reporter)
        reporter.end("finished")
        if model:
            reporter.say(f"The model of step {iteration} is in {model}")
        return TrainResult(progress.iteration, finished=True, model=model)


def _step(run: Run, work: Work, total: int, watch: StopWatch) -> tuple[dict[str, Any], list[Stop]]:
    """Take one step. Returns its metrics, and the reasons that any rank has to stop."""
    progress, scale = run.progress, run.engine.loss_scale
    lr = learning_rate(run.config, progress.iteration + 1, total)
    norm = run.engine.step(work.jobs, lr)
    reasons = watch.reasons()
    totals = work.settle(run.setup.grid, [stop in reasons for stop in Stop])
    loss = totals.loss_sum / totals.weight
    # In fp16 an overflow only lowers the loss scale, as long as there is one to lower.
    if not math.isfinite(loss) or (norm is None and (scale or 1) <= 1):
        what = "gradient" if math.isfinite(loss) else "loss"
        raise TrainingError(
            f"The {what} of step {progress.iteration + 1} is not finite, and nothing of that step "
            f"is saved. Check --lr and its samples: {', '.join(sorted(set(work.origins)))}"
        )
    progress.iteration += 1
    progress.epoch, progress.offset = work.position
    progress.samples += work.samples
    progress.tokens += work.tokens
    metrics: dict[str, Any] = {
        "iteration": progress.iteration,
        "loss": loss,
        "grad_norm": norm,
        "lr": lr,
    }
    for count in ("samples", "tokens", "supervised_tokens", "computed_tokens"):
        metrics[count] = getattr(work, count)
    if totals.balance is not None:
        metrics["aux_loss"] = totals.balance
    if scale is not None:
        metrics["loss_scale"] = scale
    if len(work.tally.names) > 1:
        metrics["source_loss"] = totals.by_source
    return metrics, [stop for stop in Stop if totals.extra[stop]]


def _speed(run: Run, work: Work, seconds: float) -> dict[str, float]:
    """`tflops` is for each rank, and counts what the model needs: no recomputation."""
    flops = 3 * work.forward_flops / seconds / run.world.size
    peak = peak_flops(run.world.device) if run.config.precision != "fp32" else None
    return {
        "step_time_s": seconds,
        "tflops": flops / 1e12,
        **({"mfu": flops / peak} if peak else {}),
    }


def _evaluate(run: Run, workload: Workload, split: str, iteration: int, reporter: Silent) -> None:
    progress = run.progress
    if split == "validation" and progress.validated == iteration:
        return
    scores = []
    for name, works in workload.held_out(split):
        if result := score(name, works, run.engine.score, run.setup.grid):
            reporter.score(split, iteration, result)
            scores.append(result)
    if split == "validation" and scores:
        progress.validated, progress.validation_loss = iteration, scores[0].loss
