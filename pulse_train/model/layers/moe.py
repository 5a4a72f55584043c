"""A mixture of experts. Tensor parallelism splits each one, and expert parallelism their number."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pulse_train.kernels.routing import Routing
from pulse_train.model.config import ModelConfig
from pulse_train.model.forward_pass import ForwardPass, Routed
from pulse_train.model.layers.expert_linear import ExpertLinear
from pulse_train.model.layers.linear import ColumnParallelLinear, Projection
from pulse_train.model.placement import ExpertStack
from pulse_train.model.roles import ParameterRole


class ExpertFormat(NamedTuple):
    """How a family's files name and arrange a mixture of experts."""

    router: str = "gate"
    #: An expert's first layers. If there is only one, gate and up take turns in its outputs.
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    #: Whether the router and the experts have biases.
    bias: bool = False
    #: Whether transformers' stacks are `[experts, inputs, outputs]`.
    transposed: bool = False


class MixtureOfExperts(nn.Module):
    """A router sends each token to its top-k experts, and their results are mixed by weight."""

    def __init__(
        self,
        config: ModelConfig,
        name: str,
        layer: int,
        form: ExpertFormat | None = None,
        normalize: bool = True,
    ) -> None:
        """If `normalize`, the weights of the experts that a token chose add up to 1."""
        super().__init__()
        spec, form = config.spec, form or ExpertFormat()
        self.layer, self.tp, self.ep = layer, config.tp, config.ep
        self.count, self.chosen = spec.num_experts, spec.experts_per_token
        self.normalize, self.balances = normalize, bool(config.aux_loss_coef)
        self.activation: Callable[[Tensor], Tensor] = spec.activation
        scores = Projection(f"{name}.{form.router}", self.count, range(self.count))
        self.router = ColumnParallelLinear(
            config, [scores], form.bias, config.tp.replicated, ParameterRole.ROUTER
        )
        width, share = spec.expert_size, config.mlp_share(spec.expert_size)
        #: This rank's part of each expert's width.
        self.width = len(share)
        each = 2 // len(form.gate_up)
        gate_up = [Projection.of_heads(half, width, share, each) for half in form.gate_up]
        stack = ExpertStack(f"{name}.experts.gate_up_proj", self.count, form.transposed)
        self.gate_up = ExpertLinear(config, stack, gate_up, bias=form.bias)
        stack = stack._replace(name=f"{name}.experts.down_proj")
        down = Projection(form.down, spec.hidden_size, range(spec.hidden_size))
        self.down = ExpertLinear(config, stack, [down], Projection("", width, share), form.bias)

    def forward(self, hidden: Tensor, forward_pass: ForwardPass) -> Tensor:
        """From `[T, H]` to `[T, H]`. No token is dropped: each gets all the experts it chose."""
        hidden = self.tp.enter(hidden)
        return self.tp.leave(self.mix(hidden, *self.route(hidden, forward_pass), forward_pass))

    def route(self, hidden: Tensor, forward_pass: ForwardPass) -> tuple[Tensor, Tensor]:
        """Return the fp32 weights and the numbers of each token's experts, both `[T, K]`."""
        probabilities = self.router(hidden, forward_pass).float().softmax(-1)
        weights, choices = probabilities.topk(self.chosen)
        # Under sequence parallelism, a tile has the same rows of every rank's share.
        shares = self.tp.size if self.tp.sequence else 1
        copies = forward_pass.inputs.copies.view(shares, -1)[:, forward_pass.tile].flatten()
        loads = copies @ torch.zeros_like(probabilities).scatter_(1, choices, 1)
        scores = copies @ probabilities if self.balances else None
        # Recomputed sums are not kept, or they would keep their block's activations too.
        by_tile = forward_pass.routed.setdefault(self.layer, {})
        by_tile.setdefault(forward_pass.tile.start, Routed(loads, scores))
        if self.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights, choices

    def mix(
        self, hidden: Tensor, weights: Tensor, choices: Tensor, forward_pass: ForwardPass
    ) -> Tensor:
        """This tensor-parallel rank's term of the result `[T, H]`."""

        def experts(rows: Tensor, ends: Tensor) -> Tensor:
            return self.down(
                self.activation(self.gate_up(rows, forward_pass, ends)), forward_pass, ends
            )

        routing = Routing(choices, self.count)
        results = self.ep.run(routing.dispatch(hidden), routing.ends, experts)
        return routing.combine(results, weights.to(hidden.dtype))
