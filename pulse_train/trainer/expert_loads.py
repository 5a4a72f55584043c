"""How many of a step's tokens each expert gets."""

import torch
import torch.distributed as dist
from torch import Tensor

from pulse_train.distributed.mesh import Mesh
from pulse_train.model.spec import ModelSpec


class ExpertLoads:
    def __init__(self, spec: ModelSpec, mesh: Mesh) -> None:
        self._layers, self._counts = spec.expert_layers, mesh.tp.rank == 0
        #: `[layers with experts, experts]`. The sum over all ranks has each token once.
        self.table = torch.zeros(
            len(self._layers), spec.num_experts, dtype=torch.float64, device=mesh.world.device
        )

    def add(self, by_layer: dict[int, Tensor]) -> None:
        """Count the `ModelOutput.expert_loads` of a micro-batch on this stage."""
        if self._counts and by_layer:
            layers = sorted(by_layer)
            first = self._layers.index(layers[0])
            loads = torch.stack([by_layer[layer] for layer in layers])
            self.table[first : first + len(layers)] += loads.detach()

    def all_reduce(self) -> dict[int, Tensor]:
        """Return each layer's loads `[experts]` over all ranks."""
        dist.all_reduce(total := self.table.clone())
        return dict(zip(self._layers, total.float(), strict=True))

    def imbalance(self, total: Tensor) -> dict[str, float]:
        """Each layer's largest load over its mean. `total` is the flat sum of all ranks' tables."""
        rows = zip(self._layers, total.view_as(self.table).numpy(), strict=True)
        return {str(layer): float(row.max() / row.mean()) for layer, row in rows if row.any()}
