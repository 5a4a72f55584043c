"""The longest sequence that fits a cluster."""

from dataclasses import replace

from pulse_train.config.commands import PlanConfig
from pulse_train.config.options import amended, explicit
from pulse_train.planning.estimator.job import Job
from pulse_train.planning.estimator.ranking import fits
from pulse_train.planning.estimator.search import estimate_of, estimates

#: Each length that is tried is a multiple of this.
SHORTEST = 128
#: No length as large as this is tried.
_BEYOND = 1 << 26
#: The search ends once it is this close to the longest, as a share of it.
_PRECISION = 1 / 64


def longest(job: Job, cluster: PlanConfig) -> int | None:
    """The longest --seq-length at which some candidate fits, or None if none does at any."""
    cluster = amended(cluster, micro_batch_size=explicit(cluster).get("micro_batch_size", 1))
    # At this length, every context size is a candidate.
    fitting = [each.candidate for each in estimates(replace(job, seq_length=_BEYOND), cluster)]
    low, high = 0, _BEYOND
    while high - low > max(SHORTEST, low * _PRECISION):
        # Double the length until one fails, and then bisect.
        length = (low + high) // 2 if high < _BEYOND else max(2 * low, SHORTEST)
        trial = replace(job, seq_length=length)
        # What fails at one length fails at any longer one, so it is not tried again.
        found = [each for each in fitting if fits(estimate_of(trial, each, cluster), cluster)]
        if found:
            low, fitting = length, found
        else:
            high = length
    return low or None
