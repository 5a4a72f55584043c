"""The options for early stopping."""

from dataclasses import dataclass

from pulse_train.config.options import Options


@dataclass(kw_only=True)
class StoppingOptions(Options):
    """early stopping"""
