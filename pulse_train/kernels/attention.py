"""Causal attention within each sample of a micro-batch. No `[T, T]` mask is built."""

from torch import Tensor

from pulse_train.kernels import reference
from pulse_train.kernels.choice import choose_attention
from pulse_train.kernels.segments import Segments


class TreeAttention(Segments):
    """Attention over a micro-batch's segments: each sees itself and its ancestors."""

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend `q [T, heads, D]` to `k`, `v` `[T, kv_heads, D]`. Returns `[T, heads, D]`.

        With a `window`, a token sees only that many tokens, itself included. `sinks [heads]` are
        logits that join each softmax as they are, and have no value.
        """
        if window is not None and window >= self.longest:
            window = None
        if sinks is not None:
            sinks = sinks.float()
        if dropout:
            return reference.attend(q, k, v, self, window, sinks, dropout)
        kernels = choose_attention(q.device, q.dtype, q.shape[-1])
        return kernels.attend(q, k, v, self, window, sinks)
