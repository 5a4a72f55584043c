"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), for replies labelled good or bad."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from pulse_train.data.dataset.example import Example
from pulse_train.data.dataset.preference_example import KtoExample
from pulse_train.losses.preference import Measure, PreferenceLoss, Replies


@dataclass(kw_only=True)
class Kto(PreferenceLoss):
    """Pushes a good reply's reward above the reference point, and a bad reply's below it."""

    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    #: The paper's z0, which estimates the KL divergence from the reference. It has no gradient.
    reference_point: float = 0.0

    def prepare(self, examples: Iterable[Example], measure: Measure) -> None:
        """Estimate z0 on mismatched replies. It is that of the whole step, on any layout."""
        keys = []

        def mismatched() -> Iterator[Example]:
            for example in examples:
                assert isinstance(example, KtoExample)
                keys.append(example.mismatched.key)
                yield example.mismatched

        policy = measure(mismatched())
        log_ratios = [policy[key][0] - self.reference[key][0] for key in keys]
        self.reference_point = max(fmean(log_ratios), 0)

    def compare(self, replies: Replies) -> tuple[Tensor, Tensor]:
        good = replies.labels[:, 0] > 0
        gains = self.beta * (replies.log_ratios.sum(1) - self.reference_point)
        margins = torch.where(good, gains, -gains)
        regrets = torch.sigmoid(-margins)
        weighted = self.desirable_weight * regrets, self.undesirable_weight * regrets
        return torch.where(good, *weighted), margins
