"""Chooses the recurrent kernels for a device and a dtype."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pulse_train.kernels.choice import kernel_mode, refuse_if_forced
from pulse_train.kernels.cpu import library
from pulse_train.kernels.cpu.recurrent import PACKAGE
from pulse_train.kernels.cpu.recurrent.convolution import convolution
from pulse_train.kernels.cpu.recurrent.delta_rule import delta_rule
from pulse_train.kernels.recurrent import flash_linear_attention, reference
from pulse_train.kernels.recurrent.checks import fault_of


class RecurrentKernels(NamedTuple):
    name: str = "torch"
    #: For the user: which kernels run, and why they are not faster ones.
    remark: str = "torch's"
    convolution: Callable[..., Tensor] = reference.convolution
    delta_rule: Callable[..., Tensor] = reference.delta_rule


@cache
def choose_recurrent(device: torch.device, dtype: torch.dtype) -> RecurrentKernels:
    """Return the fastest kernels that match the reference on this machine. Torch does the rest.

    `PULSE_TRAIN_KERNELS=torch` builds nothing, and `compiled` makes any failure an error.
    """
    mode = kernel_mode()
    if mode == "torch":
        return RecurrentKernels(remark="torch's, as PULSE_TRAIN_KERNELS asks")
    try:
        offer = _offer(device, dtype)
    except (OSError, ImportError) as error:
        refuse_if_forced(mode, str(error))
        return RecurrentKernels(remark=f"torch's, which are slower, because {error}")
    for name in ("convolution", "delta_rule"):
        kernel, plain = getattr(offer, name), getattr(reference, name)
        if kernel is not plain and (fault := fault_of(name, kernel, device, dtype)):
            refuse_if_forced(mode, f"{name} {fault}")
            changes: dict[str, Any] = {
                name: plain,
                "name": f"{offer.name} less {name}",
                "remark": f"{offer.remark}, but torch's slower {name}, because that one {fault}",
            }
            offer = offer._replace(**changes)
    return offer


def _offer(device: torch.device, dtype: torch.dtype) -> RecurrentKernels:
    if device.type == "cuda":
        return gpu_offer(dtype)
    if device.type != "cpu" or dtype != torch.float32:
        return RecurrentKernels()
    library.library(PACKAGE)
    name = library.instruction_set()
    return RecurrentKernels(name, f"compiled for {name}", convolution, delta_rule)


def gpu_offer(dtype: torch.dtype) -> RecurrentKernels:
    from pulse_train.kernels.triton.convolution import convolution

    if dtype == torch.float32:
        # flash-linear-attention multiplies in TF32, which has half precision's ten bits.
        remark = "Triton's convolution and torch's delta rule"
    elif find_spec("fla") is None:
        remark = (
            "Triton's convolution and torch's delta rule (pip install fla-core for a faster one)"
        )
    else:
        remark = "Triton's convolution and flash-linear-attention's delta rule"
        rule = partial(flash_linear_attention.delta_rule, _chunk_gated_delta_rule)
        return RecurrentKernels("fla", remark, convolution, rule)
    return RecurrentKernels("triton", remark, convolution)


def _chunk_gated_delta_rule(*tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    # Imported on first use, so that the check reports a broken installation.
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*tensors, **options)
