"""Attention over a tree of prefixes by merged flash calls, against attention under a full mask."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pulse_train.data.batching.micro_batcher import MicroBatcher
from pulse_train.kernels.attention import TreeAttention
from pulse_train.kernels.segments import Segments
from tests.gpu.device import DEVICE, REAL
from tests.gpu.test_triton import assert_agree
from tests.kernels.test_cpu import random_forest, sight_of, textbook_attention
from tests.model.test_transformer import assert_equals_transformers
from tests.support.models import as_examples, make_model, random_samples

pytestmark = pytest.mark.gpu


def pair(edges, parents, window):
    tree, seen = TreeAttention(edges, parents, DEVICE), sight_of(edges, parents, window).to(DEVICE)
    textbook = partial(textbook_attention, seen)
    return lambda q, k, v, *sinks: tree.attend(q, k, v, window, 0.0, *sinks), textbook


def heads(tokens, dtype, width=32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(tokens, n, width, generator=generator).to(DEVICE, dtype) for n in (4, 2, 2)]


def star(branches, prefix=256, length=8):
    return [0, *range(prefix, prefix + length * branches + 1, length)], [-1] + [0] * branches


@pytest.mark.parametrize("seed", range(36))
def test_a_random_forest(seed):
    random = np.random.default_rng(seed)
    edges, parents = random_forest(random)
    window = [None, None, 2, 3, 64, 100][random.integers(6)]
    dtype = [torch.bfloat16, torch.float16, torch.float32][seed % 3]
    assert_agree(
        *pair(edges, parents, window), *heads(edges[-1], dtype, [32, 24, 128, 12][seed % 4])
    )


@pytest.mark.parametrize(
    ("parents", "window", "width"),
    [([-1, -1, -1], 9, 32), ([-1, 0, 0], None, 256), ([-1, 0, 0], 30, 32), ([-1, 0, 0], 30, 512)],
)
def test_sinks_and_wide_heads(parents, window, width):
    sinks = torch.tensor([-1.5, 0.25, 2, 4.5], dtype=torch.bfloat16, device=DEVICE)
    inputs = heads(60, torch.bfloat16, width)
    assert_agree(*pair([0, 21, 26, 60], parents, window), *inputs, sinks)


@pytest.mark.parametrize("window", [None, 40])
def test_many_branches_add_to_a_prefixs_gradient_without_loss(window):
    edges, parents = star(300, prefix=50, length=1)
    assert_agree(*pair(edges, parents, window), *heads(edges[-1], torch.bfloat16))


def test_many_queries_on_a_short_prefix_are_spread_over_several_sequences():
    from pulse_train.kernels.triton.flash_calls import flash_calls

    edges, parents = star(25, prefix=9, length=100)
    _, level = flash_calls(Segments(edges, parents, DEVICE), None)
    assert level.query_edges.tolist() == [0, 1100, 2200, 2500]
    assert_agree(*pair(edges, parents, None), *heads(edges[-1], torch.bfloat16))


@pytest.mark.skipif(REAL, reason="the real flash kernel has no fp32")
@pytest.mark.parametrize(
    ("variant", "seed"),
    [("llama3", 0), ("mistral", 1), ("qwen3", 2), ("mixtral", 2)],
)
@pytest.mark.usefixtures("whole_model")
def test_a_step_with_shared_prefixes_equals_its_samples_alone(tmp_path, variant, seed):
    samples = random_samples(seed, count=12, tree=True)
    computed = assert_equals_transformers(make_model(tmp_path, variant), samples)
    assert (
        computed
        < MicroBatcher(128, share_prefixes=False).arrange(as_examples(samples)).computed_tokens
    )


class Allocations(TorchDispatchMode):
    """The bytes of the tensors that are made meanwhile: of those that live, and at their peak."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.flash_calls = {}, 0, 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        self.flash_calls += "flash_attention_forward" in str(op)
        given = {id(t.untyped_storage()) for t in tree_leaves(arguments) if torch.is_tensor(t)}
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if id(storage) not in given:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("window", [None, 200])
def test_memory_is_linear_in_the_tokens_however_many_branches_share_a_prefix(window):
    def measure(branches):
        edges, parents = star(branches)
        inputs = [tensor.requires_grad_() for tensor in heads(edges[-1], torch.bfloat16)]
        saved, attend = [], pair(edges, parents, window)[0]
        attend(*inputs)  # The calls are planned once, for all layers.
        with Allocations() as allocations:
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: saved.append(t.nbytes) or t.detach(), lambda t: t
            ):
                output = attend(*inputs)
            gc.collect()
            kept, calls = sum(allocations.live.values()), allocations.flash_calls
            output.backward(output.detach())
        assert allocations.flash_calls == calls, "attention was computed again"
        return sum(saved) / edges[-1], kept / edges[-1], allocations.peak / edges[-1]

    # For a token: q, k, v and the output in bf16, and a logarithm in fp32 for each head.
    queries, keys, logarithms = 4 * 32 * 2, 2 * 32 * 2, 4 * 4
    for branches in (2, 16, 64):
        saved, kept, peak = measure(branches)
        assert saved == 2 * queries + 2 * keys + logarithms
        assert kept < 1.01 * (queries + logarithms)
        # With a copy of the prefix for each of 64 branches, there would be 22 keys and values.
        assert peak < 7 * (queries + 2 * keys)
