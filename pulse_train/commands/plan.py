"""`pulse-train plan`."""

import json
import math
import sys

from pulse_train.config.options import explicit, flag
from pulse_train.config.plan import PlanConfig
from pulse_train.errors import UserError
from pulse_train.model.llama import tensors_of
from pulse_train.model.weights import DTYPES
from pulse_train.planning.job import Job
from pulse_train.planning.search import Estimate, estimates, job_of

_GIB = 1 << 30
#: Tensors get this share of a GPU, less this much: the rest is for fragments, CUDA and NCCL.
_USABLE, _RESERVED = 0.9, _GIB
_NOT_READ = ("deepspeed_config", "tokenizer")


def plan(config: PlanConfig) -> None:
    job = job_of(config)
    everything = estimates(job, config)
    room = max(_USABLE * config.gpu_memory * _GIB - _RESERVED * (config.device == "cuda"), 0)
    fitting: dict[object, Estimate] = {}
    for estimate in everything:
        if estimate.memory.total <= room:
            fitting.setdefault(estimate.choice.layout, estimate)
    if not fitting:
        leanest = min(everything, key=lambda estimate: estimate.memory.total)
        lora = "--quantize nf4" if config.lora_rank else "--lora-rank 16"
        raise UserError(
            f"No layout fits in the {room / _GIB:.1f} GiB that a GPU has for tensors. The leanest "
            f"needs {leanest.memory.total / _GIB:.1f} GiB:\n  {_flags(job, leanest)}\nTry more "
            f"GPUs{'' if job.blueprint.quantization else f', {lora}'} or a smaller --seq-length."
        )
    for name in _NOT_READ:
        if name in explicit(config):
            print(f"The estimates take no account of {flag(name)}.", file=sys.stderr)
    best = list(fitting.values())[: config.top]
    if config.json:
        for estimate in best:
            print(json.dumps(_record(job, estimate)))
        return
    print(_heading(job, config, room))
    for place, estimate in enumerate(best, 1):
        print(f"\n{_paragraph(job, estimate, place, best[0].seconds)}")


def _flags(job: Job, estimate: Estimate) -> str:
    """The global batch size is among them, as the plan's default is not that of `train`."""
    switches = map(flag, estimate.choice.switches())
    batch = f"--global-batch-size {job.global_batch_size}"
    return " ".join([estimate.choice.layout.flags(), *switches, batch])


def _record(job: Job, estimate: Estimate) -> dict[str, object]:
    memory = estimate.memory._asdict() | {"total": estimate.memory.total}
    return {
        "flags": _flags(job, estimate),
        "memory": {part: round(size) for part, size in memory.items()},
        "traffic": {axis: round(size) for axis, size in estimate.traffic._asdict().items()},
        "bubble": estimate.bubble,
        "step_time_s": estimate.seconds,
    }


def _heading(job: Job, config: PlanConfig, room: float) -> str:
    sizes = [(math.prod(part.shape), trained) for part, trained in tensors_of(job.blueprint)]
    trained = sum(size for size, trains in sizes if trains)
    precision = next(name for name, dtype in DTYPES.items() if dtype == job.blueprint.dtype)
    return (
        f"{job.blueprint.architecture.family} in {precision}; parameters: {trained:,} trainable of "
        f"{sum(size for size, _ in sizes):,}\n"
        f"A step: {job.global_batch_size} x {job.seq_length} tokens, in micro-batches of "
        f"{job.micro_batch_size}. GPUs: {config.gpus} x {config.gpu_memory:g} GiB, of which "
        f"{room / _GIB:.1f} for tensors.\n"
        "All figures are estimates for the busiest rank, with sizes in GiB."
    )


def _paragraph(job: Job, estimate: Estimate, place: int, fastest: float) -> str:
    layout, memory = estimate.choice.layout, estimate.memory
    verdict = "recommended" if place == 1 else f"{estimate.seconds / fastest:.2f} times as long"
    parts = [f"{name} {size / _GIB:.1f}" for name, size in memory._asdict().items()][:-1]
    host = f"; {memory.host / _GIB:.1f} in host memory" if memory.host else ""
    sent = [
        f"{axis} {size / _GIB:.1f}" for axis, size in estimate.traffic._asdict().items() if size
    ]
    return (
        f"{place}. tensor {layout.tensor} x pipeline {layout.pipeline} x data {layout.data}, "
        f"ZeRO {layout.zero} ({verdict})\n"
        f"   {_flags(job, estimate)}\n"
        f"   memory {memory.total / _GIB:.1f} = {' + '.join(parts)}{host}\n"
        f"   bubble {estimate.bubble:.0%}; sent in a step: {', '.join(sent) or 'nothing'}"
    )
