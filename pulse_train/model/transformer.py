"""The model as a list of layers. A pipeline stage holds some consecutive ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pulse_train.distributed.tensor_parallel import share_of
from pulse_train.model.balancing import balancing_loss
from pulse_train.model.config import ModelConfig
from pulse_train.model.inputs import ModelInputs
from pulse_train.model.layers.embedding import Embedding
from pulse_train.model.layers.lm_head import LMHead
from pulse_train.model.recompute import RecomputedBlock
from pulse_train.model.spec import ModelSpec


class Transformer(nn.Module):
    """One of `stages` pipeline stages. The first has the embedding, and the last has the head."""

    def __init__(self, config: ModelConfig, stage: int = 0, stages: int = 1) -> None:
        super().__init__()
        spec = config.spec
        self.config, self.first, self.last = config, stage == 0, stage == stages - 1
        mine = blocks_by_stage(spec, stages)[stage]
        self._received = {} if self.first else spec.carried(config, mine.start)
        self._sent = spec.carried(config, mine.stop)
        embedding = spec.embedding(config) if self.first else None
        # The first blocks' activations would be held the longest, so those are recomputed.
        recomputed = mine[: config.recompute_layers] if config.recompute else range(0)
        blocks = [
            RecomputedBlock(config, spec.block(config, layer))
            if layer in recomputed
            else spec.block(config, layer)
            for layer in mine
        ]
        head = LMHead(config, embedding) if self.last else None
        self.layers = nn.ModuleList(filter(None, [embedding, *blocks, head]))

    def forward(self, hidden: Tensor | None, batch: ModelInputs) -> Any:
        """Take the previous stage's `[T, H]`, if any. Return `[T, H]`, or the head's result."""
        balances = self.config.aux_loss_coef and self.training
        if balances and hidden is not None:
            batch.aux_losses.append(hidden[-1, 0].float())
            hidden = hidden[:-1]
        if self._received and hidden is not None:
            widths = [self.config.spec.hidden_size, *self._received.values()]
            hidden, *carried = (part.contiguous() for part in hidden.split(widths, 1))
            batch.carried.update(zip(self._received, carried, strict=True))
        update = None
        for layer in self.layers[:-1] if self.last else self.layers:
            if isinstance(layer, Embedding):
                hidden = layer(batch)
            elif isinstance(layer, RecomputedBlock):
                hidden = layer(hidden, batch)
            else:
                hidden, update = layer(hidden, update, batch)
        assert hidden is not None
        if balances:
            batch.aux_losses.append(balancing_loss(self.config, batch))
        if self.last:
            return self._of_all_rows(self.layers[-1](hidden, update, batch), batch)
        if update is not None:
            hidden = hidden + update
        if self._sent:
            # What later blocks need of earlier ones travels as further columns.
            columns = [batch.carried[name].reshape(len(hidden), -1) for name in self._sent]
            hidden = torch.cat([hidden, *columns], 1)
        if balances:
            # The balancing loss travels as one more row, and its gradient comes back the same way.
            so_far = torch.stack(batch.aux_losses).sum()
            return torch.cat([hidden, so_far.to(hidden.dtype).expand(1, hidden.shape[1])])
        return hidden

    def aux_loss(self, batch: ModelInputs) -> Tensor | None:
        """The mean load-balancing loss, if it is on. Call it on the last stage after `forward`."""
        if not batch.aux_losses:
            return None
        routers = len(self.config.spec.expert_layers)
        return self.config.cp.sum(torch.stack(batch.aux_losses).sum()) / routers

    def _of_all_rows(self, output: Any, batch: ModelInputs) -> Any:
        """Join a context group's results for their labels. A summed loss stays this rank's term."""
        if self.config.cp.size == 1:
            return output
        if isinstance(output, tuple):
            return output[0], self._of_all_rows(output[1], batch)
        before, mine, after = batch.label_counts
        return self.config.cp.sum(F.pad(output[:mine], (before, after)))

    def tied_table(self) -> Tensor | None:
        """This stage's copy of an embedding that another stage also holds and trains."""
        if not self.config.spec.tied or self.first == self.last:
            return None
        table = self.layers[0 if self.first else -1].get_parameter("weight")
        return table if table.requires_grad else None


def blocks_by_stage(spec: ModelSpec, stages: int) -> list[range]:
    """Divide the blocks so that the slowest stage is as fast as possible. The head counts too."""
    if stages == 1:
        return [range(spec.num_layers)]
    layers, cost = spec.num_layers, spec.flops
    head = cost.label / (cost.token / layers)

    def slowest(last: int) -> float:
        return max(last + head, -(-(layers - last) // (stages - 1)))

    last = min(range(layers - stages + 1, -1, -1), key=slowest)
    # Early stages hold more micro-batches at a time, so the later ones get the extra blocks.
    sizes = [len(share_of(layers - last, stage, stages - 1)) for stage in range(stages - 1)]
    sizes = [*reversed(sizes), last]
    return [range(sum(sizes[:stage]), sum(sizes[: stage + 1])) for stage in range(stages)]
