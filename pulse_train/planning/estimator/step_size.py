"""Whether a step is large enough to keep its GPUs busy."""

from dataclasses import replace
from typing import NamedTuple

from pulse_train.config.commands import PlanConfig
from pulse_train.config.options import amended
from pulse_train.planning.estimator.job import Job
from pulse_train.planning.estimator.ranking import ranked
from pulse_train.planning.estimator.search import Estimate, estimates

#: A step is too small if larger ones would save more than this share of the run's time.
_TOO_MUCH = 0.25
#: Steps this many times as large are tried.
_FACTORS = (2, 4, 8, 16, 32)
#: The advice is the smallest of them that takes at most this many times as long as the fastest.
_NEAR_ENOUGH = 1.15


class LargerStep(NamedTuple):
    """A batch size to advise."""

    global_batch_size: int
    #: The time that the same data then takes, as a share of the time with the present step.
    time: float


def larger_step(job: Job, present: Estimate, cluster: PlanConfig) -> LargerStep | None:
    """Advise a step size, if the ranks spend much of the `present` step exchanging or waiting."""
    if cluster.gpus == 1:
        return None
    # Another context size would be other advice.
    cluster = amended(cluster, context_parallel_size=present.candidate.layout.context)
    steps = []
    for factor in _FACTORS:
        size = factor * job.global_batch_size
        found = estimates(replace(job, global_batch_size=size), cluster)
        fitting = ranked(found, cluster)
        if fitting:
            steps.append(LargerStep(size, fitting[0].seconds / factor / present.seconds))
    least = min((step.time for step in steps), default=1)
    if least > 1 - _TOO_MUCH:
        return None
    return next(step for step in steps if step.time <= _NEAR_ENOUGH * least)
