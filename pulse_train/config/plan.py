"""The config of `pulse-train plan`."""

from dataclasses import dataclass
from typing import Literal

from pulse_train.config.options import REQUIRED, option
from pulse_train.config.runs import TrainConfig


@dataclass(kw_only=True)
class PlanConfig(TrainConfig):
    """List the layouts in which a model fits on your GPUs, the fastest first.

    It takes the flags of `train`, and reads those for the lengths, batch sizes, precision, LoRA
    and quantization. A flag of the layout that you give is kept, and the others are searched,
    whatever their defaults below; so is --micro-batch-size. Without --global-batch-size, a step
    has four times --micro-batch-size sequences for each GPU. With --data-path, the times are those
    of your own samples. No weights are read.

    example:
      pulse-train plan --model Qwen/Qwen2.5-7B --gpus 8 --gpu-memory 80 --seq-length 4096
      pulse-train plan --model Qwen/Qwen2.5-7B --gpus 8 --gpu-memory 80 --longest
    """

    gpus: int = option(REQUIRED, "the number of GPUs in all", minimum=1)
    gpu_memory: float = option(REQUIRED, "the memory of one GPU, in GiB", "GIB", above=0)
    gpus_per_node: int = option(8, "GPUs that share a host", minimum=1)
    host_memory: float | None = option(
        None, "the RAM of one host, in GiB (default: enough for any offload)", "GIB", above=0
    )
    node_bandwidth: float = option(
        200.0, "what a GPU can send within its host; about 20 over PCIe", "GB_PER_S", above=0
    )
    network_bandwidth: float = option(
        12.5, "a GPU's share of its host's network", "GB_PER_S", above=0
    )
    gpu_tflops: float = option(150.0, "what a GPU sustains in training", above=0)
    device: Literal["cuda", "cpu"] = option("cuda", "with cpu, each GPU stands for a process")
    longest: bool = option(False, "find the longest --seq-length that fits, and its flags")
    top: int = option(5, "how many layouts to list", minimum=1)
    json: bool = option(False, "print one JSON object for each layout, with sizes in bytes")
