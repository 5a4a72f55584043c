"""The loss of a model on held-out data."""

from collections.abc import Callable, Iterable
from typing import Any

from pulse_train.parallel.grid import Grid
from pulse_train.results import Score
from pulse_train.training.work import Work


def score(name: str, works: Iterable[Work], run: Callable[[Any], None], grid: Grid) -> Score | None:
    """`run` each work's jobs, and take the mean loss over all ranks. Nothing, if there is none."""
    loss = weight = 0.0
    samples = labels = 0
    for work in works:
        run(work.jobs)
        totals = work.settle(grid)
        loss, weight = loss + totals.loss_sum, weight + totals.weight
        samples, labels = samples + work.samples, labels + work.supervised_tokens
    return Score(name, loss / weight, samples, labels) if weight else None
