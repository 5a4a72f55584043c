"""How many of a step's tokens each expert gets."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pulse_train.distributed.mesh import Mesh
from pulse_train.model.architecture import Architecture


class ExpertLoads:
    """One rank's count, over the micro-batches of a batch. It stays on the device."""

    def __init__(self, spec: Architecture, mesh: Mesh) -> None:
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
        total = self.table.clone()
        dist.all_reduce(total)
        return dict(zip(self._layers, total.float(), strict=True))

    def by_layer(self, total: Tensor) -> dict[int, np.ndarray]:
        """Each layer's loads `[experts]`, given the flat sum of all ranks' tables on the host."""
        return dict(zip(self._layers, total.view(self.table.shape).numpy(), strict=True))
