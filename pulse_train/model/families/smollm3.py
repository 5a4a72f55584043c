"""SmolLM3: Llama, in which some layers have no rotary embedding."""

from torch import nn

from pulse_train.model.config import ModelConfig
from pulse_train.model.layers.attention import Attention
from pulse_train.model.layers.mlp import MLP
from pulse_train.model.layers.rotary import RotaryEmbedding
from pulse_train.model.spec import ModelSpec


class SmolLM3(ModelSpec):
    """Reads the config and builds the layers of SmolLM3."""

    model_type = "smollm3"
    reads = ("no_rope_layers",)
    reads_layer_types = True

    def attention(self, config: ModelConfig, layer: int) -> nn.Module:
        bias = self.hf_config.attention_bias
        return Attention(config, layer, qkv_bias=bias, output_bias=bias)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return MLP(config, f"{self.block_name(layer)}.mlp", bias=self.hf_config.mlp_bias)

    def unsupported(self) -> str | None:
        if len(self.hf_config.no_rope_layers) < self.num_layers:
            return "no_rope_layers with fewer entries than layers"
        return super().unsupported()

    def rotary(self, layer: int) -> RotaryEmbedding | None:
        # In spite of its name, the list has a 1 for each layer that does rotate.
        return super().rotary(layer) if self.hf_config.no_rope_layers[layer] else None
