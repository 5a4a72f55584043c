"""Calls the C kernels of a decode step. `kernels/decode.py` documents each of them."""

from functools import cache

import torch
from torch import Tensor

from pulse_train.kernels.adapter import Adapter
from pulse_train.kernels.cpu.decoding import PACKAGE
from pulse_train.kernels.cpu.library import LANES, call
from pulse_train.kernels.decoding import reference
from pulse_train.kernels.decoding.draws import Filters, top_k_floors


def decode_linear(
    inputs: Tensor, weight: Tensor, adapter: Adapter | None, dtype: torch.dtype
) -> Tensor:
    rows, depth = inputs.shape
    width = weight.shape[0]
    assert weight.shape[1] == depth and weight.dtype == inputs.dtype
    a = b = parts = None
    count, rank, scale = 0, 0, 1.0
    if adapter is not None:
        parts = _parts_of(adapter.columns)
        if parts is None:
            return reference.decode_linear(inputs, weight, adapter, dtype)
        a, b = adapter.a.contiguous(), adapter.b.contiguous()
        count, rank, scale = len(adapter.columns), b.shape[1], float(adapter.scale)
        assert a.dtype == b.dtype == inputs.dtype and a.shape == (count * rank, depth)
    output = torch.empty(rows, width, dtype=dtype, device=inputs.device)
    # Room for copies of the inputs and of each narrow product, in whole vectors.
    row_size = 2 * (depth + LANES) + count * (rank + LANES)
    scratch = inputs.new_empty(rows + LANES, row_size, dtype=torch.float32)
    call(
        "decode_linear",
        *(inputs.contiguous(), weight.contiguous(), output, scratch, dtype == torch.float32),
        *(rows, width, depth, a, b, parts, count, rank, scale, torch.get_num_threads()),
        package=PACKAGE,
        dtype=inputs.dtype,
    )
    return output


@cache
def _parts_of(columns: tuple[range, ...]) -> Tensor | None:
    """The kernel's `Part` for each adapter, or None if one begins or ends inside a vector."""
    parts, row = [], 0
    for each in columns:
        if each.start % LANES or each.stop % LANES:
            return None
        parts.append((row, each.start, each.stop))
        row += len(each)
    return torch.tensor(parts, device="cpu")


def decode_attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    spans: Tensor,
    window: int | None,
    sinks: Tensor | None,
    longest: int,
) -> Tensor:
    rows, heads, size = q.shape
    kv_heads, capacity, _ = keys.shape
    q = _token_contiguous(q)
    k_stride = v_stride = 0
    if k is not None and v is not None:
        k, v = _token_contiguous(k), _token_contiguous(v)
        k_stride, v_stride = k.stride(0), v.stride(0)
    output = q.new_empty(rows, heads, size)
    call(
        "decode_attend",
        *(q, k, v, keys, values, spans, sinks, output, q.stride(0), k_stride, v_stride),
        *(rows, heads, kv_heads, size, capacity, window or longest, torch.get_num_threads()),
        package=PACKAGE,
        dtype=q.dtype,
    )
    return output


def _token_contiguous(heads: Tensor) -> Tensor:
    return heads if heads.stride()[1:] == (heads.shape[2], 1) else heads.contiguous()


def decode_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    output = v.new_empty(v.shape)
    tensors = q, k, v, g.float(), beta.float(), states, slots, output
    call(
        "decode_delta_rule",
        *(tensor.contiguous() for tensor in tensors),
        *(*k.shape[:2], *states.shape[1:], reference.NORM_EPSILON, torch.get_num_threads()),
        package=PACKAGE,
        dtype=v.dtype,
    )
    return output


def choose_tokens(
    logits: Tensor, keys: Tensor, positions: Tensor, filters: Filters, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`dtype` names the build of the library. All builds draw alike."""
    logits = logits.float().contiguous()
    tokens, log_probs = keys.new_empty(len(keys)), logits.new_empty(len(keys))
    call(
        "choose_tokens",
        *(logits, keys.contiguous(), positions.long().contiguous(), top_k_floors(logits, filters)),
        *(tokens, log_probs, *logits.shape, not filters.temperature),
        *(filters.scale, float(filters.top_p), filters.log_min_p, torch.get_num_threads()),
        package=PACKAGE,
        dtype=dtype,
    )
    return tokens, log_probs
