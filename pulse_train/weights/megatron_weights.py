"""The weights in a Megatron-DeepSpeed checkpoint, under their names in Hugging Face's files.

Megatron's rotary embedding pairs the two halves of a head, as transformers' does. So rows only
move between tensors and ranks, and never within a head.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pulse_train.errors import UserError
from pulse_train.model.config import ModelConfig
from pulse_train.model.placement import TensorSlice, slices
from pulse_train.model.spec import ModelSpec
from pulse_train.model.tensors import tensor_specs
from pulse_train.weights.files import FLOATS, FileWeights, StoredTensor
from pulse_train.weights.megatron_files import tensors_in


class _Module(NamedTuple):
    """One of Megatron's modules, and how its weight maps to transformers'."""

    #: The modules of transformers that it holds, in the order of its rows.
    parts: tuple[str, ...]
    #: How the tensor-parallel ranks divide its weight. `vocabulary` is by rows, after padding.
    split: Literal["rows", "columns", "vocabulary"] | None = None
    #: Whether the parts alternate, once for each key-value head.
    grouped: bool = False


_Q, _K, _V = (f"self_attn.{letter}_proj" for letter in "qkv")
_IN_A_BLOCK = {
    "input_layernorm": _Module(("input_layernorm",)),
    "self_attention.query_key_value": _Module((_Q, _K, _V), "rows", grouped=True),
    # Until November 2023, a model with grouped heads had these two in place of the one above.
    "self_attention.query": _Module((_Q,), "rows"),
    "self_attention.key_value": _Module((_K, _V), "rows", grouped=True),
    "self_attention.dense": _Module(("self_attn.o_proj",), "columns"),
    "post_attention_layernorm": _Module(("post_attention_layernorm",)),
    # Each rank has its own rows of the gate, and then its own rows of the other half.
    "mlp.dense_h_to_4h": _Module(("mlp.gate_proj", "mlp.up_proj"), "rows"),
    "mlp.dense_4h_to_h": _Module(("mlp.down_proj",), "columns"),
}
_EMBEDDING, _HEAD = (_Module((name,), "vocabulary") for name in ("model.embed_tokens", "lm_head"))
_NORM = _Module(("model.norm",))
#: Each has one name in a pipeline's layer file, and another in a whole model.
_AROUND_THE_BLOCKS = {
    "word_embeddings": _EMBEDDING,
    "language_model.embedding.word_embeddings": _EMBEDDING,
    "": _NORM,
    "language_model.encoder.final_layernorm": _NORM,
    "lm_head": _HEAD,
    "language_model.output_layer": _HEAD,
}
_BLOCK_OF_A_WHOLE_MODEL = re.compile(r"language_model\.encoder\.layers\.(\d+)\.(.+)")
#: A pipeline begins with a cast and the embedding.
_LAYERS_BEFORE_THE_BLOCKS = 2


class _Place(NamedTuple):
    """Where the ranks keep one tensor."""

    files: list[Path]
    key: str
    #: The axis that they divide, and how much of it each has. None if each has the whole tensor.
    axis: int | None = None
    share: int = 0
    #: Of every `period` rows in a file, the `width` rows from `offset` on belong to the tensor.
    period: int = 1
    offset: int = 0
    width: int = 1


class MegatronWeights(FileWeights):
    """A slice is read from the files of only those ranks that hold a part of it."""

    def __init__(
        self, files: dict[int | None, list[Path]], spec: ModelSpec, grouped_qkv: bool, place: str
    ) -> None:
        """`weight_files` gives the `files`. Without `grouped_qkv`, a rank has Q, then K, then V."""
        super().__init__([])
        self._spec, self._grouped_qkv = spec, grouped_qkv
        self._shapes = {name: t.shape for name, t in tensor_specs(ModelConfig(spec)).items()}
        self._places: dict[str, _Place] = {}
        # Tensors are read layer by layer, so the files of one layer stay mapped.
        self._tensors_in = lru_cache(max(map(len, files.values())))(tensors_in)
        for layer, of_ranks in files.items():
            for key in dict.fromkeys(key for file in of_ranks for key in self._tensors_in(file)):
                self._add(layer, of_ranks, key)
        self.check(self._shapes, place)

    def paths(self) -> set[Path]:
        return {file for place in self._places.values() for file in place.files}

    def read(self, part: TensorSlice) -> Tensor:
        files, key, axis, share, period, offset, width = self._places[part.name]
        if axis is None:
            return self._tensors_in(files[0])[key][slices(part.box)]
        wanted, pieces = part.box[axis], []
        if not wanted:
            return torch.empty(tuple(map(len, part.box)), dtype=self.tensors[part.name].dtype)
        for rank in range(wanted.start // share, (wanted.stop - 1) // share + 1):
            first = rank * share
            own = torch.arange(max(wanted.start - first, 0), min(wanted.stop - first, share))
            index: list[slice | Tensor] = list(slices(part.box))
            index[axis] = own // width * period + offset + own % width
            pieces.append(self._tensors_in(files[rank])[key][tuple(index)])
        return torch.cat(pieces, axis)

    def _add(self, layer: int | None, files: list[Path], key: str) -> None:
        """Note where the tensors lie that Megatron holds under `key`."""
        module, names = _translate(layer, key)
        held = [self._tensors_in(file).get(key) for file in files]
        if module is None or not self._shapes.keys() >= set(names):
            # `check` then names it as a tensor that the model has no use for.
            self.tensors[names[0]] = StoredTensor(files[0], key, (), None)
            return
        shapes, ranks = [self._shapes[name] for name in names], len(files)
        whole = [sum(shape[0] for shape in shapes), *shapes[0][1:]]
        axis = None if module.split is None else int(module.split == "columns")
        # The bias of a layer that is divided by columns is whole on each rank.
        axis = None if axis == len(whole) else axis
        expected, groups = list(whole), 1
        if axis is not None:
            expected[axis] = -(-whole[axis] // ranks)
        if module.split == "vocabulary" and held[0] is not None:
            expected[0] = max(expected[0], *held[0].shape[:1])
        if module.grouped and self._grouped_qkv:
            groups, left = divmod(self._spec.num_kv_heads, ranks)
            if left:
                raise UserError(
                    f"{files[0].parent} has {ranks} tensor-parallel ranks, which cannot divide the "
                    f"config's {self._spec.num_kv_heads} key-value heads. Give its own config."
                )
        for file, tensor in zip(files, held, strict=True):
            if tensor is None:
                raise UserError(f"{file} lacks {key}, which other ranks have. Copy it again.")
            dtype = tensor.dtype if tensor.dtype in FLOATS.values() else None
            StoredTensor(file, key, tuple(tensor.shape), dtype).check(tuple(expected))
        offset = 0
        for name, shape in zip(names, shapes, strict=True):
            place = _Place(files, key, axis, 0 if axis is None else expected[axis])
            if len(names) > 1:
                share, period = shape[0] // ranks, expected[0] // groups
                place = _Place(files, key, 0, share, period, offset, share // groups)
                offset += place.width
            # The last stage of a pipeline has a second copy of a tied embedding.
            self._places.setdefault(name, place)
            self.tensors.setdefault(name, StoredTensor(files[0], key, shape, dtype))


def _translate(layer: int | None, key: str) -> tuple[_Module | None, list[str]]:
    """The module that `key` belongs to, and transformers' names for what it holds."""
    name, _, kind = key.rpartition(".")
    module, prefix = _AROUND_THE_BLOCKS.get(name), ""
    match = _BLOCK_OF_A_WHOLE_MODEL.fullmatch(name)
    if match:
        module, prefix = _IN_A_BLOCK.get(match[2]), f"model.layers.{match[1]}."
    elif module is None and layer is not None:
        module = _IN_A_BLOCK.get(name)
        prefix = f"model.layers.{layer - _LAYERS_BEFORE_THE_BLOCKS}."
    return module, [f"{prefix}{part}.{kind}" for part in module.parts] if module else [key]
