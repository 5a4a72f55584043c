"""The supervised loss."""

import numpy as np
from numpy.typing import NDArray

from pulse_train.data.batching.prefix_tree import MicroBatch
from pulse_train.data.dataset.example import WEIGHT
from pulse_train.losses.base import TokenLoss


class CrossEntropy(TokenLoss):
    """Every supervised token weighs 1, unless the data gives it a weight.

    Either way, a step is divided by its number of labels, and not by their weights.
    """

    def token_weights(self, batch: MicroBatch) -> NDArray[np.float64]:
        return batch.label_values(WEIGHT, default=1)
