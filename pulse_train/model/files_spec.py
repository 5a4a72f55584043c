"""The half of a `ModelSpec` that describes a model's files: its config and its tensors' names."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

#: Where the language model lies in a loaded transformers model that has towers.
_NESTED = "model.language_model."


class Multimodal(NamedTuple):
    """The model in which a family's language model is published with vision or audio towers."""

    model_type: str
    #: The names in its files of the language model and of the head.
    prefix: str = _NESTED
    head: str = "lm_head."


class FilesSpec:
    #: As in `config.json`. On a model with towers, it becomes that of the whole.
    model_type: str
    multimodal: ClassVar[Multimodal | None] = None
    #: Whether the files hold a layer's experts as stacks, and not as one matrix for each.
    stacks_experts: ClassVar[bool] = False
    #: Further names that `--lora-target-modules` accepts, and the module that each one means.
    lora_aliases: Mapping[str, str] = {}
    #: Whether a Megatron-DeepSpeed checkpoint can hold this family's weights.
    fits_megatron: ClassVar[bool] = False
    #: Whether published configs name code of their own, which transformers has since taken in.
    outgrew_own_code: ClassVar[bool] = False

    def __init__(self, config_json: dict[str, Any], hf_config: Any) -> None:
        self.config_json, self.whole_config = config_json, hf_config
        self.prefix, head, self.has_towers = "model.", "lm_head.", False
        #: The language model's part of the two.
        self.text_json, self.hf_config = config_json, hf_config
        if self.multimodal and config_json["model_type"] == self.multimodal.model_type:
            (self.model_type, self.prefix, head), self.has_towers = self.multimodal, True
            self.text_json = config_json.get("text_config") or {}
            self.hf_config = hf_config.text_config
        self.embedding_weight, self.head_weight = (
            f"{self.prefix}embed_tokens.weight",
            f"{head}weight",
        )
        #: The names of further tables with a row for each token.
        self.token_tables: tuple[str, ...] = ()
        outer = self.has_towers and "tie_word_embeddings" in config_json
        self.tied: bool = (hf_config if outer else self.hf_config).tie_word_embeddings
        #: The config's `quantization_config`, if the files' weights are expanded on loading.
        self.stored_quantization: dict[str, Any] | None = None

    @classmethod
    def transformers_type(cls, config_json: dict[str, Any]) -> str:
        """The `model_type` as which transformers reads this config from a folder."""
        return config_json["model_type"]

    def with_settings(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Return `config_json` with these settings of the language model changed."""
        if not self.has_towers:
            return self.config_json | changes
        repeated = {*self.config_json, "tie_word_embeddings"}
        outer = {key: value for key, value in changes.items() if key in repeated}
        return self.config_json | outer | {"text_config": self.text_json | changes}

    def block_name(self, layer: int) -> str:
        return f"{self.prefix}layers.{layer}"

    def transformers_name(self, name: str) -> str:
        """Translate a name in the model's files to the name in a loaded transformers model."""
        if not self.multimodal:
            return name
        _, prefix, head = self.multimodal
        for old, new in (prefix, _NESTED if self.has_towers else "model."), (head, "lm_head."):
            if f"{name}.".startswith(old):
                return (new + f"{name}.".removeprefix(old))[:-1]
        return name

    def passes_through(self, name: str) -> bool:
        """Whether this tensor of the files takes no part in training, and is exported as it is."""
        trained = (_NESTED, "lm_head.")
        return self.has_towers and not self.transformers_name(name).startswith(trained)
