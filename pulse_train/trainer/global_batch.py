"""A batch as forward steps, and the sums that it leaves behind.

Our own examples and a Megatron script's batches both become a `GlobalBatch`. While it runs, its
losses and metrics add up on the device. One collective then turns them into `Totals`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pulse_train.data.dataset.example import Example
from pulse_train.distributed.mesh import Mesh
from pulse_train.kernels.segments import to_device
from pulse_train.trainer.expert_loads import ExpertLoads

if TYPE_CHECKING:
    from pulse_train.engine.modules import ForwardStep

#: The metric that holds the routers' load-balancing loss.
AUX_LOSS = "aux_loss"


class MetricSums:
    """One rank's sums. They stay on the device during a step, so that the host never waits."""

    def __init__(self, sources: Sequence[str], metrics: Sequence[str], device: torch.device):
        self.sources, self.metrics = list(sources), [*metrics, AUX_LOSS]
        #: One column for each source's loss and each metric: the sum, and below it the weight.
        #: The last column is `counts`.
        columns = len(self.sources) + len(self.metrics) + 1
        self.table = torch.zeros(2, columns, dtype=torch.float64, device=device)
        #: `[2]`, the tokens and labels of a script, which are only known on the device.
        self.counts = self.table[:, -1]
        #: Set this to have the step report how evenly its tokens are spread over the experts.
        self.expert_loads: ExpertLoads | None = None
        #: The examples of each micro-batch that this rank has run, with their losses `[E]`.
        self.by_example: list[tuple[Sequence[Example], Tensor]] = []

    def add_losses(self, sources: list[int], losses: Tensor, counts: list[float]) -> None:
        """Add the `losses [E]` of some examples, each to its source."""
        host = torch.tensor([sources, counts], dtype=torch.float64)
        columns, weights = to_device(host, losses.device)
        self.table.index_add_(1, columns.long(), torch.stack([losses, weights]))

    def add(self, metric: str, total: Tensor, weight: float) -> None:
        column = len(self.sources) + self.metrics.index(metric)
        self.table[0, column] += total.detach()
        self.table[1, column] += weight


class WeightedSum(NamedTuple):
    """The numerator and the denominator of a mean."""

    total: float = 0.0
    weight: float = 0.0


@dataclass
class Totals:
    """The counts, losses and metrics of some batches, summed over all ranks."""

    samples: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    #: The tokens that the model has read. Shared prefixes make them fewer.
    computed_tokens: int = 0
    #: What training on the batches needs, without recomputation.
    flops: float = 0
    #: The number of examples if the loss is a mean over them, and 0 if it is one over tokens.
    examples: int = 0
    #: Whether the data gives some of its tokens a weight.
    weighted: bool = False
    loss_sums: dict[str, WeightedSum] = field(default_factory=dict)
    metric_sums: dict[str, WeightedSum] = field(default_factory=dict)
    #: By layer, the tokens that each expert has got, `[experts]`.
    expert_loads: dict[int, np.ndarray] = field(default_factory=dict)

    def add(self, other: "Totals") -> None:
        self.samples += other.samples
        self.tokens += other.tokens
        self.supervised_tokens += other.supervised_tokens
        self.computed_tokens += other.computed_tokens
        self.flops += other.flops
        self.examples += other.examples
        self.weighted |= other.weighted
        _add_sums(self.loss_sums, other.loss_sums)
        _add_sums(self.metric_sums, other.metric_sums)
        for layer, loads in other.expert_loads.items():
            self.expert_loads[layer] = self.expert_loads.get(layer, 0) + loads

    @property
    def weight(self) -> float:
        """What the sum of all losses is divided by."""
        return sum(each.weight for each in self.loss_sums.values())

    @property
    def loss(self) -> float:
        return sum(each.total for each in self.loss_sums.values()) / self.weight

    @property
    def source_losses(self) -> dict[str, float]:
        return _means(self.loss_sums)

    @property
    def metrics(self) -> dict[str, float]:
        return _means(self.metric_sums)

    @property
    def expert_imbalance(self) -> dict[str, float]:
        """By layer, the busiest expert's load over the mean load."""
        return {
            str(layer): float(loads.max() / loads.mean())
            for layer, loads in self.expert_loads.items()
            if loads.any()
        }


def _add_sums(sums: dict[str, WeightedSum], more: Mapping[str, WeightedSum]) -> None:
    for name, (total, weight) in more.items():
        before = sums.get(name, WeightedSum())
        sums[name] = WeightedSum(before.total + total, before.weight + weight)


def _means(sums: Mapping[str, WeightedSum]) -> dict[str, float]:
    """A source or a metric that got no value is left out."""
    return {name: total / weight for name, (total, weight) in sums.items() if weight}


@dataclass
class GlobalBatch:
    """This rank's forward steps for a batch that all ranks work on."""

    forward_steps: "list[ForwardStep]"
    metric_sums: MetricSums
    #: The counts that are known before the batch runs.
    size: Totals
    #: Where each sample comes from, for the message about a loss that is not finite.
    origins: list[str]
    #: The batch's weight in its step. The step's first batch has 1.
    share: float = 1.0

    def all_reduce(self, mesh: Mesh, flags: Sequence[bool] = ()) -> tuple[Totals, list[bool]]:
        """After the batch has run, sum over all ranks. The host waits for the device here.

        The same collective finds out which of the `flags` are set on any rank.
        """
        sums = self.metric_sums
        table = sums.table if mesh.reports_loss else torch.zeros_like(sums.table)
        parts = [table.flatten(), table.new_tensor(flags)]
        if sums.expert_loads:
            parts.append(sums.expert_loads.table.flatten())
        packed = torch.cat(parts)
        dist.all_reduce(packed)
        table, flag_counts, *loads = packed.cpu().split([len(part) for part in parts])

        *columns, (tokens, labels) = table.view(2, -1).T.tolist()
        values = [WeightedSum(*column) for column in columns]
        totals = Totals(
            tokens=int(tokens),
            computed_tokens=int(tokens),
            supervised_tokens=int(labels),
            loss_sums=dict(zip(sums.sources, values[: len(sums.sources)], strict=True)),
            metric_sums=dict(zip(sums.metrics, values[len(sums.sources) :], strict=True)),
            expert_loads=sums.expert_loads.by_layer(*loads) if sums.expert_loads else {},
        )
        totals.add(self.size)
        return totals, flag_counts.bool().tolist()
