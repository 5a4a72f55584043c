"""The routers' load-balancing loss, from what each router has noted about its tokens."""

from functools import reduce
from operator import add

import torch
from torch import Tensor

from pulse_train.model.config import ModelConfig
from pulse_train.model.inputs import ModelInputs


def balancing_loss(config: ModelConfig, batch: ModelInputs) -> Tensor:
    """The Switch Transformer's loss, summed over this stage's routers.

    In balance, a router's loss equals its experts for each token. The result is the term of this
    rank's tokens, so the terms of a context group add up, and with `step_loads` those of a step.
    """
    spec, layers = config.spec, list(batch.routed)
    if not layers:
        return batch.copies.new_zeros(())
    if batch.step_loads:
        loads = torch.stack([batch.step_loads[layer] for layer in layers])
    else:
        loads = config.cp.sum(torch.stack(list(batch.expert_loads.values())))
    sums = (reduce(add, (t.scores for t in tiles.values())) for tiles in batch.routed.values())
    scores = torch.stack([each for each in sums if each is not None])
    tokens = (loads.sum(1, keepdim=True) / spec.experts_per_token).clamp(min=1)
    loss = spec.num_experts * (loads / tokens * (scores / tokens)).sum()
    # Every tensor-parallel rank has this loss, and their gradients are summed.
    return loss.detach() + (loss - loss.detach()) / config.tp.size
