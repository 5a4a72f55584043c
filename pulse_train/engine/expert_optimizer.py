"""ZeRO 1 for the experts under expert parallelism. DeepSpeed keeps all other parameters.

DeepSpeed would average each gradient over all data-parallel ranks, which now hold different
experts. Here only the ranks that hold the same experts sum their gradients and divide their state.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pulse_train.config.optimizer import OptimizerOptions
from pulse_train.distributed.mesh import Mesh
from pulse_train.engine.internals import deepspeed
from pulse_train.kernels.main_grad import main_grad_of, offer_main_grad
from pulse_train.model.placement import placement_of
from pulse_train.optim.adamw import MOMENTS, clip_factor, make_optimizer, squared_norm


def is_divided(parameter: Tensor) -> bool:
    """Whether other data-parallel ranks hold other experts in this parameter."""
    shard = placement_of(parameter).shards.get("expert")
    return shard is not None and shard.pieces > 1


@contextmanager
def experts_hidden(model: nn.Module) -> Iterator[None]:
    """As DeepSpeed starts, it overwrites all parameters that it finds with those of rank 0."""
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


class _Buffers(NamedTuple):
    """A parameter's flat weights and fp32 gradient, padded to an equal share for each replica."""

    weights: Tensor
    gradient: Tensor
    #: This rank's share of the weights in fp32. Its `grad` is that share of `gradient`.
    master: Tensor


class ExpertOptimizer:
    def __init__(
        self, parameters: Sequence[nn.Parameter], options: OptimizerOptions, mesh: Mesh
    ) -> None:
        self._group, self._clip = mesh.expert_replicas, options.clip_grad
        self._rank, self._replicas = self._group.rank(), self._group.size()
        self._data_ranks = mesh.size("data")
        self._buffers = {parameter: self._take_over(parameter) for parameter in parameters}
        #: Over all ranks, each element of the experts' gradient is in exactly one of these.
        self._counted = [
            self._share(buffers.gradient)
            for parameter, buffers in self._buffers.items()
            if placement_of(parameter).owner
        ]
        # A pipeline stage may have no experts, and an adapter may leave them alone.
        self.adam = make_optimizer(parameters, options) if parameters else None
        if self.adam is not None:
            for group in self.adam.param_groups:
                group["params"] = [self._buffers[each].master for each in group["params"]]
                for master in group["params"]:
                    self.adam.state[master] = {kind: torch.zeros_like(master) for kind in MOMENTS}

    @torch.no_grad()
    def step(self, dense_norm: Tensor) -> Tensor:
        """Take the norm of all other gradients, update the experts, and return the whole norm.

        All ranks must call this together, after the step's last backward pass.
        """
        if self._replicas > 1:
            for _, gradient, master in self._buffers.values():
                deepspeed.comm.reduce_scatter_tensor(master.grad, gradient, group=self._group)
        squares = squared_norm(self._counted, dense_norm.device)
        dist.all_reduce(squares)
        # An expert has seen the tokens of all data-parallel ranks, and the gradient is their mean.
        norm = torch.hypot(dense_norm, squares.sqrt() / self._data_ranks)
        if self.adam is not None:
            gradients = [buffers.gradient for buffers in self._buffers.values()]
            factor = clip_factor(norm, self._clip) / self._data_ranks
            torch._foreach_mul_(list(map(self._share, gradients)), factor)
            self.adam.step()
            torch._foreach_zero_(gradients)
            self.refresh_weights()
        return norm

    def shares(self, kind: str) -> Iterator[tuple[nn.Parameter, int, Tensor]]:
        """Yield each parameter, the element at which this rank's share starts, and its values."""
        for parameter, (_, _, master) in self._buffers.items():
            assert self.adam is not None
            values = master if kind == "weight" else self.adam.state[master][kind]
            start = self._rank * len(master)
            if start < parameter.numel():
                yield parameter, start, values[: parameter.numel() - start]

    def refresh_weights(self) -> None:
        """Copy the master weights to the model, on every replica."""
        for weights, _, master in self._buffers.values():
            share = self._share(weights).copy_(master)
            if self._replicas > 1:
                deepspeed.comm.all_gather_into_tensor(weights, share, group=self._group)

    def _take_over(self, parameter: nn.Parameter) -> _Buffers:
        size = parameter.numel()
        weights = parameter.new_zeros(size + -size % self._replicas)
        gradient = torch.zeros_like(weights, dtype=torch.float32)
        parameter.data = weights[:size].view(parameter.shape)
        offer_main_grad(parameter, gradient[:size])
        parameter.register_post_accumulate_grad_hook(_add_to_main_grad)
        # In fp32 this is no copy, and Adam updates the model's own weights.
        master = self._share(weights).float()
        master.grad = self._share(gradient)
        return _Buffers(weights, gradient, master)

    def _share(self, flat: Tensor) -> Tensor:
        return flat.view(self._replicas, -1)[self._rank]


def _add_to_main_grad(parameter: Tensor) -> None:
    """Collect the gradients that do not go to `main_grad` directly, such as those of biases."""
    total = main_grad_of(parameter)
    if total is not None and parameter.grad is not None:
        total.add_(parameter.grad)
        parameter.grad = None
