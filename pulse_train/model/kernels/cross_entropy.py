"""The output layer fused with the loss: logits exist only a chunk at a time.

Under tensor parallelism each rank scores its own part of the vocabulary, and the ranks exchange
three numbers a label.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pulse_train.model.kernels.matmul import matmul
from pulse_train.parallel.tensor import TensorParallel

#: Logits held at once, and how much of the vocabulary one product covers: on a CPU, as much as
#: stays in the cache while the softmax passes over it.
CHUNK = {"cpu": 48 << 20, "cuda": 512 << 20}
TILE = {"cpu": 2048, "cuda": 1 << 30}


class Targets(NamedTuple):
    #: `[L]` labels, counted from the first row of this rank's part of the vocabulary.
    labels: Tensor
    #: The whole vocabulary. Ranks whose parts of it differ must still cut the same chunks.
    vocabulary: int
    tp: TensorParallel


def summed_loss(
    hidden: Tensor, weight: Tensor, targets: Targets, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum of the losses, each taken `counts [L]` times, and the losses `[L]`, detached.

    `hidden` is `[L, H]` and `weight` `[V, H]`.
    """
    # fp16 needs the loss scale, which arrives only with the backward pass.
    if hidden.dtype == torch.float16 or not torch.is_grad_enabled():
        losses = token_losses(hidden, weight, targets)
        return losses @ counts, losses.detach()
    return _SummedLoss.apply(hidden, weight, targets, counts)


def token_losses(hidden: Tensor, weight: Tensor, targets: Targets) -> Tensor:
    """The fp32 losses `[L]`. The backward pass computes the logits again."""
    return _TokenLosses.apply(hidden, weight, targets)


class _SummedLoss(torch.autograd.Function):
    """Takes the gradients while the logits are at hand, and only scales them later."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Targets, counts: Tensor) -> Any:
        losses, *ctx.gradients = _score(hidden, weight, targets, counts, ctx.needs_input_grad[1])
        ctx.dtype = hidden.dtype
        ctx.mark_non_differentiable(losses)
        return losses @ counts, losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        return *(g if g is None else g.mul_(scale).to(ctx.dtype) for g in gradients), None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Targets) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.targets = targets
        return _score(hidden, weight, targets, None, False)[0]

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> Any:
        hidden, weight = ctx.saved_tensors
        _, *gradients = _score(hidden, weight, ctx.targets, scales, ctx.needs_input_grad[1])
        return *(g if g is None else g.to(hidden.dtype) for g in gradients), None


def _score(
    hidden: Tensor, weight: Tensor, targets: Targets, scales: Tensor | None, for_weight: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The losses and, given `scales`, the fp32 gradients of `losses @ scales`."""
    tile, tp = TILE[hidden.device.type], targets.tp
    rows = max(CHUNK[hidden.device.type] * tp.size // targets.vocabulary, 1)
    chunks = -(-len(hidden) // rows)
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    hidden_gradient = None if scales is None else torch.zeros_like(hidden, dtype=torch.float32)
    weight_gradient = torch.zeros_like(weight, dtype=torch.float32) if for_weight else None
    for chunk in range(chunks):
        at = slice(chunk * len(hidden) // chunks, (chunk + 1) * len(hidden) // chunks)
        inputs, labels = hidden[at], targets.labels[at, None]
        tiles, peaks, sums, picked = [], [], [], losses.new_zeros(len(inputs), 1)
        for first in range(0, len(weight), tile):
            logits = matmul(inputs, weight[first : first + tile].T).float()
            column = (labels - first).clamp_(0, logits.shape[1] - 1)
            here = column == labels - first
            picked += logits.gather(1, column) * here
            peaks.append(logits.amax(1, keepdim=True))
            sums.append(logits.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
            if scales is not None:
                tiles.append((slice(first, first + tile), logits, column, here))
        peak = tp.all_reduce(torch.stack(peaks).amax(0), dist.ReduceOp.MAX)
        shifts = (torch.stack(peaks) - peak).exp_()
        total, picked = tp.all_reduce(torch.stack([(shifts * torch.stack(sums)).sum(0), picked]))
        losses[at] = (total.log() + (peak - picked))[:, 0]
        if scales is None or hidden_gradient is None:
            continue
        scale = scales[at, None]
        for (part, exps, column, here), factor in zip(tiles, shifts * scale / total, strict=True):
            gradient = exps.mul_(factor).scatter_add_(1, column, -scale * here).to(hidden.dtype)
            hidden_gradient[at] += matmul(gradient, weight[part])
            if weight_gradient is not None:
                weight_gradient[part] += matmul(gradient.T, inputs)
    return losses, hidden_gradient, weight_gradient
