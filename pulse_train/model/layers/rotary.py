"""The angles of the rotary position embedding."""

from typing import Any

import torch
from torch import Tensor


class RotaryEmbedding:
    """This is no module, as the engine would cast its buffers to bf16, where 257 is 256."""

    def __init__(self, hf_config: Any, head_dim: int, layer_type: str | None = None) -> None:
        """Give `layer_type` if the config has rope parameters for each type of layer."""
        self._hf_config, self._head_dim, self._layer_type = hf_config, head_dim, layer_type
        rope = hf_config.rope_parameters
        self.parameters: dict[str, Any] = rope[layer_type] if layer_type else rope
        #: LongRoPE has other frequencies for a sample that is longer than this.
        self.long_after: int | None = None
        if self.parameters.get("rope_type") == "longrope":
            self.long_after = self.parameters["original_max_position_embeddings"]
        self._tables: dict[tuple[torch.device, bool], tuple[Tensor, float]] = {}

    def __call__(self, positions: Tensor, long: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The fp32 cosines and sines `[T, 1, R / 2]`, where the first `R` values of a head rotate.

        `positions` is `[T]`, and `long [T]` marks the tokens of samples beyond `long_after`.
        """
        frequencies, amplitude = self._table(positions.device, False)
        if long is not None:
            others = self._table(positions.device, True)[0]
            frequencies = torch.where(long[:, None, None], others, frequencies)
        angles = positions[:, None, None].float() * frequencies
        return angles.cos() * amplitude, angles.sin() * amplitude

    def _table(self, device: torch.device, long: bool) -> tuple[Tensor, float]:
        # Not computed earlier: during the build, `zero.Init` changes the type of new tensors.
        if (device, long) not in self._tables:
            frequencies, amplitude = self._frequencies(long)
            self._tables[device, long] = frequencies.to(device), amplitude
        return self._tables[device, long]

    def _frequencies(self, long: bool) -> tuple[Tensor, float]:
        rope = self.parameters
        # Dynamic scaling sets in only past max_position_embeddings, which no run exceeds.
        if rope["rope_type"] in ("default", "dynamic"):
            width = int(self._head_dim * rope.get("partial_rotary_factor", 1))
            steps = torch.arange(0, width, 2, dtype=torch.float32)
            return 1.0 / rope["rope_theta"] ** (steps / width), 1.0
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        given: dict[str, Any] = {"layer_type": self._layer_type} if self._layer_type else {}
        if long and self.long_after:
            given["seq_len"] = self.long_after + 1
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self._hf_config, **given)
