"""The FLOPs that training needs, without recomputation."""

from dataclasses import replace

import torch
from torch import nn

from pulse_train.data.batching.micro_batcher import FlopCounts
from pulse_train.distributed.expert_parallel import ExpertParallel
from pulse_train.distributed.tensor_parallel import TensorParallel
from pulse_train.model.architecture import Architecture
from pulse_train.model.config import ModelConfig
from pulse_train.model.placement import placement_of
from pulse_train.model.roles import ParameterRole
from pulse_train.model.transformer import Transformer


def training_flops(config: ModelConfig) -> FlopCounts:
    """The FLOPs of the forward and the backward pass together, for the whole model.

    Each product of the forward pass has two in the backward pass, one for each factor's gradient.
    A frozen weight needs no gradient, and an adapter needs all three products.
    """
    spec = config.spec
    token, pair, label = (3 * forward for forward in spec.flops)
    if config.lora is None:
        return FlopCounts(token, pair, label)
    whole = replace(config, tp=TensorParallel(), ep=ExpertParallel(), quantization=None)
    *layers, head = Transformer(replace(whole, device=torch.device("meta"))).layers
    for parameter in (each for layer in layers for each in layer.parameters()):
        role = placement_of(parameter).role
        if role.is_lora:
            token += 3 * _product_flops(parameter, spec)
        elif role is ParameterRole.LINEAR and not parameter.requires_grad:
            token -= _product_flops(parameter, spec)
    if not head.get_parameter("weight").requires_grad:
        label -= spec.flops.label
    for parameter in head.parameters():
        if placement_of(parameter).role.is_lora:
            label += 3 * _product_flops(parameter, spec)
    return FlopCounts(token, pair, label)


def _product_flops(weight: nn.Parameter, spec: Architecture) -> float:
    """The FLOPs of one product with `weight` for one token, which passes only some experts."""
    if "expert" in placement_of(weight).shards:
        return 2 * weight.numel() * spec.experts_per_token / spec.num_experts
    return 2 * weight.numel()
