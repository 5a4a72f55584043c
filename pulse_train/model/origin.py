"""The model that a run starts from: its architecture, its tokenizer and its weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from pulse_train.config.runs import RunOptions
from pulse_train.data.tokenizer import Tokenizer, load_tokenizer
from pulse_train.errors import UserError
from pulse_train.hub import locate, read_json
from pulse_train.model.architecture import Architecture, read_architecture
from pulse_train.model.blueprint import Blueprint
from pulse_train.model.llama import tensors_of
from pulse_train.model.megatron_shape import check_shape, new_llama, reshaped
from pulse_train.model.weights import DTYPES, FileWeights, RandomWeights, Source, open_model

DEFAULT_LENGTH = 2048


@dataclass
class Origin:
    """Made from the small files alone. The weights are fetched when they are first asked for."""

    options: RunOptions
    architecture: Architecture
    tokenizer: Tokenizer
    generation: dict[str, Any]

    @cached_property
    def files(self) -> FileWeights | None:
        if self.options.from_scratch or self.options.model is None:
            return None
        wanted = [part for part, _ in tensors_of(Blueprint(self.architecture))]
        return open_model(self.options.model, wanted)

    @property
    def weights(self) -> Source:
        deviation = self.architecture.config.initializer_range
        return self.files or RandomWeights(self.options.seed, deviation)

    def fingerprint(self) -> str:
        return self.files.fingerprint() if self.files else "random"

    def stored_as(self, name: str) -> str:
        """The precision in which the tensor `name` came."""
        dtype = self.files.tensors[name].dtype if self.files else torch.float32
        return next((key for key, known in DTYPES.items() if known == dtype), "fp32")

    def seq_length(self) -> int:
        limit, asked = self.architecture.max_length, self.options.seq_length
        if asked is not None and asked > limit:
            raise UserError(
                f"--seq-length {asked} is beyond the model's {limit} positions. Lower it, or "
                "raise max_position_embeddings in a copy of the model's config.json."
            )
        return asked or min(DEFAULT_LENGTH, limit)


def find_origin(options: RunOptions) -> Origin:
    if options.model is None:
        assert options.tokenizer is not None
        tokenizer = load_tokenizer(options.tokenizer, "--tokenizer")
        architecture = new_llama(options, tokenizer, options.seq_length or DEFAULT_LENGTH)
        return Origin(options, architecture, tokenizer, {})
    folder = locate(options.model, "--model")
    architecture = read_architecture(folder)
    if options.from_scratch:
        architecture = reshaped(options, architecture)
    else:
        check_shape(options, architecture, options.model)
    name = options.tokenizer or options.model
    tokenizer = load_tokenizer(name, "--tokenizer" if options.tokenizer else "--model")
    if tokenizer.size > architecture.vocabulary:
        raise UserError(
            f"The tokenizer of {name} has {tokenizer.size} tokens, "
            f"but the model has rows for {architecture.vocabulary}."
        )
    path = folder / "generation_config.json"
    return Origin(options, architecture, tokenizer, read_json(path) if path.exists() else {})
