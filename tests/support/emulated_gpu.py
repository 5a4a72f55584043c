"""The GPU's kernels on a CPU: Triton's interpreter, and stand-ins for the ops that need CUDA.

The stand-ins are registered with torch under the real ops, so torch checks each call's signature.
They follow flash attention's source in what they accept and in how they lay out their results.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from pulse_train.kernels import offers
from tests.support.cpu_kernels import choosing_anew


@contextmanager
def emulated_gpu():
    """Tensors on the CPU get the kernels of an H100. Here, flash attention also takes fp32."""
    ops = torch.library.Library("aten", "IMPL")
    ops.impl("_flash_attention_forward", flash_forward, "CPU")
    ops.impl("_flash_attention_backward", flash_backward, "CPU")
    ops.impl("addmm.dtype_out", addmm_in_fp32, "CPU")
    try:
        with choosing_anew() as patch, language_patched_once(patch):
            patch.setenv("PULSE_TRAIN_KERNELS", "compiled")
            offer = offers.triton_layers(torch.bfloat16, (9, 0))
            patch.setattr(offers, "for_layers", lambda *_: [offer])
            patch.setattr(offers, "for_decoding", lambda *_: [offers.triton_decoding()])
            mend_interpreter(patch)
            yield
    finally:
        ops._destroy()


@contextmanager
def language_patched_once(patch):
    """The interpreter patches `triton.language` anew for each launch and each `tl.sum` in it."""
    from triton.runtime import interpreter

    patch_language, modules = interpreter._patch_lang, set()
    with ExitStack() as restoring:

        def once(function):
            if function.__module__ not in modules:
                modules.add(function.__module__)
                restoring.callback(patch_language(function).restore)
            return interpreter._LangPatchScope()

        patch.setattr(interpreter, "_patch_lang", once)
        yield


def mend_interpreter(patch):
    """It truncates to bf16, multiplies bf16's bits as integers, and cannot loop to a loaded end."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot, patch_tensor = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, source, target):
        source = widened(source)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        rounded = torch.from_numpy(np.array(source.data)).bfloat16()
        return Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(builder, "create_dot", lambda s, a, b, *r: dot(s, widened(a), widened(b), *r))
    patch.setattr(interpreter, "_patch_lang_tensor", with_index)
    # Half of its time goes into checks for overflow, whose results only a debug build reads.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    patch.setattr(interpreter.interpreter_builder, "options", options)


def addmm_in_fp32(total, a, b, out_dtype, *, out):
    assert total.dtype == out.dtype == out_dtype == torch.float32 and a.dtype == b.dtype
    return torch.addmm(total, a.float(), b.float(), out=out)


def _sequences(q, k, v, query_edges, key_edges, max_q, max_k, causal, left, right):
    """For each sequence: its rows, its keys and values for every query head, and its scores."""
    assert q.dtype == k.dtype == v.dtype and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    for tensor in (q, k, v):
        assert tensor.stride(2) == 1
        assert tensor.storage_offset() % 8 == tensor.stride(0) % 8 == tensor.stride(1) % 8 == 0
    for edges, rows, most in ((query_edges, q, max_q), (key_edges, k, max_k)):
        assert edges.dtype == torch.int32 and edges.is_contiguous()
        assert (edges[0], edges[-1]) == (0, len(rows))
        assert 0 < edges.diff().min() <= edges.diff().max() <= most
    assert max_q > 1, "the kernel would take its path for generation"
    left, right = (-1 if left >= max_k else left), (0 if causal else right)
    for rows, keys in zip(*(pairwise(e.tolist()) for e in (query_edges, key_edges)), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        key, value = (
            t[keys].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), key) * q.shape[-1] ** -0.5
        # The last query is aligned with the last key.
        ahead = torch.arange(-len(key), 0) - torch.arange(rows.start - rows.stop, 0)[:, None]
        hidden = (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right)
        yield rows, keys, key, value, scores.masked_fill(hidden, -torch.inf)


def flash_forward(q, k, v, *arguments, window_size_left, window_size_right):
    *edges_and_lengths, dropout, causal, debug = arguments
    assert not dropout and not debug
    output, log_sums = q.new_empty(q.shape), torch.empty(q.shape[1], len(q))
    settings = *edges_and_lengths, causal, window_size_left, window_size_right
    for rows, _, _, value, scores in _sequences(q, k, v, *settings):
        log_sums[:, rows] = scores.logsumexp(-1)
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(q.dtype).float(), value)
    state = torch.zeros(2, dtype=torch.uint64)
    return output, log_sums, state, state[0].clone(), q.new_empty(0)


def flash_backward(gradient, q, k, v, output, log_sums, *arguments, **window):
    *edges_and_lengths, dropout, causal, _, _ = arguments
    assert not dropout and gradient.shape == output.shape == q.shape
    assert gradient.dtype == output.dtype == q.dtype and log_sums.dtype == torch.float32
    assert log_sums.shape == (q.shape[1], len(q)) and log_sums.is_contiguous()
    of_q, of_k, of_v = (t.new_empty(t.shape) for t in (q, k, v))
    settings = *edges_and_lengths, causal, window["window_size_left"], window["window_size_right"]

    def summed_over_group(weights, values):
        each = torch.einsum("hqk,qhd->khd", weights.to(q.dtype).float(), values.float())
        return each.to(q.dtype).unflatten(1, (k.shape[1], -1)).sum(2)

    for rows, keys, key, value, scores in _sequences(q, k, v, *settings):
        # As the kernel does, trust the given output and logarithms, and normalize nothing anew.
        weights, incoming = (scores - log_sums[:, rows, None]).exp(), gradient[rows].float()
        mean = (incoming * output[rows]).sum(-1).T[..., None]
        of_scores = weights * (torch.einsum("qhd,khd->hqk", incoming, value) - mean)
        of_scores *= q.shape[-1] ** -0.5
        of_q[rows] = torch.einsum("hqk,khd->qhd", of_scores.to(q.dtype).float(), key)
        of_k[keys] = summed_over_group(of_scores, q[rows])
        of_v[keys] = summed_over_group(weights, incoming)
    return of_q, of_k, of_v
