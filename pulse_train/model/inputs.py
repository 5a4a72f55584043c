"""A micro-batch as the layers see it: tensors on the device."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.data.batching.prefix_tree import MicroBatch
from pulse_train.kernels.attention import TreeAttention
from pulse_train.kernels.segments import to_device
from pulse_train.model.layers.rotary import RotaryEmbedding

ONLY_CAUSAL_MASKS = (
    "This model's layers cannot follow an arbitrary attention mask. Pass a causal mask, or one "
    "that only keeps documents apart."
)


class AttentionPattern(Protocol):
    """Knows which tokens each token sees. `q` is `[T, heads, D]`, and so is the result."""

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor: ...


@dataclass
class ModelInputs:
    """`T` tokens and `L` labels. Every pipeline stage builds it, so only hidden states are sent."""

    #: Both `[T]`.
    tokens: Tensor
    positions: Tensor
    attention_pattern: AttentionPattern
    #: `[L]`, the token that predicts each label. None means every token, in order.
    label_rows: Tensor | None
    #: Both `[L]`. `LMHead.forward` says what the model returns without them.
    labels: Tensor | None
    label_weights: Tensor | None
    #: `[T]`, the number of samples that share each token. It is 0 for padding.
    copies: Tensor
    #: Names the step, the micro-batch and the data rank. It seeds dropout, so no state is saved.
    seed: str
    #: The length of each sample, and a seed that does not depend on where it is computed.
    samples: list[tuple[int, str]]
    #: The length of each of those with the tokens after its last label, which are not computed.
    full_lengths: list[int]
    #: By layer, the `expert_loads` of the whole step. With these, the balancing loss is the step's.
    step_loads: dict[int, Tensor] | None = None

    #: Filled by the model: the load-balancing loss of each router so far.
    aux_losses: dict[str, Tensor] = field(default_factory=dict)
    #: Filled by the model: by layer, the number of tokens `[E]` that chose each expert.
    expert_loads: dict[int, Tensor] = field(default_factory=dict)
    #: Filled by the model: what a layer leaves for later ones. See `ModelSpec.carried`.
    carried: dict[str, Tensor] = field(default_factory=dict)
    _angles: dict[RotaryEmbedding, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        batch: MicroBatch,
        device: torch.device,
        label_weights: np.ndarray | None,
        step: str,
        place: str = "",
    ) -> "ModelInputs":
        """`step` names the seed and the step. `place` names the data rank and the micro-batch."""

        def move(values: np.ndarray) -> Tensor:
            return to_device(torch.from_numpy(values), device)

        segments = np.split(batch.tokens, batch.edges[1:-1])
        return cls(
            move(batch.tokens),
            move(batch.positions),
            TreeAttention(batch.edges, batch.parents, device),
            move(batch.label_rows),
            move(batch.labels),
            None if label_weights is None else move(label_weights),
            move(batch.copies.astype(np.float32)),
            f"{step} {place}",
            [(len(ids), f"{step} {zlib.crc32(ids.tobytes())}") for ids in segments],
            batch.full_lengths,
        )

    def angles(self, rotary: RotaryEmbedding) -> tuple[Tensor, Tensor]:
        """The cosines and sines for this batch, computed once for all layers."""
        if rotary not in self._angles:
            long = None
            if rotary.long_after and max(self.full_lengths) > rotary.long_after:
                beyond = np.greater(self.full_lengths, rotary.long_after)
                beyond = beyond.repeat([length for length, _ in self.samples])
                long = to_device(torch.from_numpy(beyond), self.tokens.device)
            self._angles[rotary] = rotary(self.positions, long)
        return self._angles[rotary]

    @contextmanager
    def seeded(self, site: str) -> Iterator[None]:
        """Within this block, random numbers depend only on this batch and on `site`."""
        device = self.tokens.device
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        state = generator.get_state()
        generator.manual_seed(zlib.crc32(f"{self.seed} {site}".encode()))
        try:
            yield
        finally:
            generator.set_state(state)

    def embedding_noise(self, width: int, alpha: float) -> Tensor:
        """NEFTune's noise `[T, width]`: uniform within `alpha / sqrt(tokens * width)`."""
        generator, noise = torch.Generator(self.tokens.device), []
        for length, seed in self.samples:
            generator.manual_seed(zlib.crc32(seed.encode()))
            bound = alpha / (length * width) ** 0.5
            noise.append(
                self.copies.new_empty(length, width).uniform_(-bound, bound, generator=generator)
            )
        return torch.cat(noise)

    def dropout(self, values: Tensor, rate: float, site: str) -> Tensor:
        if not rate:
            return values
        with self.seeded(site):
            return F.dropout(values, rate)
