"""The routers' load-balancing loss, from what each router has noted about its tokens."""

from functools import reduce

import torch
from torch import Tensor

from pulse_train.model.config import ModelConfig
from pulse_train.model.forward_pass import ForwardPass


def balancing_loss(config: ModelConfig, forward_pass: ForwardPass) -> Tensor:
    """The Switch Transformer's loss, summed over this stage's routers.

    In balance, a router's loss equals its experts for each token. The result is the term of this
    rank's tokens, so the terms of a context group add up, and with `step_loads` those of a step.
    """
    spec, inputs, routed = config.spec, forward_pass.inputs, forward_pass.routed
    if not routed:
        return inputs.copies.new_zeros(())
    if inputs.step_loads:
        loads = torch.stack([inputs.step_loads[layer] for layer in routed])
    else:
        loads = config.cp.sum(torch.stack(list(forward_pass.expert_loads().values())))
    by_layer = []
    for tiles in routed.values():
        by_tile = [tile.scores for tile in tiles.values() if tile.scores is not None]
        by_layer.append(reduce(torch.add, by_tile))
    scores = torch.stack(by_layer)
    tokens = (loads.sum(1, keepdim=True) / spec.experts_per_token).clamp(min=1)
    loss = spec.num_experts * (loads / tokens * (scores / tokens)).sum()
    # Every tensor-parallel rank has this loss, and their gradients are summed.
    return loss.detach() + (loss - loss.detach()) / config.tp.size
