"""A micro-batch as the layers see it: tensors on the device."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.data.batching.prefix_tree import MicroBatch
from pulse_train.distributed.context_parallel import ContextParallel
from pulse_train.kernels.attention import TreeAttention
from pulse_train.kernels.segments import to_device
from pulse_train.model.layers.rotary import RotaryEmbedding
from pulse_train.model.offload import Offloaded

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


class Routed(NamedTuple):
    """Sums over the tokens that passed a router. Both are `[experts]`."""

    #: How many chose each expert.
    loads: Tensor
    #: Their probabilities, if there is a balancing loss.
    scores: Tensor | None


@dataclass
class ModelInputs:
    """`T` tokens and `L` labels. Every pipeline stage builds it, so only hidden states are sent.

    Under context parallelism these are one rank's. The attention pattern and the lists of samples
    are still those of the whole micro-batch.
    """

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
    #: Ask the head for the likeliest token of each label's row, in place of the losses.
    predicts: bool = False
    #: This rank's rows of the whole micro-batch, and the labels before, in and after them.
    rows: slice = field(default_factory=lambda: slice(None))
    label_counts: tuple[int, int, int] = (0, 0, 0)
    #: The rows that a block's MLP is working on.
    tile: slice = field(default_factory=lambda: slice(None))

    #: Filled by the model: by layer, and by the first row of each tile, what the router did.
    routed: dict[int, dict[int | None, Routed]] = field(default_factory=dict)
    #: Filled by the model: the load-balancing losses of the routers so far, as terms of a sum.
    aux_losses: list[Tensor] = field(default_factory=list)
    #: Filled by the model: the newest block input that leaves the device.
    offloaded: Offloaded | None = None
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
        cp: ContextParallel | None = None,
    ) -> "ModelInputs":
        """`step` names the seed and the step. `place` names the data rank and the micro-batch."""

        def move(values: np.ndarray) -> Tensor:
            return to_device(torch.from_numpy(values), device)

        segments = np.split(batch.tokens, batch.edges[1:-1])
        rows = (cp or ContextParallel()).rows(len(batch.tokens))
        first, stop = np.searchsorted(batch.label_rows, [rows.start, rows.stop]).tolist()

        def move_labels(values: np.ndarray) -> Tensor:
            # A rank without labels gets one of weight 0, so that all its layers still run.
            missing = first == stop and len(values)
            return move(np.zeros(1, values.dtype) if missing else values[first:stop])

        return cls(
            move(batch.tokens[rows]),
            move(batch.positions[rows]),
            TreeAttention(batch.edges, batch.parents, device),
            move_labels(batch.label_rows - rows.start),
            move_labels(batch.labels),
            None if label_weights is None else move_labels(label_weights),
            move(batch.copies[rows].astype(np.float32)),
            f"{step} {place}",
            [(len(ids), f"{step} {zlib.crc32(ids.tobytes())}") for ids in segments],
            batch.full_lengths,
            rows=rows,
            label_counts=(first, stop - first, len(batch.labels) - stop),
        )

    def in_tile(self, tile: slice) -> "ModelInputs":
        """The same inputs for some of the rows, which get random numbers of their own."""
        return replace(self, tile=tile, seed=self.seed + f" {tile.start}" * bool(tile.start))

    @property
    def expert_loads(self) -> dict[int, Tensor]:
        """By layer, the number of this rank's tokens `[E]` that chose each expert."""
        return {
            layer: reduce(torch.add, (tile.loads for tile in tiles.values()))
            for layer, tiles in self.routed.items()
        }

    def angles(self, rotary: RotaryEmbedding) -> tuple[Tensor, Tensor]:
        """The cosines and sines for this batch, computed once for all layers."""
        if rotary not in self._angles:
            lengths = None
            if rotary.long_after and max(self.full_lengths) > rotary.long_after:
                by_token = np.repeat(self.full_lengths, [length for length, _ in self.samples])
                lengths = to_device(torch.from_numpy(by_token[self.rows]), self.tokens.device)
            self._angles[rotary] = rotary(self.positions, lengths)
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
        return torch.cat(noise)[self.rows]

    def dropout(self, values: Tensor, rate: float, site: str) -> Tensor:
        if not rate:
            return values
        with self.seeded(site):
            return F.dropout(values, rate)
