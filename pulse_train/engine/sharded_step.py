"""The optimizer step of ZeRO 1 in bf16, in place of the one that DeepSpeed takes.

DeepSpeed all-reduces the fp32 gradients, which sends each of them twice. Every rank then takes the
norm of all of them and clips all of them, and the host waits for the device several times. Here a
rank receives, measures and clips its own share alone, and the host never waits.

A rank on a CPU that has no data-parallel peer exchanges nothing. One kernel then clips, updates,
refreshes the model's weights and clears the gradients, in one pass over memory in place of four.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pulse_train.distributed.mesh import Mesh
from pulse_train.engine import internals
from pulse_train.engine.internals import deepspeed
from pulse_train.kernels.choice import kernels_for
from pulse_train.kernels.main_grad import offer_main_grad
from pulse_train.kernels.reference import AdamStep
from pulse_train.model.placement import placement_of
from pulse_train.optim.adamw import MOMENTS, clip_factor, squared_norm


class ShardedStep:
    def __init__(
        self, engine: Any, parameters: Sequence[nn.Parameter], clip: float, mesh: Mesh
    ) -> None:
        """Let the layers add to the engine's fp32 gradients, which this step then reads."""
        self._engine, self._clip, self._mesh = engine, clip, mesh
        for parameter, total in internals.fp32_gradients(engine):
            offer_main_grad(parameter, total)
        #: For each of the optimizer's groups: the gradients, and this rank's share of them.
        self._wholes = internals.flat_fp32_gradients(engine)
        self._shares = [whole.chunk(mesh.size("data"))[mesh.rank("data")] for whole in self._wholes]
        for weights, share in zip(internals.optimizer_tensors(engine), self._shares, strict=True):
            weights.grad = share
        self._in_one_pass = mesh.size("data") == 1 and self._wholes[0].is_cpu
        if self._in_one_pass:
            internals.skip_gradient_clearing(engine)
        #: Over all ranks, each element of the model's gradient is in exactly one of these.
        self._counted: list[Tensor] = []
        for parameter in parameters:
            if placement_of(parameter).owner and (master := internals.master_of(engine, parameter)):
                assert master.flat.grad is not None
                self._counted.append(master.flat.grad.narrow(0, master.offset, master.size))

    @torch.no_grad()
    def __call__(self, whole_norm: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Returns the gradient's norm. If that is not finite, neither are the weights now.

        If the engine lacks some parameters, `whole_norm` adds theirs to the norm of its own.
        """
        ranks = self._mesh.size("data")
        if ranks > 1:
            self._reduce_scatter()
        squares = squared_norm(self._counted, self._shares[0].device)
        dist.all_reduce(squares)
        # The shares hold sums over the data-parallel ranks, and the gradient is their mean.
        norm = squares.sqrt() / ranks
        if whole_norm is not None:
            norm = whole_norm(norm)
        clipping = clip_factor(norm, self._clip)
        if self._in_one_pass:
            self._update_in_one_pass(float(clipping))
            return norm
        for share in self._shares:
            share.mul_(clipping / ranks)
        self._engine.basic_optimizer.step()
        internals.refresh_weights(self._engine)
        return norm

    def _update_in_one_pass(self, clipping: float) -> None:
        adam, flat_weights = self._engine.basic_optimizer, internals.flat_bf16_weights(self._engine)
        for group, weights in zip(adam.param_groups, flat_weights, strict=True):
            (master,) = group["params"]
            state = adam.state[master]
            state["step"] += 1
            settings = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
            step = AdamStep(int(state["step"]), clipping=clipping, **settings)
            moments = [state[kind] for kind in MOMENTS]
            kernels_for(weights).adamw(master, master.grad, moments, weights, step)

    def _reduce_scatter(self) -> None:
        mesh = self._mesh
        for whole, share in zip(self._wholes, self._shares, strict=True):
            # In fp32 nothing is copied. A user's DeepSpeed config may ask for a narrower type.
            sent = whole.to(self._engine.communication_data_type)
            received = sent.chunk(mesh.size("data"))[mesh.rank("data")]
            deepspeed.comm.reduce_scatter_tensor(received, sent, group=mesh.group("data"))
            if sent is not whole:
                share.copy_(received)
