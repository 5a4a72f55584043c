"""Prepares the arguments of the kernels that `delta_rule.h` describes, and calls them."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.kernels.cpu.library import CHUNK, LANES, call
from pulse_train.kernels.cpu.recurrent import PACKAGE
from pulse_train.kernels.segments import Segments


class _Walk(NamedTuple):
    """The order in which the threads visit the chunks of a micro-batch."""

    #: `[chunks, 5]`, each a `Chunk` of `delta_rule.h`, tree by tree and depth first.
    chunks: Tensor
    #: `[trees, 2]`: where each tree's chunks start and end. Threads take the largest first.
    trees: Tensor
    #: The most chunks in a tree.
    largest: int
    #: The most segments from a root to a leaf.
    depths: int


def _walk(segments: Segments) -> _Walk:
    children: dict[int, list[int]] = {}
    for segment, parent in enumerate(segments.parents):
        children.setdefault(parent, []).append(segment)
    chunks: list[tuple[int, int, int, int, bool]] = []
    trees = []
    for root in children[-1]:
        start, waiting = len(chunks), [(root, -1, 0)]
        while waiting:
            segment, previous, depth = waiting.pop()
            rows = segments.rows[segment]
            for first in rows[::CHUNK]:
                is_leaf = first + CHUNK >= rows.stop and segment not in children
                chunks.append((first, min(CHUNK, rows.stop - first), previous, depth, is_leaf))
                previous = len(chunks) - 1 - start
            waiting += [(child, previous, depth + 1) for child in children.get(segment, ())]
        trees.append((start, len(chunks)))
    trees.sort(key=lambda tree: tree[0] - tree[1])
    depths = 1 + max(chunk[3] for chunk in chunks)
    return _Walk(torch.tensor(chunks), torch.tensor(trees), trees[0][1] - trees[0][0], depths)


class _Arguments(ctypes.Structure):
    """The arguments of `delta_rule.h`, laid out as its struct is."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "g", "beta")),
        *((name, ctypes.c_void_p) for name in ("chunks", "trees", "scratch")),
        *((name, ctypes.c_int64) for name in ("q_step", "k_step", "v_step")),
        *((name, ctypes.c_int64) for name in ("tree_count", "scratch_size", "heads", "group")),
        *((name, ctypes.c_int64) for name in ("key_size", "value_size", "depths", "threads")),
        ("scale", ctypes.c_float),
    )


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments
) -> Tensor:
    gates = g.float().contiguous(), beta.float().contiguous()
    settings = segments.planned(_walk), q.shape[2] ** -0.5
    output = _DeltaRule.apply(*map(_in_whole_vectors, (q, k, v)), *gates, *settings)
    return output if output.shape == v.shape else output[..., : v.shape[2]]


def _in_whole_vectors(heads: Tensor) -> Tensor:
    """Pad each head to whole vectors. The heads of a token must lie side by side."""
    padding = -heads.shape[2] % LANES
    if padding:
        heads = F.pad(heads, (0, padding))
    return heads.float() if heads[0].is_contiguous() else heads.float().contiguous()


def _run(
    name: str, inputs: Sequence[Tensor], walk: _Walk, scale: float, kept: int, *results: Tensor
) -> None:
    """Call a kernel. Each thread has room for the states and errors of `kept` chunks."""
    q, k, v = inputs[:3]
    (key_heads, keys), (heads, values) = q.shape[1:], v.shape[1:]
    buffers = CHUNK * (7 * keys + 4 * values + CHUNK) + (walk.depths + 1) * keys * values
    threads = torch.get_num_threads()
    scratch = v.new_empty(threads, buffers + kept * (keys + CHUNK) * values)
    pointers = (tensor.data_ptr() for tensor in (*inputs, walk.chunks, walk.trees, scratch))
    steps = q.stride(0), k.stride(0), v.stride(0)
    sizes = len(walk.trees), scratch.shape[1], heads, heads // key_heads, keys, values, walk.depths
    call(name, _Arguments(*pointers, *steps, *sizes, threads, scale), *results, package=PACKAGE)


class _DeltaRule(torch.autograd.Function):
    """Both passes of the C delta rule."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.walk, ctx.scale = arguments
        output = inputs[2].new_empty(inputs[2].shape)
        _run("delta_rule_forward", inputs, ctx.walk, ctx.scale, 0, output)
        ctx.save_for_backward(*inputs)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        q, _, v, g, _ = inputs = ctx.saved_tensors
        tokens, key_heads, keys = q.shape
        # Value heads that share a key head run on different threads, so each has its own copy.
        of_qk = [q.new_empty(tokens, key_heads, v.shape[1] // key_heads, keys) for _ in "qk"]
        others = v.new_empty(v.shape), g.new_empty(g.shape), g.new_empty(g.shape)
        tensors = gradient.contiguous(), *of_qk, *others
        _run("delta_rule_backward", inputs, ctx.walk, ctx.scale, ctx.walk.largest, *tensors)
        summed = (each.sum(2) if each.shape[2] > 1 else each.squeeze(2) for each in of_qk)
        return *summed, *others, None, None
