"""OLMo 2 and Olmo 3: norms after each layer only, and one norm over all query or key heads."""

from torch import nn

from pulse_train.model.config import ModelConfig
from pulse_train.model.layers.attention import Attention
from pulse_train.model.layers.block import TransformerBlock
from pulse_train.model.layers.norm import AllHeadsRMSNorm
from pulse_train.model.spec import ModelSpec


class Olmo2(ModelSpec):
    """Reads the config and builds the layers of OLMo 2."""

    model_type = "olmo2"

    def block(self, config: ModelConfig, layer: int) -> TransformerBlock:
        after = "post_attention_layernorm", "post_feedforward_layernorm"
        return TransformerBlock(config, layer, before=None, after=after)

    def attention(self, config: ModelConfig, layer: int) -> nn.Module:
        bias = self.hf_config.attention_bias
        attention = Attention(config, layer, qkv_bias=bias, output_bias=bias)
        q, k, _ = attention.projections()
        attention.q_norm = AllHeadsRMSNorm(config, f"{attention.name}.q_norm", q.width, q.share)
        attention.k_norm = AllHeadsRMSNorm(config, f"{attention.name}.k_norm", k.width, k.share)
        return attention

    @property
    def tensor_limit(self) -> tuple[int, str]:
        # A key head on two ranks would count twice in the norm.
        return self.num_kv_heads, "key-value heads"


class Olmo3(Olmo2):
    """It adds a sliding window in some layers, whose rope is not scaled."""

    model_type = "olmo3"
    reads_layer_types = True
