"""The options that show what a model has learned."""

from dataclasses import dataclass

from pulse_train.config.options import Options


@dataclass(kw_only=True)
class SampleOptions(Options):
    """sample replies"""


@dataclass(kw_only=True)
class EvalReportOptions(Options):
    """the report"""
