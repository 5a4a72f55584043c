"""The config that DeepSpeed is started with."""

from copy import deepcopy
from typing import Any, NamedTuple, Self

import torch

from pulse_train.config.resolved import ResolvedParallel
from pulse_train.engine.internals import deepspeed
from pulse_train.errors import UserError

#: The largest bucket of gradients, in elements. A CPU gains nothing from a large one.
BUCKET = {"cpu": 1 << 22, "cuda": 1 << 27}


class Gathering(NamedTuple):
    """ZeRO 3's limits on the weights that it gathers, in elements."""

    #: How many it starts to fetch ahead at a time.
    prefetch: int
    #: It fetches nothing ahead while this many are gathered.
    live: int
    #: It keeps a weight that is needed again within this many.
    reuse: int

    @classmethod
    def of(cls, device: str, largest_block: int) -> Self:
        """The limits grow with the model, or a block in use would leave no room for the next."""
        bucket = BUCKET[device]
        return cls(max(bucket, largest_block), max(4 * bucket, 2 * largest_block), 4 * bucket)


def deepspeed_settings(
    parallel: ResolvedParallel,
    precision: str,
    clip_grad: float,
    user: dict[str, Any],
    data_ranks: int,
    device: torch.device,
    largest_block: int = 0,
) -> dict[str, Any]:
    """Merge our defaults, the user's settings and the fixed ones. The later ones win.

    Only ZeRO 3 needs `largest_block`, the most elements that a rank has of any block's weights.
    """
    bucket, pin = BUCKET[device.type], device.type == "cuda"
    zero: dict[str, Any] = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if parallel.zero_stage == 3:
        gathering = Gathering.of(device.type, largest_block)
        zero["stage3_prefetch_bucket_size"] = gathering.prefetch
        zero["stage3_max_live_parameters"] = gathering.live
        zero["stage3_max_reuse_distance"] = gathering.reuse
    if parallel.zero_stage == 2:
        # It makes the host wait after each micro-batch, which a lone rank gains nothing from.
        zero["overlap_comm"] = pin and data_ranks > 1
    offloads = [name for name in ("offload_optimizer", "offload_param") if getattr(parallel, name)]
    defaults: dict[str, Any] = {
        "zero_optimization": zero | {name: {"pin_memory": pin} for name in offloads},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "bf16": {"immediate_grad_update": True},
        "timers": {"throughput": {"enabled": False}},
    }
    fixed_zero: dict[str, Any] = {name: {"device": "cpu"} for name in offloads}
    if parallel.zero_stage == 1:
        # With it, the pipeline engine never exchanges the gradients, and says nothing.
        fixed_zero["overlap_comm"] = False
    # With it, DeepSpeed's map from a weight to its fp32 copy points at other weights.
    fixed_zero["round_robin_gradients"] = False
    if parallel.tensor_model_parallel_size > 1:
        # ZeRO 3 sums the norm once for each sub-group, and uneven shares could differ in those.
        fixed_zero["sub_group_size"] = 1 << 62
    if user.get("wall_clock_breakdown"):
        # The pipeline engine divides by this when it times itself.
        defaults["steps_per_print"] = 10
    fixed = {
        # The engine is told the number of micro-batches anew for each step.
        "train_batch_size": parallel.micro_batch_size * data_ranks,
        "train_micro_batch_size_per_gpu": parallel.micro_batch_size,
        "gradient_accumulation_steps": 1,
        # Without ZeRO we clip ourselves: the pipeline engine would take each stage's own norm.
        "gradient_clipping": clip_grad if parallel.zero_stage else 0.0,
        "zero_optimization": fixed_zero | {"stage": parallel.zero_stage},
        # The forward steps scale their losses for a mean over the data-parallel ranks.
        "gradient_allreduce_op": "mean",
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
        # Both keep the first micro-batch's shape and crash on the second.
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
    }
    if parallel.pipeline_model_parallel_size > 1:
        # The pipeline engine starts its backward timer twice, and asserts.
        fixed["wall_clock_breakdown"] = False
    own = {key: value for key, value in user.items() if key not in ("optimizer", "scheduler")}
    settings = _merged(_merged(defaults, own), fixed)
    if precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("--fp16: DeepSpeed has no fp16 on this processor. Use --bf16 or --fp32.")
    return settings


def check_settings(settings: dict[str, Any], path: str | None, mpu: object) -> None:
    """Let DeepSpeed validate the user's settings now, before the weights load."""
    if path is not None:
        try:
            deepspeed.DeepSpeedConfig(deepcopy(settings), mpu)
        except Exception as error:  # It asserts, and raises pydantic's errors and its own.
            cause = " ".join(str(error).partition("For further")[0].split())
            raise UserError(f"{path}: DeepSpeed refuses this config: {cause}") from None


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged
