"""The weights in a Hugging Face model folder, checked against the model's config."""

from pathlib import Path

import torch

from pulse_train.errors import UserError
from pulse_train.hub import ModelFolder, read_json
from pulse_train.model.config import ModelConfig
from pulse_train.model.spec import ModelSpec
from pulse_train.model.tensors import TensorSpec, tensor_specs
from pulse_train.weights.expanded import expand
from pulse_train.weights.files import FileWeights, StoredTensor
from pulse_train.weights.fingerprint import row_blocks
from pulse_train.weights.names import published_names

#: The files that hold or list a model's weights, in the order in which transformers prefers them.
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
#: Older versions of transformers saved these tables, which follow from the config.
_DERIVED = tuple(f"rotary_emb.{name}" for name in ("inv_freq", "cos_cached", "sin_cached"))


def open_model(folder: ModelFolder, spec: ModelSpec) -> FileWeights:
    weights, wanted = FileWeights(*fetch_weights(folder)), tensor_specs(ModelConfig(spec))
    tensors, embedding, head = weights.tensors, spec.embedding_weight, spec.head_weight
    for key in [key for key in tensors if key.endswith(_DERIVED)]:
        del tensors[key]
    if spec.stored_quantization:
        expand(weights, spec.stored_quantization)
    for key, name in published_names(tensors, spec, wanted).items():
        if name not in tensors:
            tensors[name] = tensors.pop(key)
    _accept_transformers_names(tensors, list(wanted.values()), spec)
    for key in sorted(filter(spec.passes_through, tensors.keys() - wanted.keys() - {head})):
        stored = weights.passed_through[key] = tensors.pop(key)
        if stored.dtype is None:
            raise UserError(
                f"{stored.file}: pulse-train cannot copy {key} to an export, because it does not "
                "know its type. Give the original model."
            )
    if spec.tied and head in tensors:
        shape = tensors.setdefault(embedding, tensors[head]).shape
        equal = tensors[head].shape == shape and all(
            torch.equal(weights.read(block), weights.read(block._replace(name=embedding)))
            for block in row_blocks(head, shape)
        )
        if not equal:
            raise UserError(
                f"{folder.name} ties its embeddings, but holds a {head} that differs from them. "
                "Set tie_word_embeddings to false in its config.json."
            )
        del tensors[head]
    weights.check({name: tensor.shape for name, tensor in wanted.items()}, folder.name)
    return weights


def _accept_transformers_names(
    tensors: dict[str, StoredTensor], wanted: list[TensorSpec], spec: ModelSpec
) -> None:
    """Rename tensors that were saved as transformers holds them, with the experts in stacks."""
    keys, stacks = {spec.transformers_name(key): key for key in tensors}, set()
    for tensor in (tensor for tensor in wanted if tensor.name not in tensors):
        if key := keys.get(spec.transformers_name(tensor.name)):
            tensors[tensor.name] = tensors.pop(key)
        elif tensor.stacked and (key := keys.get(spec.transformers_name(tensor.module))):
            tensors[key].check(tensor.stacked.shape)
            stacks.add(key)
            tensors[tensor.name] = tensors[key]._replace(shape=tensor.shape, within=tensor.stacked)
    for key in stacks:
        del tensors[key]


def fetch_weights(folder: ModelFolder) -> tuple[list[Path], dict[str, Path]]:
    """Download the weights if need be. Returns their files, and each tensor's file by the index."""
    if (chosen := folder.first_of(*WEIGHT_FILES)) is None:
        if folder.on_hub and not folder.listed:
            raise UserError(
                f"{folder.flag} {folder.name}: the cache lacks its weights, and the hub was not "
                f"read. Run `hf download {folder.name} --revision {folder.commit}` where it can be."
            )
        raise UserError(
            f"{folder.flag} {folder.name} holds no weights (model.safetensors or "
            "pytorch_model.bin). To start from random weights, add --from-scratch."
        )
    folder.fetch(chosen)
    if not chosen.endswith(".json"):
        return [folder.path / chosen], {}
    index = read_json(folder.path / chosen).get("weight_map")
    if not (isinstance(index, dict) and all(isinstance(file, str) for file in index.values())):
        raise UserError(f"{folder.path / chosen} needs a weight_map from tensors to file names.")
    shards = sorted(set(index.values()))
    folder.fetch(*shards)
    return [folder.path / s for s in shards], {key: folder.path / s for key, s in index.items()}
