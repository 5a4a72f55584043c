"""Keeps experts that are divided among data-parallel ranks away from DeepSpeed.

DeepSpeed would average each gradient over all data-parallel ranks, which now hold different
experts. Here only the ranks that hold the same experts sum their gradients and divide their state.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pulse_train.config.optimizer import OptimizerOptions
from pulse_train.distributed.mesh import Mesh
from pulse_train.engine.internals import MasterWeights, deepspeed
from pulse_train.kernels.main_grad import main_grad_of, offer_main_grad
from pulse_train.model.placement import placement_of
from pulse_train.optim.adamw import AdamW
from pulse_train.optim.trained_weights import FlatBuffer, ShardedWeights, share_of
from pulse_train.optim.update_rules import choose_update_rule


def is_divided(parameter: Tensor) -> bool:
    """Whether other data-parallel ranks hold other experts in this parameter."""
    shard = placement_of(parameter).shards.get("expert")
    return shard is not None and shard.pieces > 1


@contextmanager
def experts_hidden(model: nn.Module) -> Iterator[None]:
    """Take the divided experts out of `model` while DeepSpeed starts.

    It would overwrite them with those of rank 0.
    """
    hidden = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if is_divided(parameter)
    ]
    for module, name, _ in hidden:
        setattr(module, name, None)
    try:
        yield
    finally:
        for module, name, parameter in hidden:
            setattr(module, name, parameter)


class DividedExperts:
    """The buffers and the optimizer of the trained experts on this rank, laid out for ZeRO 1.

    There may be none: a pipeline stage may have no experts, and an adapter may leave them alone.
    The rank still takes part in their norm.
    """

    def __init__(
        self, parameters: Sequence[nn.Parameter], options: OptimizerOptions, mesh: Mesh
    ) -> None:
        self._replicas = mesh.expert_replicas
        self._buffers = {each: _move_to_buffer(each, self._replicas) for each in parameters}
        self.adam = AdamW(parameters, options)
        for group in self.adam.optimizer.param_groups:
            group["params"] = [self._buffers[each].master for each in group["params"]]
        self.adam.allocate_state(buffer.master for buffer in self._buffers.values())
        counted = [
            share_of(buffer.gradient, self._replicas)
            for parameter, buffer in self._buffers.items()
            if placement_of(parameter).owner
        ]
        self.weights = ShardedWeights(
            list(self._buffers.values()),
            counted,
            self.adam,
            choose_update_rule(mesh.world.device, mesh.size("data")),
            group=self._replicas,
            data_ranks=mesh.size("data"),
            device=mesh.world.device,
            collectives=deepspeed.comm,
        )

    def masters(self) -> Iterator[tuple[nn.Parameter, MasterWeights]]:
        """Yield each parameter of which this rank has a share, and where its fp32 copy is."""
        for parameter, buffer in self._buffers.items():
            start = self._replicas.rank() * len(buffer.master)
            size = min(len(buffer.master), parameter.numel() - start)
            if size > 0:
                yield parameter, MasterWeights(start, size, buffer.master, offset=0)


def _move_to_buffer(parameter: nn.Parameter, replicas: Any) -> FlatBuffer:
    """Make `parameter` a view of a padded buffer, and have its gradients summed in fp32."""
    size = parameter.numel()
    padding = -size % replicas.size()
    weights = parameter.new_zeros(size + padding)
    gradient = torch.zeros_like(weights, dtype=torch.float32)
    parameter.data = weights[:size].view(parameter.shape)
    offer_main_grad(parameter, gradient[:size])
    parameter.register_post_accumulate_grad_hook(_add_to_main_grad)
    # In fp32 this is no copy, and the optimizer updates the model's own weights.
    master = share_of(weights, replicas).float()
    return FlatBuffer(weights, gradient, master)


def _add_to_main_grad(parameter: Tensor) -> None:
    """Collect the gradients that do not go to `main_grad` directly, such as those of biases."""
    total = main_grad_of(parameter)
    if total is not None and parameter.grad is not None:
        total.add_(parameter.grad)
        parameter.grad = None
