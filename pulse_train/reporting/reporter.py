"""Rank 0 reports each step and score: to the console, run directory, trackers and callbacks."""

import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pulse_train.checkpoint.progress import Progress
from pulse_train.config.resolved import ResolvedConfig
from pulse_train.reporting.console import Console
from pulse_train.reporting.samples_log import SAMPLES, SampleReply
from pulse_train.reporting.trackers.plot import Plot
from pulse_train.reporting.trackers.tracker import Tracker, chosen_services, open_service
from pulse_train.results import Score
from pulse_train.run.directory import RunDirectory, finite


class NullReporter:
    """The reporter of every rank except rank 0. It does nothing."""

    def step(self, metrics: dict[str, Any]) -> None: ...

    def score(self, split: str, iteration: int, score: Score) -> None: ...

    def samples(self, iteration: int, replies: list[SampleReply]) -> None: ...

    def print(self, text: str) -> None: ...

    def end(self, status: str, reason: str | None = None) -> None: ...

    def close(self) -> None: ...


class Reporter(NullReporter):
    """The reporter of rank 0. A tracker that fails is dropped with a warning."""

    def __init__(
        self,
        config: ResolvedConfig,
        directory: RunDirectory,
        ranks: int,
        progress: Progress,
        total: int,
        notify: Callable[[dict[str, Any]], object],
    ) -> None:
        """`notify` gets each entry of the run's history as it comes about."""
        self._notify = notify
        self._directory, self._progress, self._ended = directory, progress, False
        self._trackers: dict[str, Tracker] = {
            name: open_service(name, config, directory, progress)
            for name in chosen_services(config.reports)
        }
        if config.checkpoints.save is not None:
            title = config.reports.run_name or directory.path.resolve().name
            self._trackers = {"the plot": Plot(directory.path, title), **self._trackers}
        self._console = Console(config.reports, config.data, ranks, progress, total)

    def step(self, metrics: dict[str, Any]) -> None:
        self._directory.append("metrics.jsonl", metrics)
        with _stop_on_broken_pipe():
            self._console.step(metrics)
        rate = {"tokens_per_s": metrics["tokens"] / metrics["step_time_s"]}
        self._track("train", metrics | rate)
        self._notify({"split": "train"} | finite(metrics))

    def score(self, split: str, iteration: int, score: Score) -> None:
        line = {"iteration": iteration, **score.as_line()}
        self._directory.append("eval.jsonl", line | {"split": split})
        with _stop_on_broken_pipe():
            self._console.score(split, iteration, score)
        series = split if score.name == split else f"{split}/{score.name}"
        numbers = {key: line[key] for key in ("iteration", "loss", "perplexity", *score.metrics)}
        numbers["rewards"] = {
            name: reward["metrics"]
            | reward["pass_at"]
            | {key: reward[key] for key in ("mean", "standard_error", "failed")}
            for name, reward in line.get("rewards", {}).items()
        }
        self._track(series, numbers)
        self._notify({"split": split} | finite(line))

    def samples(self, iteration: int, replies: list[SampleReply]) -> None:
        for reply in replies:
            self._directory.append(SAMPLES, {"iteration": iteration, **reply._asdict()})
        texts = [reply.as_text() for reply in replies]
        self.print("\n".join([f"replies at iteration {iteration}:", *texts]))
        self._each_tracker(lambda tracker: tracker.log_replies(iteration, replies))

    def print(self, text: str) -> None:
        with _stop_on_broken_pipe():
            self._console.print(text)

    def end(self, status: str, reason: str | None = None) -> None:
        self._console.close()
        self._directory.set_status(status, self._progress.iteration, reason)
        self._ended = True

    def close(self) -> None:
        self._console.close()
        self._each_tracker(lambda tracker: tracker.close(failed=not self._ended))

    def _track(self, series: str, line: dict[str, Any]) -> None:
        values = dict(_flat_numbers(line))
        iteration = int(values.pop("iteration"))
        self._each_tracker(lambda tracker: tracker.log(series, iteration, values))

    def _each_tracker(self, call: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                call(tracker)
            except Exception as error:  # A broken tracker must not stop the run.
                del self._trackers[name]
                self.print(f"WARNING: Reporting to {name} has failed, and ends here: {error}")


def _flat_numbers(line: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in line.items():
        if isinstance(value, dict):
            yield from _flat_numbers(value, f"{prefix}{name}/")
        elif value is not None and math.isfinite(value):
            yield prefix + name, value


@contextmanager
def _stop_on_broken_pipe() -> Iterator[None]:
    """When the output closes, as with a lost ssh connection, ask the run to save and stop."""
    try:
        yield
    except BrokenPipeError:
        if not callable(signal.getsignal(signal.SIGTERM)):
            raise
        with open(os.devnull, "w") as devnull:
            os.dup2(devnull.fileno(), sys.stdout.fileno())
        signal.raise_signal(signal.SIGTERM)
