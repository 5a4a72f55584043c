"""How far a run has come."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pulse_train.results import LOSS, Score


@dataclass
class Progress:
    """The step, the position in the data, and the validation so far. A checkpoint stores it."""

    iteration: int = 0
    #: The state of the source of examples: where in the data the next step starts.
    epoch: int = 0
    offset: int = 0
    #: What all steps so far have trained on.
    samples: int = 0
    tokens: int = 0
    #: What chooses the best step: the lowest `loss`, or the highest of a reward that is named so.
    metric: str = LOSS
    #: The last validation's iteration, and the metric's value on the first set.
    validated: int | None = None
    validation_value: float | None = None
    #: The checkpoint with the best value.
    best: int | None = None
    best_value: float | None = None
    validations_since_best: int = 0
    #: The value before the first step.
    start_value: float | None = None
    #: The rows that a Megatron script's validations have taken. Earlier releases did not store it.
    validation_samples: int | None = 0
    #: For the model card: each validation set's score before the first step, and its newest.
    scores: list[dict[str, Any]] = field(default_factory=list)

    @property
    def improved(self) -> bool:
        """Whether the current step has been validated, and is better than every checkpoint."""
        if not self.iteration or self.validated != self.iteration or self.validation_value is None:
            return False
        best = math.inf if self.best_value is None else self.badness(self.best_value)
        return self.badness(self.validation_value) < best

    @property
    def start_was_better(self) -> bool:
        """Whether the current step has been validated, and is worse than the starting model."""
        if self.validated != self.iteration or self.validation_value is None:
            return False
        if self.start_value is None:
            return False
        return self.badness(self.start_value) < self.badness(self.validation_value)

    def badness(self, value: float) -> float:
        """Sorting by this puts the best value of the metric first."""
        return value if self.metric == LOSS else -value

    def record_validation(self, value: float | None, scores: Sequence[Score] = ()) -> None:
        """Note the current step's `value` of the metric, if it has one, and all its `scores`."""
        self.validated, self.validation_value = self.iteration, value
        at_start = [line for line in self.scores if line["iteration"] == 0 and self.iteration]
        self.scores = at_start + [{"iteration": self.iteration} | s.as_line() for s in scores]
        if self.iteration:
            self.validations_since_best = 0 if self.improved else self.validations_since_best + 1
        else:
            self.start_value = value

    def forget_best(self) -> None:
        self.best, self.best_value, self.validations_since_best = None, None, 0

    def forget_validation(self) -> None:
        """Forget all validation scores, because those to come cannot be compared with them."""
        self.forget_best()
        self.validation_value, self.start_value, self.scores = None, None, []

    def out_of_patience(self, patience: int | None) -> bool:
        """Whether `--early-stopping-patience` ends the run here."""
        return patience is not None and self.validations_since_best >= patience
