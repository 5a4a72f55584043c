"""The GPUs and the hosts of a run."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from pulse_train.config.commands import PlanConfig
from pulse_train.distributed.cards import card_named
from pulse_train.distributed.device import has_bf16
from pulse_train.distributed.host_memory import host_memory
from pulse_train.distributed.world import World
from pulse_train.planning.estimator.ranking import GIB

#: The share of its peak that a GPU is taken to sustain in training.
_SUSTAINED = 0.5


class Gpu(NamedTuple):
    """One rank's GPU and its host. The sizes are totals in bytes, whatever is in use just now."""

    uuid: str
    memory: int
    host: str
    host_memory: int
    #: As the driver gives it, such as "NVIDIA H100 80GB HBM3".
    name: str = ""


class Hardware(NamedTuple):
    """The cluster in terms of the flags of `plan`. Sizes are in GiB."""

    gpus: int
    gpu_memory: float
    gpus_per_node: int = 8
    host_memory: float | None = None
    #: In half precision.
    gpu_tflops: float = PlanConfig.gpu_tflops
    node_bandwidth: float = PlanConfig.node_bandwidth


class Machine(NamedTuple):
    """What `init` writes a config for. On a CPU, each of the hardware's GPUs is a process."""

    hardware: Hardware
    device: Literal["cuda", "cpu"]
    bf16: bool


class Processes(NamedTuple):
    """The running ranks that a config is resolved for."""

    size: int
    device: torch.device
    #: The GPUs to choose the layout for. It is None on a CPU, and if nothing is to be chosen.
    gpus: Hardware | None = None

    @property
    def gpu_memory(self) -> float:
        return self.gpus.gpu_memory if self.gpus else 0.0


def processes_of(world: World, choose_layout: bool) -> Processes:
    """Collect the sizes of all GPUs, so that all ranks decide alike. All ranks must call this."""
    gpus = world.gather(gpu_of(world.device) if choose_layout else None)
    hardware = hardware_of(list(filter(None, gpus))) if all(gpus) else None
    return Processes(world.size, world.device, hardware)


def this_machine(processes: int | None) -> Machine:
    """This host with that many `processes`: by default one for each GPU, or one on a CPU."""
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    gpus = [gpu for gpu in map(gpu_of, devices[:processes]) if gpu]
    if gpus:
        return Machine(hardware_of(gpus), "cuda", has_bf16(devices[0]))
    count = processes or 1
    return Machine(Hardware(count, host_memory() / count / GIB, count), "cpu", bf16=False)


def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    host = os.uname().nodename
    return Gpu(str(properties.uuid), properties.total_memory, host, host_memory(), properties.name)


def hardware_of(ranks: Sequence[Gpu]) -> Hardware:
    """Take the least memory and speed of any rank. Ranks divide a GPU or host that they share."""
    on_gpu = Counter((gpu.host, gpu.uuid) for gpu in ranks)
    on_host = Counter(gpu.host for gpu in ranks)
    memory = min(gpu.memory / on_gpu[gpu.host, gpu.uuid] for gpu in ranks)
    ram = min(gpu.host_memory / on_host[gpu.host] for gpu in ranks)
    per_host = max(on_host.values())
    hardware = Hardware(len(ranks), memory / GIB, per_host, ram * per_host / GIB)
    peaks, bandwidths = [], []
    for gpu in ranks:
        card = card_named(gpu.name)
        if card is None:
            return hardware  # An unknown card keeps the default speeds.
        peaks.append(card.tflops / on_gpu[gpu.host, gpu.uuid])
        bandwidths.append(card.bandwidth)
    return hardware._replace(gpu_tflops=_SUSTAINED * min(peaks), node_bandwidth=min(bandwidths))
