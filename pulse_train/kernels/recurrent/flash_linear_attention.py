"""The delta rule by flash-linear-attention's kernels, with one call for each level of the tree."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_train.kernels.recurrent.plans import Level, levels_of
from pulse_train.kernels.segments import Segments, to_device

#: The tokens in a chunk of flash-linear-attention.
_CHUNK = 64


class _Plan(NamedTuple):
    """The calls that cover a prefix tree: one for each of its levels."""

    levels: list[Level]
    #: For each level, the keyword arguments that tell the kernels where its segments lie.
    bounds: list[dict[str, Tensor]]
    #: The tokens sorted by level, and the way back. None if they are in that order already.
    order: Tensor | None
    inverse: Tensor | None


def _plan(segments: Segments) -> _Plan:
    device = segments.device
    levels, bounds = levels_of(segments.rows, segments.parents, device), []
    for level in levels:
        lengths = [len(run) for run in level.runs]
        edges = torch.tensor([0, *accumulate(lengths)])
        # Left to list the chunks itself, the library would make the host wait for the GPU.
        chunks = [(run, n) for run, size in enumerate(lengths) for n in range(-(-size // _CHUNK))]
        bounds.append(
            {
                "cu_seqlens": to_device(edges, device),
                "cu_seqlens_cpu": edges,
                "chunk_indices": to_device(torch.tensor(chunks), device),
            }
        )
    runs = [run for level in levels for run in level.runs]
    if runs == segments.rows:
        return _Plan(levels, bounds, None, None)
    order = torch.cat([torch.arange(run.start, run.stop) for run in runs])
    return _Plan(levels, bounds, to_device(order, device), to_device(order.argsort(), device))


def delta_rule(
    chunk_gated_delta_rule: Callable[..., tuple[Tensor, Tensor | None]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
) -> Tensor:
    """The first argument is the library's function of that name."""
    plan = segments.planned(_plan)
    sizes = [sum(map(len, level.runs)) for level in plan.levels]
    pieces = (_by_level(tensor, plan.order, sizes) for tensor in (q, k, v, g, beta))
    outputs, states = [], None
    for level, bounds, *inputs in zip(plan.levels, plan.bounds, *pieces, strict=True):
        output, states = chunk_gated_delta_rule(
            *(tensor[None] for tensor in inputs),
            initial_state=level.initial_states(states),
            output_final_state=level is not plan.levels[-1],
            use_qk_l2norm_in_kernel=True,
            **bounds,
        )
        outputs.append(output.squeeze(0))
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return output if plan.inverse is None else output.index_select(0, plan.inverse)


def _by_level(rows: Tensor, order: Tensor | None, sizes: list[int]) -> tuple[Tensor, ...]:
    rows = rows if order is None else rows.index_select(0, order)
    return rows.split(sizes) if len(sizes) > 1 else (rows,)
