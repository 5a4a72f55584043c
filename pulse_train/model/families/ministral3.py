"""Ministral 3 and Devstral 2: Mistral, with queries that grow at far positions."""

from torch import Tensor, nn

from pulse_train.model.config import ModelConfig
from pulse_train.model.families.mistral import Mistral
from pulse_train.model.forward_pass import ForwardPass
from pulse_train.model.layers.attention import Attention


class AttentionWithTemperature(Attention):
    """Scales the queries by the logarithm of their position, counted in original lengths."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        rope = config.spec.hf_config.rope_parameters
        self.beta = rope["llama_4_scaling_beta"]
        self.span = rope["original_max_position_embeddings"]

    def query_scale(self, forward_pass: ForwardPass) -> Tensor | None:
        if max(forward_pass.inputs.full_lengths) <= self.span:
            return None
        spans = forward_pass.inputs.positions // self.span
        return 1 + self.beta * spans.float().log1p()[:, None, None]


class Ministral3(Mistral):
    """Reads the config and builds the layers of Ministral 3 and Devstral 2."""

    model_type = "ministral3"
    fits_megatron = False
    reads_layer_types = False
    derives_head_dim = False

    def attention(self, config: ModelConfig, layer: int) -> nn.Module:
        return AttentionWithTemperature(config, layer)

    def unsupported(self) -> str | None:
        for key in ("llama_4_scaling_beta", "original_max_position_embeddings"):
            if self.hf_config.rope_parameters.get(key) is None:
                return f"rope_parameters without {key}"
        return super().unsupported()
