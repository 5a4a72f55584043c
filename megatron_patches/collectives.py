"""The collectives that scripts call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_patches import state
from pulse_train.errors import UserError


def broadcast_data(
    keys: Sequence[str], data: Mapping[str, Any] | None, datatype: torch.dtype
) -> dict[str, Tensor]:
    """Send the tensors of tensor-parallel rank 0 to all. The other ranks' `data` is unused."""
    mesh = state.mesh()
    tp, device, tensors = mesh.tp, mesh.world.device, {}
    if tp.rank == 0:
        if data is None:
            raise UserError("broadcast_data got no data on tensor-parallel rank 0.")
        for key in keys:
            tensor = torch.as_tensor(data[key])
            if tensor.dtype != datatype:
                raise UserError(f"broadcast_data: {key} is {tensor.dtype}, and not {datatype}.")
            tensors[key] = tensor.to(device).contiguous()
    if tp.size > 1:
        shapes = [tensors[key].shape if tensors else None for key in keys]
        dist.broadcast_object_list(shapes, group=tp.group, group_src=0)
        for key, shape in zip(keys, shapes, strict=True):
            if tp.rank and shape is not None:
                tensors[key] = torch.empty(shape, dtype=datatype, device=device)
            dist.broadcast(tensors[key], group=tp.group, group_src=0)
    return tensors


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    """The mean of each of `losses` over the data-parallel ranks, without a gradient."""
    mesh = state.mesh()
    sums = torch.stack([loss.detach().float().reshape(()) for loss in losses])
    dist.all_reduce(sums, group=mesh.group("data"))
    return sums / mesh.size("data")
