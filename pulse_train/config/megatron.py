"""Megatron's flags that pulse-train has no need of, for the launch scripts that pass them."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from pulse_train.config.options import Options, explicit, flag, option
from pulse_train.errors import UserError


def _unlisted(**rules: Any) -> Any:
    return option(None, "", hidden=True, **rules)


@dataclass(kw_only=True)
class ShapeOptions(Options):
    """Checked against --model or, with --from-scratch, describing the new model."""

    num_layers: int | None = _unlisted(minimum=1)
    hidden_size: int | None = _unlisted(minimum=1)
    ffn_hidden_size: int | None = _unlisted(minimum=1)
    num_attention_heads: int | None = _unlisted(minimum=1)
    num_key_value_heads: int | None = _unlisted(minimum=1)
    max_position_embeddings: int | None = _unlisted(minimum=1)
    untie_embeddings_and_output_weights: bool | None = _unlisted()
    use_rotary_position_embeddings: bool | None = _unlisted()
    swiglu: bool | None = _unlisted()
    normalization: Literal["rmsnorm", "layernorm"] | None = _unlisted()
    disable_bias_linear: bool | None = _unlisted()

    def check(self) -> None:
        super().check()
        if self.normalization == "layernorm":
            raise UserError("--normalization layernorm: Llama-family models use rmsnorm.")
        for name in ("swiglu", "use_rotary_position_embeddings"):
            if getattr(self, name) is False:
                raise UserError(f"{flag(name)} cannot be turned off in a Llama-family model.")


@dataclass(kw_only=True)
class IdleOptions(Options):
    """Accepted, and without effect."""

    tokenizer_type: str | None = _unlisted()
    data_impl: str | None = _unlisted()
    num_workers: int | None = _unlisted()
    use_flash_attn: bool | None = _unlisted()
    use_flash_attn_v2: bool | None = _unlisted()
    recompute_method: str | None = _unlisted()
    query_key_layer_scaling: bool | None = _unlisted()
    masked_softmax_fusion: bool | None = _unlisted()
    bias_gelu_fusion: bool | None = _unlisted()
    bias_dropout_fusion: bool | None = _unlisted()
    gradient_accumulation_fusion: bool | None = _unlisted()


@dataclass(kw_only=True)
class SynonymOptions(Options):
    """Megatron's ways to ask for what another flag gives, or for what is always on."""

    deepspeed: bool = option(False, "", hidden=True)
    pipeline_parallel: bool = option(True, "", hidden=True)
    remote_device: Literal["none", "cpu"] = option("none", "", hidden=True)
    deepspeed_activation_checkpointing: bool = option(False, "", hidden=True)
    # Selective recomputation is of the attention weights, which are never kept.
    recompute_granularity: Literal["full", "selective"] | None = _unlisted()
    exit_signal_handler: bool = option(False, "", hidden=True)


def idle_flags(config: IdleOptions) -> list[str]:
    """Those of the given flags that have no effect here."""
    given = explicit(config)
    names = [field.name for field in fields(IdleOptions) if field.name in given]
    return [flag(f"no_{name}" if given[name] is False else name) for name in names]
