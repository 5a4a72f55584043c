"""The gated MLP, split along its width."""

from torch import Tensor, nn

from pulse_train.model.config import ModelConfig
from pulse_train.model.forward_pass import ForwardPass
from pulse_train.model.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear


class MLP(nn.Module):
    """`down(activation(gate, up))`, with the gate and the up projection in one product."""

    def __init__(
        self,
        config: ModelConfig,
        name: str,
        bias: bool = False,
        width: int = 0,
        fused: bool = False,
    ) -> None:
        """If `fused`, the model's files hold the gate and the up projection as one layer."""
        super().__init__()
        width = width or config.spec.intermediate_size
        self.tp, self.activation, share = config.tp, config.spec.activation, config.mlp_share(width)
        #: This rank's part of the width.
        self.width = len(share)
        gate_up = [Projection(f"{name}.{part}_proj", width, share) for part in ("gate", "up")]
        if fused:
            gate_up = Projection.within(f"{name}.gate_up_proj", gate_up)
        self.gate_up = ColumnParallelLinear(config, gate_up, bias)
        self.down = RowParallelLinear(config, f"{name}.down_proj", width, share, bias)

    def forward(self, hidden: Tensor, forward_pass: ForwardPass, partial: bool = False) -> Tensor:
        """From `[T, H]` to `[T, H]`. If `partial`, the caller does `tp.enter` and `tp.leave`."""
        gate_up = self.gate_up(hidden if partial else self.tp.enter(hidden), forward_pass)
        return self.down(self.activation(gate_up), forward_pass, partial)
