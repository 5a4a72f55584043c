"""How far a run has come."""

from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass
class Progress:
    """The step, the position in the data, and the validation so far. A checkpoint stores it."""

    iteration: int = 0
    epoch: int = 0
    offset: int = 0
    samples: int = 0
    tokens: int = 0
    #: The last validation's iteration, and its loss on the first set.
    validated: int | None = None
    validation_loss: float | None = None
    #: The checkpoint with the lowest validation loss.
    best: int | None = None
    best_loss: float | None = None
    validations_since_best: int = 0

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self:
        count = manifest.get("validations_since_best", 0)
        return cls(**manifest["progress"], validations_since_best=count)

    def manifest_entries(self) -> dict[str, Any]:
        """Released readers of version 1 fail on a new key in `progress`, but not beside it."""
        progress = asdict(self)
        count = progress.pop("validations_since_best")
        return {"progress": progress, "validations_since_best": count}

    @property
    def improved(self) -> bool:
        """Whether the current step has been validated, and is better than every checkpoint."""
        if not self.iteration or self.validated != self.iteration or self.validation_loss is None:
            return False
        return self.validation_loss < (float("inf") if self.best_loss is None else self.best_loss)

    def record_validation(self, loss: float) -> None:
        self.validated, self.validation_loss = self.iteration, loss
        if self.iteration:
            self.validations_since_best = 0 if self.improved else self.validations_since_best + 1

    def forget_best(self) -> None:
        self.best, self.best_loss, self.validations_since_best = None, None, 0

    def out_of_patience(self, patience: int | None) -> bool:
        """Whether `--early-stopping-patience` ends the run here."""
        return patience is not None and self.validations_since_best >= patience
