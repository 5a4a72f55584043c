"""SwiGLU and the rotary embedding by `elementwise.c`, outside autograd."""

import torch
from torch import Tensor

from pulse_train.model.kernels.compiled.library import LANES, call, serves


def can_gate(gate_up: Tensor) -> bool:
    return gate_up.shape[1] >= 2 * LANES and serves(gate_up)


def swiglu(gate_up: Tensor) -> Tensor:
    output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    call("swiglu_forward", gate_up.contiguous(), output, *output.shape, torch.get_num_threads())
    return output


def swiglu_backward(gate_up: Tensor, gradient: Tensor) -> Tensor:
    tensors = gate_up.contiguous(), gradient.contiguous(), gate_up.new_empty(gate_up.shape)
    call("swiglu_backward", *tensors, *gradient.shape, torch.get_num_threads())
    return tensors[-1]


def can_turn(heads: Tensor, cos: Tensor, sin: Tensor) -> bool:
    shape = (len(heads), 1, heads.shape[2] / 2)
    return cos.shape == sin.shape == shape and serves(heads, cos, sin)


def turn(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    tokens, count, width = heads.shape
    # Queries and keys are columns of one product, and are read where they lie.
    if heads.stride()[1:] != (width, 1):
        heads = heads.contiguous()
    tensors = heads, cos.contiguous(), sin.contiguous(), heads.new_empty(heads.shape)
    sizes = tokens, heads.stride(0), count, width // 2
    call("rotate", *tensors, *sizes, direction, torch.get_num_threads())
    return tensors[-1]
