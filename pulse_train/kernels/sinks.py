"""Attention sinks: a learned logit for each head, which joins the softmax and has no value.

Once the sinks are merged into the output and its log-sum-exp, a flash kernel's backward pass gives
the right gradients of q, k and v without knowing of them.
"""

import torch
from torch import Tensor


def merge_sinks(output: Tensor, log_sums: Tensor, sinks: Tensor) -> None:
    """Merge the fp32 `sinks [heads]` into `output [T, heads, D]` and `log_sums [T, heads]`."""
    output.mul_((log_sums - sinks).sigmoid_()[..., None])
    torch.logaddexp(log_sums, sinks, out=log_sums)


def sinks_gradient(gradient: Tensor, output: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """Return the gradient of `sinks [heads]`, from the merged `output` and its `gradient`."""
    dots = torch.linalg.vecdot(gradient.float(), output.float())
    return -dots.mul_((sinks - log_sums).exp_()).sum(0)
