"""The options for context length."""

from dataclasses import dataclass

from pulse_train.config.options import Options


@dataclass(kw_only=True)
class RopeOptions(Options):
    """context length"""
