"""Rank 0 reports each step and score: to the console, the run directory and the trackers."""

from dataclasses import asdict
from typing import Any

from pulse_train.config.runs import TrainConfig
from pulse_train.results import Score
from pulse_train.training.console import Console
from pulse_train.training.directory import RunDirectory
from pulse_train.training.work import Progress


class Silent:
    """What the other ranks have in its place."""

    def step(self, metrics: dict[str, Any]) -> None: ...

    def score(self, split: str, iteration: int, score: Score) -> None: ...

    def say(self, text: str) -> None: ...

    def end(self, status: str, reason: str | None = None) -> None: ...

    def close(self) -> None: ...


class Reporter(Silent):
    def __init__(
        self,
        config: TrainConfig,
        directory: RunDirectory,
        ranks: int,
        progress: Progress,
        total: int,
    ) -> None:
        self._directory, self._progress = directory, progress
        self._console = Console(config, ranks, progress, total)

    def step(self, metrics: dict[str, Any]) -> None:
        self._directory.append("metrics.jsonl", metrics)
        self._console.step(metrics)

    def score(self, split: str, iteration: int, score: Score) -> None:
        line = {"iteration": iteration, **asdict(score), "perplexity": score.perplexity}
        self._directory.append("eval.jsonl", line | {"split": split})
        self._console.score(split, iteration, score)

    def say(self, text: str) -> None:
        self._console.say(text)

    def end(self, status: str, reason: str | None = None) -> None:
        self._console.close()
        self._directory.set_status(status, self._progress.iteration, reason)

    def close(self) -> None:
        self._console.close()
