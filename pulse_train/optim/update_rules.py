"""The two ways to apply AdamW to a rank's share of the weights, and the choice between them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pulse_train.kernels.choice import kernels_for
from pulse_train.kernels.reference import AdamStep
from pulse_train.optim.adamw import STATE_NAMES, AdamW
from pulse_train.optim.model_copy import copy_to_model

#: `rule(adam, weights, factor, norm)` multiplies the gradients by `factor`, updates the fp32 master
#: weights, copies them to the model's weights and sets the gradients to zero.
#:
#: `weights` maps each master tensor to the same elements of the model's weights, and a master's
#: `grad` is its gradient. If the whole gradient's `norm` is not finite, a rule only sets the
#: gradients to zero. `factor` and `norm` are on the device, and a GPU's rule must not wait.
UpdateRule = Callable[[AdamW, Mapping[Tensor, Tensor], Tensor, Tensor], None]


def choose_update_rule(device: torch.device, data_ranks: int) -> UpdateRule:
    """A CPU rank without data-parallel peers has a kernel for the whole update."""
    if device.type == "cpu" and data_ranks == 1:
        return update_in_one_pass
    return update_with_torch


def update_with_torch(
    adam: AdamW, weights: Mapping[Tensor, Tensor], factor: Tensor, norm: Tensor
) -> None:
    """Scale, step, copy and clear: four passes over memory."""
    gradients = [master.grad for master in weights if master.grad is not None]
    torch._foreach_mul_(gradients, factor)
    adam.skip_unless_finite(norm)
    adam.step()
    for master, model_weights in weights.items():
        copy_to_model(master, model_weights)
    torch._foreach_zero_(gradients)


def update_in_one_pass(
    adam: AdamW, weights: Mapping[Tensor, Tensor], factor: Tensor, norm: Tensor
) -> None:
    """Do all of it in one kernel for each master tensor."""
    if not norm.isfinite():
        torch._foreach_zero_([master.grad for master in weights if master.grad is not None])
        return
    for group in adam.optimizer.param_groups:
        group["step"] += 1
        step = AdamStep(
            number=group["step"],
            lr=group["lr"],
            betas=group["betas"],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            clipping=float(factor),
        )
        for master in group["params"]:
            moments = [adam.state_of(master, name) for name in STATE_NAMES]
            kernels = kernels_for(weights[master])
            kernels.adamw(master, master.grad, moments, weights[master], step)
