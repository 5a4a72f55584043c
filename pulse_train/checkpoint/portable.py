"""Rewrites a model's small files so that transformers 4 and 5, peft and llama.cpp read them alike.

It works on the files alone, so it also corrects those that an older checkpoint has stored.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pulse_train.data.tokenization.tokenizer import EOS_IN_TRAINING, auto_tokenizer

_TOKENIZER_CONFIG = "tokenizer_config.json"
_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
#: A reply that no template writes by itself, so that it can be found in the rendered text.
_REPLY = "qz7reply7zq"


def as_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def with_rope(config: Mapping[str, Any], rope: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with the settings `rope` under the keys that transformers 4 reads.

    Version 5 reads those too. Its own key is kept if it is there, and is given the same values.
    Settings that those keys cannot hold stay as they are written: those inside a `text_config`,
    those for each type of layer, those for a part of each head, and longrope's.
    """
    partial = rope.get("partial_rotary_factor", 1) != 1 or "mrope_section" in rope
    if "text_config" in config or partial or rope.get("rope_type") in (None, "longrope"):
        return dict(config)
    scaling = {k: v for k, v in rope.items() if k not in ("rope_theta", "partial_rotary_factor")}
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        original = rope["original_max_position_embeddings"]
        scaling["factor"] = config["max_position_embeddings"] / original
    keys = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }
    if "rope_parameters" in config:
        keys["rope_parameters"] = {**rope, **scaling}
    return {**config, **keys}


def with_older_settings(generation: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Add the generation settings that an older folder has in its `config.json`.

    transformers reads them only if there is no generation config, and an export always has one.
    """
    from transformers import GenerationConfig

    if not all(key.endswith("_token_id") for key in generation):
        return dict(generation)
    known = GenerationConfig().to_dict().keys() - {"transformers_version", "_from_model_config"}
    return {k: v for k, v in config.items() if k in known and v is not None} | dict(generation)


def stop_ids_of(generation: Mapping[str, Any]) -> list[int]:
    stops = generation.get("eos_token_id")
    if stops is None:
        return []
    return stops if isinstance(stops, list) else [stops]


def with_portable_tokenizer(files: Mapping[str, bytes], dialogues: bool) -> dict[str, bytes]:
    """Return `files` with a tokenizer config under which `tokenizer.json` is read as it is.

    If the model was trained on `dialogues`, the token that ends its turn becomes the EOS.
    """
    backend = json.loads(files["tokenizer.json"])
    config = _generic_config(json.loads(files[_TOKENIZER_CONFIG]), backend)
    loaded = _load({**files, _TOKENIZER_CONFIG: as_json(config)})
    if json.loads(loaded.backend_tokenizer.to_str()) != backend:
        # Beside a Qwen2 config, transformers 5 builds Qwen's tokenizer whatever the files say.
        # Only this key makes it read tokenizer.json instead. It gives no permission to run code.
        config = dict.fromkeys(["unk_token", "pad_token"]) | config | {"trust_remote_code": True}
    config["add_bos_token"] = loaded.backend_tokenizer.encode("a").ids[:1] == [loaded.bos_token_id]
    if dialogues or EOS_IN_TRAINING in config:
        stops = stop_ids_of(json.loads(files["generation_config.json"]))
        end = _end_of_turn(loaded, stops)
        if end not in (None, config["eos_token"]):
            config |= {"eos_token": end, EOS_IN_TRAINING: {end: config["eos_token"]}}
    # With mistral-common installed, transformers 5 would prefer this file to the trained template.
    files = {name: content for name, content in files.items() if name != "tekken.json"}
    return {**files, _TOKENIZER_CONFIG: as_json(config), **_older_files(config, backend)}


def _generic_config(config: dict[str, Any], backend: dict[str, Any]) -> dict[str, Any]:
    """Name the generic class. A model's own class rebuilds parts, differently in each version."""
    import transformers

    own_class = getattr(transformers, config["tokenizer_class"], None)
    config.setdefault("padding_side", getattr(own_class, "padding_side", "right"))
    # These name files that are not exported.
    config = {k: v for k, v in config.items() if k not in ("auto_map", "fast_tokenizer_files")}
    # Version 4 needs a mapping under this key. Both versions read the list under its older name.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    # Version 4 overwrites the pre-tokenizer's value with this one.
    if "add_prefix_space" in (backend["pre_tokenizer"] or {}):
        config["add_prefix_space"] = backend["pre_tokenizer"]["add_prefix_space"]
    return config | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # Version 4 would add token_type_ids, which `generate` refuses.
        "model_input_names": ["input_ids", "attention_mask"],
        # Beside a tokenizer.model, llama.cpp's converter looks for the added tokens here.
        "added_tokens_decoder": {
            str(token["id"]): {key: value for key, value in token.items() if key != "id"}
            for token in backend["added_tokens"]
        },
    }


def _load(files: Mapping[str, bytes]) -> Any:
    with TemporaryDirectory() as scratch:
        for name, content in files.items():
            if name in ("config.json", "tokenizer.json", _TOKENIZER_CONFIG) or ".jinja" in name:
                Path(scratch, name).parent.mkdir(exist_ok=True)
                Path(scratch, name).write_bytes(content)
        return auto_tokenizer(Path(scratch))


def _end_of_turn(tokenizer: Any, stops: list[int]) -> str | None:
    """Return the first stop token that the chat template writes after a reply."""
    # A template that writes `eos_token` would give other tokens with another EOS.
    if not tokenizer.chat_template or "eos_token" in str(tokenizer.chat_template):
        return None
    user, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}
    # Some templates end a reply only with the start of the next turn.
    for messages in ([user, reply], [user, reply, user]):
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # A template is a program, and may raise anything.
            return None
        for id in tokenizer.encode(text.partition(_REPLY)[2], add_special_tokens=False):
            if id in stops:
                return tokenizer.convert_ids_to_tokens(id)
    return None


def _older_files(config: dict[str, Any], backend: dict[str, Any]) -> dict[str, bytes]:
    """transformers 5 no longer writes these two files, but other programs still read them."""
    names = [*_NAMED_TOKENS, "additional_special_tokens"]
    files = {"special_tokens_map.json": {name: config[name] for name in names if config.get(name)}}
    size = len(backend["model"]["vocab"])
    added = {each["content"]: each["id"] for each in backend["added_tokens"] if each["id"] >= size}
    if added:
        files["added_tokens.json"] = added
    return {name: as_json(content) for name, content in files.items()}
