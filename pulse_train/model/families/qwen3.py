"""The dense Qwen 3: a norm on each query and key head, and a sliding window in some layers."""

from pulse_train.model.config import ModelConfig
from pulse_train.model.layers.attention import Attention
from pulse_train.model.spec import ModelSpec


class Qwen3(ModelSpec):
    """Reads the config and builds the layers of the dense Qwen 3 models."""

    model_type = "qwen3"
    reads_layer_types = True
    derives_head_dim = False

    def attention(self, config: ModelConfig, layer: int) -> Attention:
        bias = self.hf_config.attention_bias
        return Attention(config, layer, qkv_bias=bias, output_bias=bias, qk_norm=True)
