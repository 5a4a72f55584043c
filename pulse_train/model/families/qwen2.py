"""Qwen 2 and 2.5: biases on the query, key and value, and a sliding window in some layers."""

from pulse_train.model.config import ModelConfig
from pulse_train.model.layers.attention import Attention
from pulse_train.model.spec import ModelSpec


class Qwen2(ModelSpec):
    """Reads the config and builds the layers of Qwen 2 and 2.5."""

    model_type = "qwen2"
    fits_megatron = True
    reads_layer_types = True

    def attention(self, config: ModelConfig, layer: int) -> Attention:
        return Attention(config, layer, qkv_bias=True)
