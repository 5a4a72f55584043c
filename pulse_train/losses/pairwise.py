"""The objectives that compare the chosen and the rejected reply of a pair."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.losses.preference import PreferenceLoss, Replies


@dataclass(kw_only=True)
class Dpo(PreferenceLoss):
    """Direct preference optimization (Rafailov et al., 2023), with optional label smoothing."""

    label_smoothing: float = 0.0

    def compare(self, replies: Replies) -> tuple[Tensor, Tensor]:
        margins = self.beta * _difference(replies.log_ratios)
        return _logistic(margins, self.label_smoothing), margins


@dataclass(kw_only=True)
class Ipo(PreferenceLoss):
    """Identity preference optimization (Azar et al., 2023). `beta` is the paper's tau."""

    #: The paper's formula has sums, but its authors' results come from means over the tokens.
    sum_log_probs: bool = False

    def compare(self, replies: Replies) -> tuple[Tensor, Tensor]:
        ratios = replies.log_ratios
        if not self.sum_log_probs:
            ratios = ratios / replies.labels.clamp(min=1)
        gaps = _difference(ratios)
        return (gaps - 1 / (2 * self.beta)) ** 2, self.beta * gaps


@dataclass(kw_only=True)
class Orpo(PreferenceLoss):
    """Odds ratio preference optimization (Hong et al., 2024). `beta` is the paper's lambda."""

    sft_weight: float = 1.0

    def compare(self, replies: Replies) -> tuple[Tensor, Tensor]:
        # In fp32 a reply that is learnt by heart has the probability 1, and so infinite odds.
        means = replies.means.clamp(max=-1e-7)
        log_odds = means - torch.log(-torch.expm1(means))
        losses = self.beta * _logistic(_difference(log_odds))
        return losses, self.beta * _difference(replies.means)


@dataclass(kw_only=True)
class Simpo(PreferenceLoss):
    """Simple preference optimization (Meng et al., 2024). It needs no reference model."""

    beta: float = 2.0
    simpo_gamma: float = 0.5
    label_smoothing: float = 0.0

    def compare(self, replies: Replies) -> tuple[Tensor, Tensor]:
        margins = self.beta * _difference(replies.means)
        return _logistic(margins - self.simpo_gamma, self.label_smoothing), margins


def _difference(values: Tensor) -> Tensor:
    """The chosen reply's value less the rejected one's: from `[E, 2]` to `[E]`."""
    return values[:, 0] - values[:, 1]


def _logistic(margins: Tensor, smoothing: float = 0) -> Tensor:
    """The Bradley-Terry loss, for labels that are wrong with the probability `smoothing`."""
    return -(1 - smoothing) * F.logsigmoid(margins) - smoothing * F.logsigmoid(-margins)
