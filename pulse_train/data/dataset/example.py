"""Samples, and the examples that they form."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Sample:
    """The tokens of a conversation, of a document, or of a piece of one."""

    #: `[n]` token ids.
    ids: NDArray[np.int64]
    #: `[n]`, true where the token is a label. Never true for the first token.
    trained: NDArray[np.bool_]
    #: An index into `Corpus.source_names`.
    source: int = 0
    #: `file:line`, for messages.
    origin: str = ""
    #: `[n]`, the factor on each label's loss. None stands for 1.
    weights: NDArray[np.float32] | None = None
    #: Whether its labels are a pair's rejected reply, or a reply that is labelled as bad.
    rejected: bool = False
    #: The number of its record in its file, from 0. A line may hold several records.
    record: int = 0

    @property
    def num_labels(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def label_weights(self) -> NDArray[np.float64]:
        """`[labels]`, the weight of each label."""
        if self.weights is None:
            return np.ones(self.num_labels)
        return self.weights[self.trained].astype(np.float64)


@dataclass(frozen=True, slots=True)
class Example:
    """The samples that one term of the loss needs. They always stay in one micro-batch.

    Supervised training has one sample in each example, and a preference pair has two. A reply of
    several turns has more if the template rewrites earlier turns.
    """

    samples: tuple[Sample, ...]
    #: Under a preference objective: a digest of the samples' tokens, labels and sides.
    key: int = 0
    #: For KTO: the same prompt with the reply of another example.
    mismatched: "Example | None" = None

    @property
    def num_labels(self) -> int:
        return sum(sample.num_labels for sample in self.samples)
