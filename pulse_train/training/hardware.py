"""The GPUs and the hosts of a run."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from pulse_train.distributed.device import has_bf16
from pulse_train.distributed.host_memory import host_memory
from pulse_train.estimator.ranking import GIB


class Gpu(NamedTuple):
    """One rank's GPU and its host. The sizes are totals in bytes, whatever is in use just now."""

    uuid: str
    memory: int
    host: str
    host_memory: int


class Hardware(NamedTuple):
    """The cluster in terms of the flags of `plan`. Sizes are in GiB."""

    gpus: int
    gpu_memory: float
    gpus_per_node: int = 8
    host_memory: float | None = None


class Machine(NamedTuple):
    """On a CPU, each of the hardware's GPUs stands for a process."""

    hardware: Hardware
    device: Literal["cuda", "cpu"]
    bf16: bool


def this_machine(processes: int | None) -> Machine:
    """By default, with a process for each GPU, or else with one."""
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if gpus := list(filter(None, map(gpu_of, devices[:processes]))):
        return Machine(hardware_of(gpus), "cuda", has_bf16(devices[0]))
    count = processes or 1
    return Machine(Hardware(count, host_memory() / count / GIB, count), "cpu", bf16=False)


def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return Gpu(str(properties.uuid), properties.total_memory, os.uname().nodename, host_memory())


def hardware_of(ranks: Sequence[Gpu]) -> Hardware:
    """Take the smallest memory of any rank. Ranks that share a GPU or host divide its memory."""
    on_gpu = Counter((gpu.host, gpu.uuid) for gpu in ranks)
    on_host = Counter(gpu.host for gpu in ranks)
    memory = min(gpu.memory / on_gpu[gpu.host, gpu.uuid] for gpu in ranks)
    ram = min(gpu.host_memory / on_host[gpu.host] for gpu in ranks)
    per_host = max(on_host.values())
    return Hardware(len(ranks), memory / GIB, per_host, ram * per_host / GIB)
