"""The options that end a run before its last step."""

from dataclasses import dataclass

from pulse_train.config.options import Options, option


@dataclass(kw_only=True)
class StoppingOptions(Options):
    """stopping"""

    exit_interval: int = option(0, "save and stop at each multiple of this step", minimum=0)
    exit_duration_in_mins: float | None = option(
        None, "a time limit: save and stop after this many minutes", above=0
    )
    early_stopping_patience: int | None = option(
        None,
        "early stopping: finish after this many validations in a row with no new lowest loss, and "
        "export the best",
        minimum=1,
    )
