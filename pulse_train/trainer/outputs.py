"""What the methods of `Trainer` return. A process can hold these without importing torch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ForwardBackwardOutput:
    """The loss and the size of the records of one call of `forward_backward`."""

    #: The mean over the supervised tokens. For preferences or an own loss, over the examples.
    loss: float
    samples: int
    tokens: int
    supervised_tokens: int
    #: The objective's metrics, such as `reward_accuracy`.
    metrics: dict[str, float]


@dataclass(frozen=True)
class OptimStepOutput:
    """One optimizer step."""

    #: The number of this step, from 1.
    iteration: int
    #: The mean over all of the step's calls of `forward_backward`.
    loss: float
    #: The gradient's norm before clipping. None if it overflowed in fp16, which skips the update.
    grad_norm: float | None
    lr: float


@dataclass(frozen=True, eq=False)
class SampleLogProbs:
    """The `n` tokens of one sample, and the model's log-probability of each."""

    #: `[n]`
    token_ids: NDArray[np.int64]
    #: `[n]`, each given the tokens before it. The first token has none before it, and gets NaN.
    log_probs: NDArray[np.float32]
    #: `[n]`, true for the tokens that training would learn.
    supervised: NDArray[np.bool_]
    #: Whether this is a pair's rejected reply, or one that is labelled as bad.
    rejected: bool
