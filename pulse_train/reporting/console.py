"""Progress on standard output: a bar on a terminal or in a notebook, else Megatron's log line."""

import math
import sys
from statistics import fmean
from typing import Any

from tqdm import tqdm

from pulse_train.checkpoint.progress import Progress
from pulse_train.config.runs import TrainConfig
from pulse_train.data.dataset.batch_sizes import BatchSizes
from pulse_train.launch.environment import in_notebook
from pulse_train.printing import visible
from pulse_train.results import Score

_REWARDS = ("reward_accuracy", "reward_margin")
_IMBALANCE = "expert_imbalance"


class Console:
    def __init__(self, config: TrainConfig, ranks: int, progress: Progress, total: int) -> None:
        self._config, self._ranks, self._progress, self._total = config, ranks, progress, total
        self._pending: list[dict[str, Any]] = []
        self._bar = None
        if sys.stdout.isatty() or in_notebook():
            self._bar = tqdm(
                total=total,
                initial=progress.iteration,
                unit="step",
                file=sys.stdout,
                dynamic_ncols=True,
            )

    def step(self, metrics: dict[str, Any]) -> None:
        if self._bar is not None:
            rate = metrics["supervised_tokens"] / metrics["step_time_s"]
            text = f"loss {metrics['loss']:.4f}, {rate:,.0f} supervised tokens/s"
            if _IMBALANCE in metrics:
                text += f", expert imbalance {max(metrics[_IMBALANCE].values()):.2f}"
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update()
            return
        self._pending.append(metrics)
        if (
            metrics["iteration"] % self._config.log_interval == 0
            or metrics["iteration"] == self._total
        ):
            self.print(self._line())
            self._pending.clear()

    def score(self, split: str, iteration: int, score: Score) -> None:
        which = "" if score.name == split else f" ({score.name})"
        fields = [f"lm loss PPL: {score.perplexity:.6E}"] * (not math.isnan(score.perplexity))
        fields += [f"{key.replace('_', ' ')}: {value:.4f}" for key, value in score.metrics.items()]
        self.print(
            f" {split} loss{which} at iteration {iteration} | lm loss value: {score.loss:.6E} |"
            + "".join(f" {field} |" for field in fields)
        )

    def print(self, text: str) -> None:
        tqdm.write(visible(text), file=sys.stdout)
        sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _line(self) -> str:
        """Megatron's log line, with means over the steps since the previous line."""
        steps, last = self._pending, self._pending[-1]

        def mean(key: str) -> float:
            return fmean(step[key] for step in steps)

        seconds = mean("step_time_s")
        norm = float("nan") if last["grad_norm"] is None else last["grad_norm"]
        sizes = BatchSizes(self._config.global_batch_size, self._config.rampup_batch_size)
        worst = [max(step[_IMBALANCE].values()) for step in steps if _IMBALANCE in step]
        fields = [
            f"iteration {last['iteration']}/{self._total}",
            f"consumed samples: {self._progress.samples}",
            f"consumed tokens: {self._progress.tokens}",
            f"elapsed time per iteration (ms): {1000 * seconds:.1f}",
            f"learning rate: {last['lr']:.3E}",
            f"global batch size: {sizes.of_step(last['iteration'])}",
            f"lm loss: {mean('loss'):.6E}",
            *([f"loss scale: {last['loss_scale']:.1f}"] if "loss_scale" in last else []),
            f"grad norm: {norm:.3f}",
            f"number of skipped iterations: {sum(step['grad_norm'] is None for step in steps)}",
            f"samples per second: {mean('samples') / seconds:.3f}",
            f"tokens per gpu per second (tgs): {mean('tokens') / seconds / self._ranks:.3f}",
            f"TFLOPs: {mean('tflops'):.2f}",
            *([f"MFU: {mean('mfu'):.1%}"] if "mfu" in last else []),
            *([f"aux loss: {mean('aux_loss'):.6E}"] if "aux_loss" in last else []),
            *([f"expert imbalance: {fmean(worst):.2f}"] if worst else []),
            *(f"{key.replace('_', ' ')}: {mean(key):.4f}" for key in _REWARDS if key in last),
        ]
        return "".join(f" {field} |" for field in fields)
