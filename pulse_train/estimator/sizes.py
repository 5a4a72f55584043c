"""What each pipeline stage holds, counted on the real model, built without memory."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from pulse_train.distributed.tensor_parallel import TensorParallel
from pulse_train.estimator.blocks import BlockSizes, block_sizes
from pulse_train.model.config import ModelConfig
from pulse_train.model.placement import placement_of
from pulse_train.model.roles import ParameterRole
from pulse_train.model.transformer import Transformer, blocks_by_stage


class StageSizes(NamedTuple):
    """The sizes on a stage's first tensor-parallel rank, which has the most, before ZeRO."""

    number: int
    first: bool
    last: bool
    #: Each kind of block, and how many the stage has of it.
    kinds: tuple[tuple[BlockSizes, int], ...]
    #: The bytes of all weights, and of the largest tensor among them.
    weights: int
    largest_weight: int
    #: The number of weights that DeepSpeed trains, and of those in its largest tensor.
    trained: int
    largest_trained: int
    #: Under expert parallelism, the trained weights of the rank's experts. They are not in
    #: `trained`, because they have an optimizer of their own.
    trained_experts: int
    #: The bytes of each tensor, and the number of weights in each trained one.
    weight_sizes: tuple[int, ...]
    trained_sizes: tuple[int, ...]
    #: The values for each token beside the hidden state, before the blocks and after them.
    carried: tuple[int, int]

    @property
    def blocks(self) -> int:
        return sum(count for _, count in self.kinds)


class LayerSizes:
    """One tensor-parallel rank's share of all layers. Raises `UserError` for a split that fails."""

    def __init__(self, model: ModelConfig, tensor: int) -> None:
        model = replace(model, tp=TensorParallel(0, tensor), device=torch.device("meta"))
        self._model, layers = model, Transformer(model).layers
        self._parameters = [list(layer.parameters()) for layer in layers]
        self._blocks = [block_sizes(model, block) for block in layers[1:-1]]
        #: The different blocks of the whole model.
        self.kinds = list(dict.fromkeys(self._blocks))
        self.vocabulary = len(model.tp.share(model.spec.vocab_size))
        self.trains_head = layers[-1].get_parameter("weight").requires_grad
        #: The number of weights in the embedding's largest trained table.
        self.trained_table = max(
            each.numel() * each.requires_grad
            for each in self._parameters[0]
            if placement_of(each).role in (ParameterRole.EMBEDDING, ParameterRole.LAYER_EMBEDDING)
        )

    def stages(self, count: int, expert: int) -> list[StageSizes]:
        """Of stages that are alike, list only the first, which holds the most micro-batches.

        `expert` ranks divide each stack of experts evenly, so the model is not built again.
        """
        stages: dict[object, StageSizes] = {}
        for number, blocks in enumerate(blocks_by_stage(self._model.spec, count)):
            first, last = number == 0, number == count - 1
            kinds = Counter(self._blocks[blocks.start : blocks.stop]).items()
            carried = self._carried(blocks.start), self._carried(blocks.stop)
            if (key := (first, last, frozenset(kinds), carried)) in stages:
                continue
            layers = self._parameters[blocks.start + 1 - first : blocks.stop + 1 + last]
            # A tied embedding is one tensor in two layers.
            held = {id(parameter): parameter for layer in layers for parameter in layer}.values()
            divided = {id(each) for each in held if expert > 1 and _in_experts(each)}
            sizes = tuple(each.nbytes // (expert if id(each) in divided else 1) for each in held)
            training = [each for each in held if each.requires_grad]
            trained = tuple(each.numel() for each in training if id(each) not in divided)
            experts = sum(each.numel() for each in training if id(each) in divided) // expert
            counts = (sum(sizes), max(sizes), sum(trained), max(trained, default=0), experts)
            stages[key] = StageSizes(
                number, first, last, tuple(kinds), *counts, sizes, trained, carried
            )
        return list(stages.values())

    def _carried(self, layer: int) -> int:
        return sum(self._model.spec.carried(self._model, layer).values())


def _in_experts(parameter: nn.Parameter) -> bool:
    return "expert" in placement_of(parameter).shards
