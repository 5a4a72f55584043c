"""`pulse-train plan`."""

import json
import math
import sys
from collections.abc import Iterator

from pulse_train.config.options import flag
from pulse_train.config.plan import PlanConfig
from pulse_train.errors import UserError
from pulse_train.model.llama import tensors_of
from pulse_train.model.weights import DTYPES
from pulse_train.planning.job import Job
from pulse_train.planning.search import Estimate, estimates, job_of

_GIB = 1 << 30
_UNITS = {"GiB": _GIB, "MiB": 1 << 20}
#: Tensors get this share of a GPU, less this much: the rest is for fragments, CUDA and NCCL.
_USABLE, _RESERVED = 0.9, _GIB


def plan(config: PlanConfig) -> None:
    job = job_of(config)
    everything = estimates(job, config)
    room = max(_USABLE * config.gpu_memory * _GIB - _RESERVED * (config.device == "cuda"), 0)

    def need(estimate: Estimate) -> float:
        return estimate.memory.total + estimate.memory.host * (config.device == "cpu")

    fitting: dict[object, Estimate] = {}
    for estimate in everything:
        if need(estimate) <= room:
            fitting.setdefault(estimate.choice.layout, estimate)
    if not fitting:
        leanest = min(everything, key=need)
        lora = "--quantize nf4" if config.lora_rank else "--lora-rank 16"
        raise UserError(
            f"No layout fits in the {room / _GIB:.1f} GiB that a rank has for tensors. The leanest "
            f"needs {need(leanest) / _GIB:.1f} GiB:\n  {_flags(job, config, leanest)}\nTry more "
            f"{_ranks(config)}{'' if job.blueprint.quantization else f', {lora}'} or a smaller "
            "--seq-length."
        )
    for name in ("deepspeed_config", "adapter", "tokenizer" if config.model else None):
        if name and getattr(config, name):
            print(f"The estimates take no account of {flag(name)}.", file=sys.stderr)
    best = list(fitting.values())[: config.top]
    if config.json:
        for estimate in best:
            print(json.dumps(_record(job, config, estimate)))
        return
    unit = "GiB" if best[0].memory.total >= _GIB else "MiB"
    print(_heading(job, config, room, unit))
    for place, estimate in enumerate(best, 1):
        print(f"\n{_paragraph(job, config, estimate, place, best[0].seconds, _UNITS[unit])}")
    for remark in _remarks(config, best[0]):
        print(f"\n{remark}")


def _ranks(config: PlanConfig) -> str:
    return "GPUs" if config.device == "cuda" else "processes"


def _flags(job: Job, config: PlanConfig, estimate: Estimate) -> str:
    """The global batch size is among them, as the plan's default is not that of `train`."""
    words = [estimate.choice.layout.flags(), *map(flag, estimate.choice.switches())]
    words.append(f"--global-batch-size {job.global_batch_size}")
    if 1 < config.gpus <= config.gpus_per_node:
        words.append(f"--nproc {config.gpus}")
    return " ".join(words)


def _remarks(config: PlanConfig, best: Estimate) -> Iterator[str]:
    if config.gpus > config.gpus_per_node:
        hosts = math.ceil(config.gpus / config.gpus_per_node)
        yield f"Start {config.gpus} processes on {hosts} hosts, with srun or a hostfile."
    if best.memory.host and config.device == "cuda":
        size = best.memory.host * min(config.gpus, config.gpus_per_node) / _GIB
        lora = "" if config.lora_rank else " --lora-rank 16 needs far less."
        yield f"Layout 1 offloads {size:.1f} GiB to a host. Check that it has the RAM.{lora}"


def _record(job: Job, config: PlanConfig, estimate: Estimate) -> dict[str, object]:
    memory = estimate.memory._asdict() | {"total": estimate.memory.total}
    return {
        "flags": _flags(job, config, estimate),
        "memory": {part: round(size) for part, size in memory.items()},
        "traffic": {axis: round(size) for axis, size in estimate.traffic._asdict().items()},
        "bubble": estimate.bubble,
        "step_time_s": estimate.seconds,
    }


def _heading(job: Job, config: PlanConfig, room: float, unit: str) -> str:
    sizes = [(math.prod(part.shape), trained) for part, trained in tensors_of(job.blueprint)]
    trained = sum(size for size, trains in sizes if trains)
    precision = next(name for name, dtype in DTYPES.items() if dtype == job.blueprint.dtype)
    return (
        f"{job.blueprint.architecture.family} in {precision}; parameters: {trained:,} trainable of "
        f"{sum(size for size, _ in sizes):,}\n"
        f"A step: {job.global_batch_size} x {job.seq_length} tokens, in micro-batches of "
        f"{job.micro_batch_size}; {_ranks(config)}: {config.gpus} x {config.gpu_memory:g} GiB, "
        f"of which {room / _GIB:.1f} for tensors.\n"
        f"All figures are estimates for the busiest rank, with sizes in {unit}."
    )


def _paragraph(
    job: Job, config: PlanConfig, estimate: Estimate, place: int, fastest: float, unit: int
) -> str:
    layout, memory = estimate.choice.layout, estimate.memory
    verdict = "recommended" if place == 1 else f"{estimate.seconds / fastest:.2f} times as long"
    parts = [f"{name} {size / unit:.1f}" for name, size in memory._asdict().items()][:-1]
    host = f"; {memory.host / unit:.1f} in host memory" if memory.host else ""
    sent = [
        f"{axis} {size / unit:.1f}" for axis, size in estimate.traffic._asdict().items() if size
    ]
    return (
        f"{place}. tensor {layout.tensor} x pipeline {layout.pipeline} x data {layout.data}, "
        f"ZeRO {layout.zero} ({verdict})\n"
        f"   {_flags(job, config, estimate)}\n"
        f"   memory {memory.total / unit:.1f} = {' + '.join(parts)}{host}\n"
        f"   bubble {estimate.bubble:.0%}; sent in a step: {', '.join(sent) or 'nothing'}"
    )
