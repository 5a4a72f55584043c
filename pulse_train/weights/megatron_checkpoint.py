"""A Megatron-DeepSpeed checkpoint of a Llama: the model that it describes, and its weights."""

import sys
from pathlib import Path
from typing import Any

from pulse_train.config.adapter import BaseOptions, LoraOptions
from pulse_train.config.megatron import ShapeOptions
from pulse_train.config.output import CheckpointOptions
from pulse_train.data.tokenization.tokenizer import Tokenizer
from pulse_train.errors import UserError
from pulse_train.launch.environment import process_info
from pulse_train.model.spec import ModelSpec
from pulse_train.printing import show
from pulse_train.weights.megatron_files import (
    arguments_in,
    is_megatron,
    load_state,
    rank_files,
    step_folder,
    weight_files,
)
from pulse_train.weights.megatron_weights import MegatronWeights

#: Arguments that change what the model computes, with the values that they have in a Llama.
_OF_A_LLAMA = {
    "normalization": "rmsnorm",
    "swiglu": True,
    "openai_gelu": False,
    "onnx_safe": False,
    "use_rotary_position_embeddings": True,
    "rotary_percent": 1.0,
    "apply_residual_connection_post_layernorm": False,
    "num_experts": [1],
}
#: Megatron's arguments, and the keys that say the same in a config.json.
_CONFIG_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "kv_channels": "head_dim",
    "max_position_embeddings": "max_position_embeddings",
}


class MegatronCheckpoint:
    """One step of a Megatron-DeepSpeed run: the model's shape, and a reader of its weights."""

    def __init__(self, path: Path, qkv_order: str | None = None) -> None:
        """Read the arguments. `path` is the folder of one step, or the one with `latest`."""
        self.folder, self._qkv_order = step_folder(path), qkv_order
        files = rank_files(self.folder)
        state = load_state(files[0]) if files else {}
        self._args, self._trained = arguments_in(state), bool(state.get("iteration"))
        info = state.get("universal_checkpoint_info") or {}
        #: The size of the vocabulary before Megatron padded it, or 0 if that is not recorded.
        self._tokens: int = info.get("original_vocab_size", 0)
        for name, value in _OF_A_LLAMA.items():
            if self._args.get(name, value) != value:
                raise UserError(
                    f"{self.folder} holds a model with {name} = {self._args[name]!r}. pulse-train "
                    f"reads only checkpoints of a Llama, which has {value!r}."
                )

    def config_json(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The keys of a Llama's config.json that the arguments decide."""
        args = self._args
        if not {"num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads"} <= {*args}:
            raise UserError(
                f"{self.folder} does not record the model's sizes. Give a --model with its "
                "config.json; that folder needs no weights."
            )
        rows = max(tokenizer.size, self._tokens)
        return {key: args[name] for name, key in _CONFIG_KEYS.items() if name in args} | {
            "vocab_size": min(rows, args.get("padded_vocab_size", rows)),
            "tie_word_embeddings": not args.get("untie_embeddings_and_output_weights"),
            **dict.fromkeys(["attention_bias", "mlp_bias"], bool(args.get("add_bias_linear"))),
            **self._constants(),
        }

    def weights(self, spec: ModelSpec, rope_by_flags: bool = False) -> MegatronWeights:
        """The weights of the model `spec`. The rows that pad the vocabulary are left out."""
        args, place = self._args, str(self.folder)
        if not spec.fits_megatron:
            raise UserError(
                f"{place} is a checkpoint of Megatron-DeepSpeed, which cannot hold a "
                f"{spec.model_type} model. Give --tokenizer in place of --model, to take the "
                "checkpoint's own model."
            )
        for name, value in (
            ("num_attention_heads", spec.num_heads),
            ("num_key_value_heads", spec.num_kv_heads),
        ):
            if args.get(name, value) != value:
                raise UserError(
                    f"{place} has {name} = {args[name]}, and the config of --model has {value}. "
                    "Give --tokenizer in place of --model, to take the checkpoint's own sizes."
                )
        if self._tokens > spec.vocab_size:
            raise UserError(
                f"{place} has {self._tokens} tokens, and the config of --model has "
                f"{spec.vocab_size}. Give the checkpoint's --tokenizer in place of --model."
            )
        self._refuse_unknown_order(spec)
        files = weight_files(self.folder, args.get("tensor_model_parallel_size", 1))
        weights = MegatronWeights(files, spec, self._qkv_order != "thirds", place)
        if process_info().rank == 0:
            for warning in self._warnings(spec, rope_by_flags):
                show(f"WARNING: {warning}", file=sys.stderr)
        return weights

    def _constants(self) -> dict[str, float]:
        return {
            "rms_norm_eps": self._args.get("layernorm_epsilon", 1e-5),
            "rope_theta": float(self._args.get("rope_theta", 10000)),
        }

    def _warnings(self, spec: ModelSpec, rope_by_flags: bool) -> list[str]:
        # A model that was converted from Hugging Face often has Megatron's defaults here in place
        # of its own values. So the config wins, and a difference is no error.
        used = spec.hf_config.rope_parameters | {"rms_norm_eps": spec.hf_config.rms_norm_eps}
        recorded = self._constants() | {"rope_type": "default"} if self._args else {}
        return [
            f"{self.folder} has {key} = {value}, but the {used[key]} of --model is used. To take "
            "the checkpoint's value, give --tokenizer in place of --model."
            for key, value in recorded.items()
            if used[key] != value and not (rope_by_flags and key.startswith("rope"))
        ]

    def _refuse_unknown_order(self, spec: ModelSpec) -> None:
        # That argument came with the change. The changed code cannot run grouped heads.
        changed = "ds_sequence_parallel_fpdt" in self._args and spec.num_heads == spec.num_kv_heads
        if changed and self._trained and self._qkv_order is None:
            raise UserError(
                f"{self.folder} does not record the order of its Q, K and V. Add --qkv-order "
                "thirds if Megatron-DeepSpeed has trained it since December 2024, and --qkv-order "
                "heads if not. With the wrong order, the loss is high."
            )


def checkpoint_to_load(options: ShapeOptions) -> MegatronCheckpoint | None:
    """The Megatron-DeepSpeed checkpoint that `--load` names, if it names one."""
    load = options.load if isinstance(options, CheckpointOptions) else None
    if load is None:
        return None
    path = Path(load).expanduser()
    if not is_megatron(path):
        return None
    new_adapter = isinstance(options, LoraOptions) and options.lora_rank
    if new_adapter or (isinstance(options, BaseOptions) and options.adapter):
        raise UserError(
            f"--load {load} is a checkpoint of Megatron-DeepSpeed, and an adapter needs a base "
            "that peft can load. Make one with `pulse-train export`, and give it as --model."
        )
    return MegatronCheckpoint(path, options.qkv_order)
