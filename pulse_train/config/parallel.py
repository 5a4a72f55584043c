"""The options for parallelism and memory. None of them changes the trained model."""

from dataclasses import dataclass
from typing import Literal

from pulse_train.config.options import Options, option

#: The default `--tile-size` by device: enough rows for its matrix products to run at full speed.
TILE_SIZES = {"cuda": 8192, "cpu": 1024}


@dataclass(kw_only=True)
class ProcessOptions(Options):
    """processes"""

    nproc: int | None = option(None, "start this many local processes, one for each GPU", minimum=1)
    micro_batch_size: int = option(
        1,
        "times --seq-length, the most tokens that are computed at once; on GPUs, `train` takes "
        "the fastest that fits in place of the default",
        minimum=1,
    )
    tensor_model_parallel_size: int = option(
        1, "tensor parallelism (TP): ranks that each layer is split over", minimum=1
    )
    expert_model_parallel_size: int = option(
        1,
        "expert parallelism (EP): data-parallel ranks that each layer's experts are divided among",
        minimum=1,
    )
    context_parallel_size: int = option(
        1,
        "context parallelism (CP, Ulysses): data-parallel ranks that each micro-batch's tokens "
        "are divided among",
        minimum=1,
        aliases=("ds_sequence_parallel_size",),
    )
    sequence_parallel: bool = option(
        False,
        "sequence parallelism: with tensor parallelism, also split the tokens between the split "
        "layers",
    )
    share_prefixes: bool = option(
        True, "prefix sharing: compute the common beginning of samples only once"
    )
    distributed_backend: Literal["nccl", "gloo"] | None = option(
        None, "the backend of torch.distributed (default: nccl on GPUs, else gloo)"
    )
    distributed_timeout_minutes: float = option(30, "how long a collective may take", above=0)
    local_rank: int | None = option(None, "passed by launchers", hidden=True)


@dataclass(kw_only=True)
class EngineOptions(Options):
    """memory and the DeepSpeed engine"""

    pipeline_model_parallel_size: int = option(
        1, "pipeline parallelism (PP): the number of stages", minimum=1
    )
    zero_stage: Literal[0, 1, 2, 3] | None = option(
        None,
        "what ZeRO shards among data-parallel ranks: 1 the optimizer's state, 2 also gradients, 3 "
        "also weights, as FSDP does (default: on GPUs the fastest that fits; on a CPU 1, or 0 "
        "for one such rank in fp32)",
    )
    offload_optimizer: bool = option(
        False, "CPU offload: keep the optimizer's state in host memory"
    )
    offload_param: bool = option(False, "CPU offload: keep the weights in host memory (ZeRO 3)")
    checkpoint_activations: bool = option(
        False,
        "activation checkpointing (gradient checkpointing): keep only each block's input, and "
        "compute the block again for its gradient (default: on GPUs, where that is the fastest "
        "way to fit)",
    )
    recompute_num_layers: int | None = option(
        None,
        "activation checkpointing for only this many blocks, the first of each pipeline stage",
        minimum=1,
    )
    offload_activations: bool = option(
        False,
        "activation checkpointing with the blocks' inputs offloaded to host memory; on a CPU, to "
        "a temporary file",
    )
    tile_size: int | None = option(
        None,
        "tiled MLP: with activation checkpointing, run the MLP and norms on this many tokens at a "
        "time; 0: on all "
        f"(default: {TILE_SIZES['cuda']} on GPUs, {TILE_SIZES['cpu']} on a CPU)",
        "TOKENS",
        minimum=0,
    )
    deterministic_mode: bool = option(
        False, "on GPUs, use slower kernels that give the same bits in every run, as a CPU does"
    )
    deepspeed_config: str | None = option(None, "a DeepSpeed JSON config of your own", "FILE")

    def tile_size_on(self, device: str) -> int:
        return TILE_SIZES[device] if self.tile_size is None else self.tile_size
