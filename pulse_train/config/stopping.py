"""The options for early stopping."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from pulse_train.config.options import Options, option
from pulse_train.errors import UserError

if TYPE_CHECKING:
    from pulse_train.config.runs import TrainConfig


@dataclass(kw_only=True)
class StoppingOptions(Options):
    """early stopping"""

    early_stopping_patience: int | None = option(
        None,
        "finish after this many validations in a row with no new lowest loss, and export the best",
        minimum=1,
    )

    def check(self) -> None:
        super().check()
        if self.early_stopping_patience is None:
            return
        config = cast("TrainConfig", self)
        if 0 in (config.eval_interval, config.eval_iters):
            given = "--eval-iters" if config.eval_interval else "--eval-interval"
            raise UserError(
                f"--early-stopping-patience needs validations during training, and {given} 0 "
                "turns them off. Raise that, or leave one of the two out."
            )
        config.load_best_model_at_end = True

    def patience_warning(self, steps: int) -> list[str]:
        """Warn if the patience cannot run out before the last of `steps`."""
        patience, interval = self.early_stopping_patience, cast("TrainConfig", self).eval_interval
        # The first validation after a step is the best so far, whatever its loss.
        if patience is None or (patience + 1) * interval < steps:
            return []
        return [
            f"WARNING: --early-stopping-patience {patience} cannot stop a run of {steps} steps "
            f"that validates every {interval}. Lower --eval-interval."
        ]
