"""The host memory that a rank's whole process takes: its tensors, and everything else."""

import math
from dataclasses import replace
from typing import NamedTuple

import psutil

from pulse_train.config.resolved import ResolvedCheckpoints, ResolvedValidation
from pulse_train.data.dataset.sampler import StepSampler
from pulse_train.distributed.host_memory import free_host_memory
from pulse_train.planning.estimator.job import Candidate, Job
from pulse_train.planning.estimator.memory import Memory, peak_memory
from pulse_train.planning.estimator.work import Workload
from pulse_train.planning.estimator.zero import save_copy

#: On a CPU, the allocator holds this many times the tensors' peak, since it keeps what is freed.
_FRAGMENTATION = 1.1
#: The bytes that the engine, the kernels and the export add, whatever the model.
_STILL_TO_LOAD = 100 << 20


class ProcessMemory(NamedTuple):
    """The host memory of one rank."""

    #: The bytes without which the run fails.
    needed: float
    #: The bytes of the copy for async checkpoints, if the run will make one.
    save_copy: float

    @property
    def peak(self) -> float:
        return self.needed + self.save_copy


def process_memory(
    job: Job, candidate: Candidate, tensors: Memory, saves_in_background: bool, local_ranks: int
) -> ProcessMemory:
    """Add the estimates to what the process holds now. Call this before the model is built."""
    held = psutil.Process().memory_info().rss
    coming = _STILL_TO_LOAD + tensors.host
    if job.device == "cpu":
        coming += _FRAGMENTATION * tensors.total
    layout = candidate.layout
    stages = job.sizes.stages(layout.tensor, layout.pipeline, layout.expert)
    copy = max(save_copy(job, candidate, stage) for stage in stages)
    # A run waits for its saves if their copy would take over half of the memory that is left.
    has_room = 2 * copy <= free_host_memory() / local_ranks - coming
    return ProcessMemory(held + coming, copy if saves_in_background and has_room else 0)


def tensors_with_data(job: Job, candidate: Candidate, sampler: StepSampler, noisy: bool) -> Memory:
    """The peak in the largest micro-batch of the first steps, which may be far from full.

    With `noisy` dropout or embeddings, samples share no prefix.
    """
    shares = job.share_prefixes and job.model.spec.shares_prefixes(job.seq_length) and not noisy
    tokens = Workload(job, sampler, shares, partial=False).most_tokens(candidate)
    filled = min(tokens / job.tokens(candidate), 1) if tokens else 1
    return peak_memory(replace(job, seq_length=math.ceil(filled * job.seq_length)), candidate)


def saves_in_background(
    checkpoints: ResolvedCheckpoints, validation: ResolvedValidation, taken: int, steps: int
) -> bool:
    """Whether a checkpoint may be due after step `taken` and before the last of `steps`."""

    def is_due(interval: int) -> bool:
        return bool(interval) and (taken // interval + 1) * interval < steps

    if not (checkpoints.save and checkpoints.async_save):
        return False
    keeps_best = checkpoints.load_best_model_at_end and is_due(validation.eval_interval)
    return is_due(checkpoints.save_interval) or keeps_best
