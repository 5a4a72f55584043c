"""The gated delta rule of Gated DeltaNet."""

from torch import Tensor

from pulse_train.kernels.recurrent.choice import choose_recurrent
from pulse_train.kernels.segments import Segments


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments
) -> Tensor:
    """Return the outputs `[T, Hv, Dv]`, in the dtype of `v`.

    `q` and `k` are `[T, Hk, Dk]`, and `Hv / Hk` neighbouring heads of `v [T, Hv, Dv]` share each
    of their heads. `g`, the logarithm of the decay, and `beta` are `[T, Hv]`. With q and k scaled
    to length 1, each token updates its head's state `S [Dk, Dv]` and reads it:

        S = exp(g) S;  S += beta outer(k, v - k S);  output = q S / sqrt(Dk)

    The state is zero at a root. Any other segment starts from its parent's final state.
    """
    # With wrong shapes, a compiled kernel would read out of bounds and raise no error.
    assert q.shape == k.shape and len(q) == len(v) == segments.tokens
    assert g.shape == beta.shape == v.shape[:2] and v.shape[1] % q.shape[1] == 0
    return choose_recurrent(v.device, v.dtype).delta_rule(q, k, v, g, beta, segments)
