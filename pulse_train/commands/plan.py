"""`pulse-train plan`."""

import json
import math
import sys
from collections.abc import Iterator

from pulse_train.config.options import flag
from pulse_train.config.plan import PlanConfig
from pulse_train.errors import UserError
from pulse_train.estimator.job import Job
from pulse_train.estimator.ranking import GIB, host_room, leanest, need, ranked, room
from pulse_train.estimator.search import Estimate, estimates, job_of
from pulse_train.model.config import DTYPES
from pulse_train.model.tensors import tensor_specs
from pulse_train.printing import show

_UNITS = {"GiB": GIB, "MiB": 1 << 20}


def plan(config: PlanConfig) -> None:
    job = job_of(config)
    everything = estimates(job, config)
    fitting: dict[object, Estimate] = {}
    for estimate in ranked(everything, config):
        fitting.setdefault(estimate.candidate.layout, estimate)
    if not fitting:
        raise UserError(_why_nothing_fits(job, config, leanest(everything, config)))
    for name in ("deepspeed_config", "adapter", "tokenizer" if config.model else None):
        if name and getattr(config, name):
            print(f"The estimates take no account of {flag(name)}.", file=sys.stderr)
    best = list(fitting.values())[: config.top]
    if config.json:
        for estimate in best:
            print(json.dumps(_record(job, config, estimate)))
        return
    unit = "GiB" if best[0].memory.total >= GIB else "MiB"
    show(_heading(job, config, unit))
    for place, estimate in enumerate(best, 1):
        print(f"\n{_paragraph(job, config, estimate, place, best[0].seconds, _UNITS[unit])}")
    for remark in _remarks(config, best[0]):
        print(f"\n{remark}")


def _why_nothing_fits(job: Job, config: PlanConfig, least: Estimate) -> str:
    limits, needs = f"{room(config) / GIB:.1f} GiB", f"{need(least, config) / GIB:.1f} GiB"
    if config.host_memory is not None:
        limits += f", and {host_room(config) / GIB:.1f} on its host,"
        needs += f", and {least.memory.host / GIB:.1f} on its host"
    lora = "--quantize nf4" if config.lora_rank else "--lora-rank 16"
    return (
        f"No layout fits in the {limits} that a rank has for tensors. The leanest needs {needs}:\n"
        f"  {_flags(job, config, least)}\nTry more {_ranks(config)}"
        f"{'' if job.model.quantization else f', {lora}'} or a smaller --seq-length."
    )


def _ranks(config: PlanConfig) -> str:
    return "GPUs" if config.device == "cuda" else "processes"


def _flags(job: Job, config: PlanConfig, estimate: Estimate) -> str:
    """The flags for `train`. They include the global batch size, whose default differs there."""
    words = [estimate.candidate.flags(), f"--global-batch-size {job.global_batch_size}"]
    if 1 < config.gpus <= config.gpus_per_node:
        words.append(f"--nproc {config.gpus}")
    return " ".join(words)


def _remarks(config: PlanConfig, best: Estimate) -> Iterator[str]:
    if config.gpus > config.gpus_per_node:
        hosts = math.ceil(config.gpus / config.gpus_per_node)
        yield f"Start {config.gpus} processes on {hosts} hosts, with srun or a hostfile."
    if best.memory.host and config.device == "cuda":
        size = best.memory.host * min(config.gpus, config.gpus_per_node) / GIB
        lora = "" if config.lora_rank else " --lora-rank 16 needs far less."
        check = " Check that it has the RAM." * (config.host_memory is None)
        yield f"Layout 1 offloads {size:.1f} GiB to a host.{check}{lora}"


def _record(job: Job, config: PlanConfig, estimate: Estimate) -> dict[str, object]:
    memory = estimate.memory._asdict() | {"total": estimate.memory.total}
    sent = estimate.traffic._asdict()
    if estimate.candidate.layout.expert == 1:
        del sent["expert"]
    return {
        "flags": _flags(job, config, estimate),
        "memory": {part: round(size) for part, size in memory.items()},
        "traffic": {axis: round(size) for axis, size in sent.items()},
        "bubble": estimate.bubble,
        "step_time_s": estimate.seconds,
    }


def _heading(job: Job, config: PlanConfig, unit: str) -> str:
    sizes = [(math.prod(t.shape), t.trained) for t in tensor_specs(job.model).values()]
    trained = sum(size for size, trains in sizes if trains)
    precision = next(name for name, dtype in DTYPES.items() if dtype == job.model.dtype)
    return (
        f"{job.model.spec.model_type} in {precision}; parameters: {trained:,} trainable of "
        f"{sum(size for size, _ in sizes):,}\n"
        f"A step: {job.global_batch_size} x {job.seq_length} tokens; "
        f"{_ranks(config)}: {config.gpus} x {config.gpu_memory:g} GiB, "
        f"of which {room(config) / GIB:.1f} for tensors.\n"
        f"All figures are estimates for the busiest rank, with sizes in {unit}."
    )


def _paragraph(
    job: Job, config: PlanConfig, estimate: Estimate, place: int, fastest: float, unit: int
) -> str:
    layout, memory = estimate.candidate.layout, estimate.memory
    verdict = "recommended" if place == 1 else f"{estimate.seconds / fastest:.2f} times as long"
    parts = [f"{name} {size / unit:.1f}" for name, size in memory._asdict().items()][:-1]
    host = f"; {memory.host / unit:.1f} in host memory" if memory.host else ""
    sent = [
        f"{axis} {size / unit:.1f}" for axis, size in estimate.traffic._asdict().items() if size
    ]
    experts = f"experts over {layout.expert}, " * (layout.expert > 1)
    return (
        f"{place}. tensor {layout.tensor} x pipeline {layout.pipeline} x data {layout.data}, "
        f"{experts}ZeRO {layout.zero} ({verdict})\n"
        f"   {_flags(job, config, estimate)}\n"
        f"   memory {memory.total / unit:.1f} = {' + '.join(parts)}{host}\n"
        f"   bubble {estimate.bubble:.0%}; sent in a step: {', '.join(sent) or 'nothing'}"
    )
