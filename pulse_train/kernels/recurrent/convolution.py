"""The short convolution in front of a recurrent layer."""

from torch import Tensor

from pulse_train.kernels.recurrent.choice import choose_recurrent
from pulse_train.kernels.segments import Segments


def causal_convolution(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    """Return SiLU of the depthwise convolution of `x [T, C]` with `weight [C, K]`.

    A token reads itself with the last weight, and the K - 1 tokens before it in its sample with
    the others. Those may lie in several ancestors of its segment. Before a root they are zero.
    """
    # With wrong shapes, a compiled kernel would read out of bounds and raise no error.
    assert x.shape == (segments.tokens, len(weight)) and weight.dim() == 2
    return choose_recurrent(x.device, x.dtype).convolution(x, weight, segments)
