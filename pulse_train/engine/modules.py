"""The modules that DeepSpeed's engines drive. They run forward steps, and never see data."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pulse_train.distributed.layout import Shard
from pulse_train.distributed.mesh import MODEL_AXES, Mesh
from pulse_train.engine import internals
from pulse_train.engine.experts import is_divided
from pulse_train.engine.internals import deepspeed
from pulse_train.model.placement import Placement, placement_of
from pulse_train.model.roles import ParameterRole, constant
from pulse_train.model.transformer import Transformer

#: One micro-batch on this rank. It takes the hidden states of the stage before, if there is one,
#: and gives this stage's or, on the last stage, a loss. The engine averages the losses over the
#: micro-batches and the data-parallel ranks.
ForwardStep = Callable[[Tensor | None], Tensor]


class PlainModule(nn.Module):
    """All layers, for the plain engine."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # DeepSpeed needs something to train, even if an adapter is on the experts alone.
        self.anchors = nn.ParameterList()
        if not _trained_by_deepspeed(model):
            expert = next(p for p in model.parameters() if p.requires_grad)
            self.anchors.append(_anchor(ParameterRole.OTHER, expert.dtype, expert.device))

    def forward(self, forward_step: ForwardStep) -> Tensor:
        return _anchored(forward_step(None), self.anchors)


class PipelineStage(deepspeed.PipelineModule):
    """One stage, for the pipeline engine. Every stage gets the micro-batches in order."""

    def __init__(self, model: Transformer, mesh: Mesh) -> None:
        layout = mesh.layout
        topology = deepspeed.runtime.pipe.topology.PipeModelDataParallelTopology(
            num_pp=layout.pipeline, num_mp=layout.tensor, num_dp=layout.data
        )
        layers = [
            model if stage == mesh.rank("pipeline") else nn.Identity()
            for stage in range(layout.pipeline)
        ]
        groups = [torch.distributed.group.WORLD, mesh.group(*MODEL_AXES)]
        groups += [mesh.group("tensor"), mesh.group("pipeline"), mesh.group("data")]
        with internals.quietly(), internals.lending_groups(groups):
            super().__init__(
                layers, topology=topology, partition_method="uniform", dynamic_shape=True
            )
        #: Those that this stage has yet to run, which `Engine` provides.
        self.forward_steps: Iterator[ForwardStep] = iter(())
        self.anchors = nn.ParameterList()
        # In a tuple, so that it is not registered as a second child.
        self._own = (model,)
        lora = model.config.lora
        may_train_tied_table = model.config.spec.tied and (lora is None or bool(lora.saved))
        self._ends = mesh.embedding_group if may_train_tied_table else None

    @property
    def model(self) -> Transformer:
        return self._own[0]

    def ready(self) -> None:
        """Call this after all parameters have been frozen or not, and before the engine starts."""
        model = self.model
        table = model.tied_table()
        if model.last and table is not None:
            internals.count_on_other_stage(table)
        # ZeRO takes the norm of each optimizer group across the stages, so every stage needs both
        # groups; and the first stage's output needs a gradient even if nothing in it trains.
        held = {placement_of(p).role.decays for p in _trained_by_deepspeed(model)}
        roles = ParameterRole.BIAS, ParameterRole.OTHER
        where = model.config.dtype, model.config.device
        self.anchors.extend(_anchor(role, *where) for role in roles if role.decays not in held)

    def forward(self, received: Tensor) -> Tensor:
        forward_step = next(self.forward_steps)
        result = forward_step(None if self.model.first else received)
        return _anchored(result, self.anchors)

    def get_tied_weights_and_groups(self) -> list[tuple[Any, Any]]:
        table = self.model.tied_table()
        return [] if table is None else [(internals.tied_gradient(table), self._ends)]


def _trained_by_deepspeed(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad and not is_divided(p)]


def _anchored(result: Tensor, anchors: nn.ParameterList) -> Tensor:
    """Give the `anchors` a gradient of zero, by adding nothing to `result`."""
    if not anchors:
        return result
    return result + 0 * sum(anchor.sum() for anchor in anchors)


def _anchor(role: ParameterRole, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """A parameter that stays zero. It belongs to no tensor of the model, and is never saved."""
    anchor = nn.Parameter(torch.zeros(1, dtype=dtype, device=device))
    vars(anchor)["placement"] = Placement(
        (), role, constant(0), {"pipeline": Shard(0, 1, False)}, None
    )
    return anchor
