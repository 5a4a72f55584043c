"""Compares a recurrent kernel with the reference before training uses it."""

from collections.abc import Callable

import torch
from torch import Tensor

from pulse_train.kernels.checks import DIFFERS, raised
from pulse_train.kernels.recurrent import reference
from pulse_train.kernels.segments import Segments

#: The allowed error, as a multiple of the dtype's epsilon times the reference's norm.
_TOLERANCE = {torch.float32: 256, torch.bfloat16: 8, torch.float16: 32}
#: Two trees. One forks twice, with a segment that is shorter than the convolution in between.
_EDGES, _PARENTS = [0, 70, 72, 81, 82, 100, 109], [-1, 0, 1, 1, 0, -1]


def fault_of(
    name: str, kernel: Callable[..., Tensor], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Check `kernel` against the reference's function `name`. Returns what is wrong, if any."""
    # This may run inside activation checkpointing, whose hooks must not record these tensors.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        expected = _results(name, getattr(reference, name), device, dtype)
        try:
            actual = _results(name, kernel, device, dtype)
        except Exception as error:  # Compilers and drivers raise errors of many kinds.
            return raised(error)
    limit = _TOLERANCE[dtype] * torch.finfo(dtype).eps
    agree = all(torch.dist(a, b) <= limit * b.norm() for a, b in zip(actual, expected, strict=True))
    return None if agree else DIFFERS


def _results(
    name: str, kernel: Callable[..., Tensor], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Return the output and all gradients. Torch's global generator is left alone."""
    generator, tokens = torch.Generator().manual_seed(0), _EDGES[-1]

    def new(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    if name == "convolution":
        inputs = [new(tokens, 176)[:, :144], new(144, 4)]
    else:
        # The decay is slow, so that a state from the wrong segment shows.
        gates = new(tokens, 4).float().abs() / -50, new(tokens, 4).sigmoid()
        inputs = [*(new(tokens, heads, 128) for heads in (2, 2, 4)), *gates]
    output = kernel(*(t.requires_grad_() for t in inputs), Segments(_EDGES, _PARENTS, device))
    gradients = torch.autograd.grad(output, inputs, new(*output.shape))
    return [tensor.detach().float() for tensor in (output, *gradients)]
