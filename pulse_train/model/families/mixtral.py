"""Mixtral: a mixture of experts in place of each MLP, and a sliding window in every layer."""

from typing import Any

from pulse_train.model.config import ModelConfig
from pulse_train.model.layers.moe import ExpertFormat, MixtureOfExperts
from pulse_train.model.spec import ModelSpec


class Mixtral(ModelSpec):
    """Reads the config and builds the layers of Mixtral."""

    model_type = "mixtral"

    def __init__(self, config_json: dict[str, Any], hf_config: Any) -> None:
        super().__init__(config_json, hf_config)
        self.lora_aliases = {"w1": "gate_up_proj", "w3": "gate_up_proj", "w2": "down_proj"}
        count, chosen = hf_config.num_local_experts, hf_config.num_experts_per_tok
        self.set_experts(count, chosen, self.intermediate_size)
        self.windows = (hf_config.sliding_window,) * self.num_layers

    def mlp(self, config: ModelConfig, layer: int) -> MixtureOfExperts:
        name = f"{self.block_name(layer)}.block_sparse_moe"
        return MixtureOfExperts(config, name, layer, ExpertFormat(gate_up=("w1", "w3"), down="w2"))

    def transformers_name(self, name: str) -> str:
        return name.replace(".block_sparse_moe.", ".mlp.")
