"""`ModelSpec`, the class that each model family derives from."""

from torch import nn

from pulse_train.model.architecture import Architecture
from pulse_train.model.config import ModelConfig
from pulse_train.model.layers.attention import Attention
from pulse_train.model.layers.block import TransformerBlock
from pulse_train.model.layers.embedding import Embedding
from pulse_train.model.layers.mlp import MLP
from pulse_train.model.layers.norm import RMSNorm


class ModelSpec(Architecture):
    """One model of a family. A file in `families/` subclasses this and overrides what differs.

    The default is a pre-norm decoder with rotary attention and a SwiGLU MLP, without biases. The
    methods here build its layers, and those of `Architecture` read its config.
    """

    def embedding(self, config: ModelConfig) -> Embedding:
        return Embedding(config)

    def block(self, config: ModelConfig, layer: int) -> TransformerBlock:
        """Build block number `layer`. Each layer gets the name that it has in the model's files."""
        return TransformerBlock(config, layer)

    def attention(self, config: ModelConfig, layer: int) -> nn.Module:
        return Attention(config, layer)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return MLP(config, f"{self.block_name(layer)}.mlp")

    def norm(self, config: ModelConfig, name: str) -> nn.Module:
        """Build a norm over the hidden size."""
        return RMSNorm(config, name)

    def carried(self, config: ModelConfig, layer: int) -> dict[str, int]:
        """The entries of `ForwardPass.carried` that were made before `layer` and are still needed.

        A pipeline sends them on. Each has its number of values for a row of the hidden states.
        """
        return {}
