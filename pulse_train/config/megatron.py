"""Flags that pulse-train does not need, but accepts because Megatron launch scripts pass them."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from pulse_train.config.options import Options, explicit, flag, option
from pulse_train.errors import UserError


def _hidden_option(**rules: Any) -> Any:
    return option(None, "", hidden=True, **rules)


@dataclass(kw_only=True)
class ShapeOptions(Options):
    """The model's sizes. They must match --model, or with --from-scratch they define the model."""

    num_layers: int | None = _hidden_option(minimum=1)
    hidden_size: int | None = _hidden_option(minimum=1)
    ffn_hidden_size: int | None = _hidden_option(minimum=1)
    num_attention_heads: int | None = _hidden_option(minimum=1)
    num_key_value_heads: int | None = _hidden_option(minimum=1)
    max_position_embeddings: int | None = _hidden_option(minimum=1)
    untie_embeddings_and_output_weights: bool | None = _hidden_option()
    use_rotary_position_embeddings: bool | None = _hidden_option()
    swiglu: bool | None = _hidden_option()
    normalization: Literal["rmsnorm", "layernorm"] | None = _hidden_option()
    disable_bias_linear: bool | None = _hidden_option()
    # Megatron-DeepSpeed has had two orders of Q, K and V, and a checkpoint does not say which.
    qkv_order: Literal["heads", "thirds"] | None = _hidden_option()

    def check(self) -> None:
        super().check()
        if self.normalization == "layernorm":
            raise UserError("--normalization layernorm: Llama-family models use rmsnorm.")
        for name in ("swiglu", "use_rotary_position_embeddings"):
            if getattr(self, name) is False:
                raise UserError(f"{flag(name)} cannot be turned off in a Llama-family model.")


@dataclass(kw_only=True)
class IdleOptions(Options):
    """These flags are accepted and have no effect."""

    tokenizer_type: str | None = _hidden_option()
    data_impl: str | None = _hidden_option()
    num_workers: int | None = _hidden_option()
    use_flash_attn: bool | None = _hidden_option()
    use_flash_attn_v2: bool | None = _hidden_option()
    query_key_layer_scaling: bool | None = _hidden_option()
    masked_softmax_fusion: bool | None = _hidden_option()
    bias_gelu_fusion: bool | None = _hidden_option()
    bias_dropout_fusion: bool | None = _hidden_option()
    gradient_accumulation_fusion: bool | None = _hidden_option()


@dataclass(kw_only=True)
class SynonymOptions(Options):
    """Megatron's flags for something that another of our flags does, or that is always on."""

    deepspeed: bool = option(False, "", hidden=True)
    pipeline_parallel: bool = option(True, "", hidden=True)
    remote_device: Literal["none", "cpu"] = option("none", "", hidden=True)
    deepspeed_activation_checkpointing: bool = option(False, "", hidden=True)
    # "selective" recomputes only the attention weights. We never store those, so it does nothing.
    recompute_granularity: Literal["full", "selective"] | None = _hidden_option()
    # With "uniform", --recompute-num-layers is the size of a group, and all groups are recomputed.
    recompute_method: str | None = _hidden_option()
    exit_signal_handler: bool = option(False, "", hidden=True)


def idle_flags(config: IdleOptions) -> list[str]:
    """The flags that the user gave and that have no effect."""
    given = explicit(config)
    names = [field.name for field in fields(IdleOptions) if field.name in given]
    return [flag(f"no_{name}" if given[name] is False else name) for name in names]
