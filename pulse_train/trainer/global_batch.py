"""What the training loop runs in one step, whether our data or a Megatron script supplies it."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from pulse_train.checkpoint.progress import Progress
from pulse_train.data.dataset.example import Example
from pulse_train.distributed.mesh import Mesh
from pulse_train.kernels.segments import to_device
from pulse_train.results import Score
from pulse_train.trainer.expert_loads import ExpertLoads

if TYPE_CHECKING:
    from pulse_train.engine.modules import ForwardStep

#: The metric that holds the routers' load-balancing loss.
AUX_LOSS = "aux_loss"


class MetricSums:
    """Sums that stay on the device during a step, so that the host never waits for one."""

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


class MetricTotals(NamedTuple):
    """The `MetricSums` of all ranks together."""

    loss_sum: float
    weight: float
    #: Means. A source or a metric that got no value is left out.
    source_losses: dict[str, float]
    metrics: dict[str, float]
    #: For each of the `metrics`, how many values it is the mean of.
    metric_counts: dict[str, float]
    extra: list[float]
    #: By layer, the busiest expert's load over the mean load.
    expert_imbalance: dict[str, float]


@dataclass
class GlobalBatch:
    """This rank's forward steps. The counts are those of all ranks."""

    forward_steps: "list[ForwardStep]"
    metric_sums: MetricSums
    samples: int
    tokens: int
    supervised_tokens: int
    computed_tokens: int
    #: What training on the batch needs, without recomputation.
    flops: float
    #: The number of examples, if the loss is a mean over them and not over tokens.
    examples: int | None = None
    #: Whether the data gives some of its tokens a weight.
    weighted: bool = False
    #: The epoch and the offset at which the next step starts.
    position: tuple[int, int] = (0, 0)
    #: `file:line` of each sample, for the message about a loss that is not finite.
    origins: list[str] = field(default_factory=list)

    def all_reduce(self, mesh: Mesh, extra: Sequence[float] = ()) -> MetricTotals:
        """Sum the metrics, and each rank's `extra` numbers, in one collective."""
        sums = self.metric_sums
        table = sums.table if mesh.reports_loss else torch.zeros_like(sums.table)
        parts = [table.flatten(), table.new_tensor(extra)]
        if loads := sums.expert_loads:
            parts.append(loads.table.flatten())
        dist.all_reduce(packed := torch.cat(parts))
        table, extras, *total_loads = packed.cpu().split(list(map(len, parts)))
        *columns, (tokens, labels) = table.view(2, -1).T.tolist()
        self.tokens += int(tokens)
        self.computed_tokens += int(tokens)
        self.supervised_tokens += int(labels)
        losses, metrics = columns[: len(sums.sources)], columns[len(sums.sources) :]
        return MetricTotals(
            sum(total for total, _ in losses),
            sum(weight for _, weight in losses),
            _means(sums.sources, losses),
            _means(sums.metrics, metrics),
            {name: count for name, (_, count) in zip(sums.metrics, metrics, strict=True) if count},
            extras.tolist(),
            loads.imbalance(*total_loads) if loads else {},
        )


def _means(names: list[str], columns: list[list[float]]) -> dict[str, float]:
    return {n: total / weight for n, (total, weight) in zip(names, columns, strict=True) if weight}


class BatchSource(Protocol):
    total_steps: int
    #: Whether validation also runs before the first step.
    validates_first: bool

    def steps(self, progress: Progress) -> Generator[GlobalBatch, None, None]:
        """Yield the steps that follow `progress`. If the data ends, it ends on all ranks."""

    def held_out(self, split: str) -> Iterable[tuple[str, Iterable[GlobalBatch]]]:
        """Yield the name and the batches of each set of the split `validation` or `test`."""


def score(
    name: str, batches: Iterable[GlobalBatch], run: Callable[[Any], None], mesh: Mesh
) -> Score | None:
    """Run each batch, and return the mean loss over all ranks. None if there are no batches."""
    loss = weight = 0.0
    samples = labels = examples = 0
    weighted = False
    sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
    for batch in batches:
        run(batch.forward_steps)
        totals = batch.all_reduce(mesh)
        loss, weight = loss + totals.loss_sum, weight + totals.weight
        samples, labels = samples + batch.samples, labels + batch.supervised_tokens
        examples, weighted = examples + (batch.examples or 0), weighted or batch.weighted
        for metric, count in totals.metric_counts.items():
            sums[metric] += totals.metrics[metric] * count
            counts[metric] += count
    metrics = {metric: sums[metric] / counts[metric] for metric in sums if metric != AUX_LOSS}
    if not weight:
        return None
    return Score(name, loss / weight, samples, labels, examples or None, metrics, weighted)
