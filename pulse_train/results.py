"""What the Python API returns."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pulse_train.record_scores import Comparison, RecordScore


@dataclass(frozen=True)
class Score:
    """A model's mean loss on a set: over its supervised tokens, or else over its examples."""

    name: str
    loss: float
    samples: int
    supervised_tokens: int
    #: If the loss is a mean over examples, their number.
    examples: int | None = None
    #: A preference objective's metrics, such as `reward_accuracy`.
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    #: Whether the data gives some tokens a weight.
    weighted: bool = False
    #: With `worst`: the records with the highest loss.
    worst: list[RecordScore] = field(default_factory=list, hash=False)
    #: With `compare_with`: how the other model does on this set.
    comparison: Comparison | None = field(default=None, hash=False)

    @property
    def perplexity(self) -> float:
        """`exp(loss)`. It is NaN for a mean over examples or a weighted mean, which have none."""
        if self.examples is not None or self.weighted:
            return math.nan
        return math.inf if self.loss > 700 else math.exp(self.loss)

    def as_line(self) -> dict[str, Any]:
        """The score as it stands in `eval.jsonl`."""
        line = {key: getattr(self, key) for key in ("name", "loss", "samples", "supervised_tokens")}
        if self.examples is None:
            return line | {"perplexity": None if self.weighted else self.perplexity}
        return line | {"perplexity": None, "examples": self.examples} | self.metrics


@dataclass(frozen=True)
class TrainResult:
    """How a call of `train` ended."""

    #: The last step that has been taken.
    iteration: int
    #: False after a planned stop or a signal. The same call then resumes the run.
    finished: bool
    #: The exported Hugging Face folder, once the run has finished.
    model: Path | None
    #: The metrics of each step and each score of the whole run, in order. `split` tells which.
    history: list[dict[str, Any]] = field(default_factory=list, compare=False, repr=False)
