"""AdamW, and gradient clipping for runs without ZeRO."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pulse_train.config.optimizer import OptimizerOptions
from pulse_train.errors import UserError
from pulse_train.model.placement import placement_of

#: The names of Adam's two moments in its state.
MOMENTS = ("exp_avg", "exp_avg_sq")
#: On a CPU, a norm is taken of so many elements at a time.
_NORM_ROW = 4096


def optimizer_class(options: OptimizerOptions) -> Callable[..., torch.optim.Optimizer]:
    if options.optimizer != "apex-adam":
        return partial(torch.optim.AdamW, fused=True)
    try:
        from apex.optimizers import FusedAdam
    except ImportError:
        raise UserError(
            "--optimizer apex-adam needs NVIDIA's apex, built from github.com/NVIDIA/apex with "
            "its CUDA extensions (the apex on PyPI is another project). The default optimizer is "
            "fused too and needs nothing."
        ) from None
    return FusedAdam


def make_optimizer(
    parameters: Sequence[nn.Parameter], options: OptimizerOptions
) -> torch.optim.Optimizer:
    """Every parameter joins one of two groups. Its role says whether it gets weight decay."""
    groups = []
    for decays in (True, False):
        if members := [p for p in parameters if placement_of(p).role.decays == decays]:
            groups.append({"params": members, "weight_decay": options.weight_decay * decays})
    betas = (options.adam_beta1, options.adam_beta2)
    return optimizer_class(options)(groups, lr=options.lr, betas=betas, eps=options.adam_eps)


def clip_factor(norm: Tensor, limit: float) -> Tensor:
    """What scales a gradient of this `norm` to at most `limit`. A limit of 0 means none."""
    return (limit / (norm + 1e-6)).clamp(max=1.0) if limit else torch.ones_like(norm)


def squared_norm(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """The sum of all squares in `gradients`, as an fp32 number on the `device`."""
    if device.type != "cpu" and gradients:
        return nn.utils.get_total_norm(gradients).square()
    # A CPU adds one square after another, which loses 4% of the norm of 260 million elements.
    total = torch.zeros((), dtype=torch.float64, device=device)
    for gradient in gradients:
        flat = gradient.flatten()
        whole = len(flat) - len(flat) % _NORM_ROW
        for rows in (flat[:whole].view(-1, _NORM_ROW), flat[whole:]):
            total += torch.linalg.vector_norm(rows, dim=-1).double().square().sum()
    return total.float()


def clip_gradients(parameters: Sequence[nn.Parameter], limit: float, model_group: Any) -> Tensor:
    """Scale the gradients to a norm of at most `limit`, and return the norm that they had."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    counted = [p.grad for p in parameters if p.grad is not None and placement_of(p).owner]
    squares = squared_norm(counted, parameters[0].device)
    dist.all_reduce(squares, group=model_group)
    norm = squares.sqrt()
    if limit and gradients:
        torch._foreach_mul_(gradients, clip_factor(norm, limit))
    return norm
