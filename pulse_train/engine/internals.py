"""Every use of a DeepSpeed private, and every workaround for DeepSpeed.

`tests/engine/test_internals.py` fails when one of them no longer holds or is no longer needed.
Other modules take `deepspeed` from here, so that it is imported in the right way.
"""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Left to guess, DeepSpeed warns on a CPU and picks devices that we do not run on.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
import deepspeed

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@contextmanager
def attached(device: torch.device, timeout: timedelta) -> Iterator[None]:
    """Let DeepSpeed use torch's process group, and forget it afterwards."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    if device.type == "cpu":
        # Otherwise it compiles an inference kernel, and hangs on the lock of a killed build.
        # Merely reading this table would have it probe all its kernels, for over a second.
        vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
    # It takes its device from this variable, and makes groups with a timeout of its own.
    before = os.environ.get("LOCAL_RANK")
    os.environ["LOCAL_RANK"] = str(device.index) if device.type == "cuda" else before or "0"
    deepspeed.init_distributed(torch.distributed.get_backend(), timeout=timeout)
    try:
        with warnings.catch_warnings():
            # It calls torch's collectives by their older names.
            warnings.filterwarnings("ignore", "`torch.distributed.*deprecated", FutureWarning)
            yield
    finally:
        deepspeed.comm.comm.cdb = None
        deepspeed.utils.groups.mpu = deepspeed.utils.groups._WORLD_GROUP = None
        if before is None:
            del os.environ["LOCAL_RANK"]
        else:
            os.environ["LOCAL_RANK"] = before


@contextmanager
def quietly() -> Iterator[None]:
    """DeepSpeed prints its topology and memory use whatever the log level."""
    with redirect_stdout(io.StringIO()):
        yield


def skip_gradient_exchange(engine: Any) -> None:
    """Without ZeRO, a lone data-parallel rank still copies every gradient out and back."""
    engine.enable_backward_allreduce = engine.pipeline_enable_backward_allreduce = False


def tied_gradient(table: Any) -> Any:
    """What the pipeline engine must sum over the stages that hold `table`.

    It reads `.grad`, which is empty where ZeRO accumulates fp16 gradients in fp32 elsewhere.
    """
    apart = getattr(table, "grad_accum", None)
    gradient = table.grad if apart is None else apart
    return SimpleNamespace(grad=gradient, _hp_grad=getattr(table, "_hp_grad", None))


def count_on_other_stage(table: Any) -> None:
    table.ds_pipe_replicated = True


def full_shape(parameter: Tensor) -> torch.Size:
    """ZeRO 3 leaves a parameter itself empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def held_values(parameter: Any) -> tuple[Tensor, int]:
    """The flat values of `parameter` that this rank stores, and the element they start at."""
    if not hasattr(parameter, "ds_tensor"):
        return parameter.detach().view(-1), 0
    size = parameter.ds_tensor.ds_numel
    start = size * torch.distributed.get_rank(parameter.ds_process_group)
    return parameter.ds_tensor[: max(min(size, parameter.ds_numel - start), 0)], start


class Master(NamedTuple):
    """`size` elements of a parameter from `start` on, which the optimizer has in `flat`."""

    start: int
    size: int
    flat: Tensor
    offset: int


def optimizer_tensors(engine: Any) -> list[Tensor]:
    """The fp32 tensors that the inner optimizer steps."""
    if engine.zero_optimization_stage() == 3:
        return engine.optimizer.fp32_partitioned_groups_flat
    return [flat for group in engine.basic_optimizer.param_groups for flat in group["params"]]


def master_of(engine: Any, parameter: nn.Parameter) -> Master | None:
    """This rank's stretch of the parameter's fp32 copy and, with it, of Adam's state."""
    stage, optimizer = engine.zero_optimization_stage(), engine.optimizer
    if stage == 0:
        return Master(0, parameter.numel(), parameter, 0)
    if stage == 3:
        values, start = held_values(parameter)
        group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
        return Master(start, len(values), optimizer_tensors(engine)[group], offset)
    mapping = vars(parameter)["_hp_mapping"]
    if mapping is None:
        return None
    ours, flat = mapping.lp_fragment_address, optimizer_tensors(engine)[mapping.param_group_index]
    return Master(ours.start, ours.numel, flat, mapping.hp_fragment_address.start)


def refresh_weights(engine: Any) -> None:
    """Copy the fp32 weights to the model's own, which are a second copy even in fp32."""
    if engine.zero_optimization_stage() == 3:
        engine.empty_partition_cache()
        for group in range(len(optimizer_tensors(engine))):
            engine.optimizer._reassign_or_swap_out_partitioned_parameters(group)
    elif engine.zero_optimization_stage():
        engine.optimizer.update_lp_params()


def scaler_state(engine: Any) -> dict[str, float]:
    """The state of fp16's loss scale, `cur_scale` among it; empty in other precisions."""
    scaler = vars(engine.optimizer.loss_scaler) if engine.fp16_enabled() else {}
    return {key: scaler[key] for key in _SCALER_STATE if key in scaler}


def restore_scaler(engine: Any, state: dict[str, float]) -> None:
    if engine.fp16_enabled() and engine.optimizer.loss_scaler.dynamic:
        vars(engine.optimizer.loss_scaler).update(state)


def report_overflow_instead_of_raising(engine: Any) -> None:
    """At the smallest loss scale DeepSpeed raises a bare exception; the loop says more."""
    if engine.fp16_enabled():
        engine.optimizer.loss_scaler.raise_error_at_min_scale = False
