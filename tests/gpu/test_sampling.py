"""The Triton kernels of a decode step, and the CUDA graphs that replay it."""

import warnings
from dataclasses import replace

import pytest
import torch

from pulse_train.generation.graphs import DecodeGraphs
from pulse_train.generation.requests import SamplingParams
from pulse_train.generation.sampler import Sampler, SamplerLimits
from pulse_train.kernels.choice import choose_decoding
from tests.gpu.device import DEVICE, DTYPES, REAL
from tests.model.test_transformer import load
from tests.support import decoding
from tests.support.models import make_model, reference_model
from tests.support.sampling import random_requests

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.skipif(not REAL, reason="CUDA graphs cannot be emulated")
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


@each_dtype
def test_the_decode_kernels_pass_their_first_check(dtype):
    assert choose_decoding(DEVICE, dtype).name == "triton"


@each_dtype
@pytest.mark.parametrize("case", decoding.ATTENTION, ids=str)
def test_attention_over_the_cache(dtype, case):
    decoding.check_attention(DEVICE, dtype, *case)


@each_dtype
def test_the_recurrent_steps(dtype):
    decoding.check_convolution(DEVICE, dtype)
    decoding.check_delta_rule(DEVICE, dtype)


@pytest.mark.parametrize("filters", decoding.FILTERS, ids=str)
def test_a_draw_is_the_best_token_that_the_filters_leave(filters):
    decoding.check_draws(DEVICE, torch.bfloat16, filters, 256 if REAL else 6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_end_the_draw():
    decoding.check_draws_from_broken_logits(DEVICE, torch.bfloat16)


def sampled(model, requests, params, **limits):
    sampler = Sampler(model, limits=replace(SamplerLimits.of(DEVICE.type), **limits))
    return [replies for _, replies in sorted(sampler.sample(requests, params))]


@pytest.mark.parametrize("family", ["llama3", "gpt-oss", "qwen3.5"])
def test_log_probabilities_are_those_of_transformers(tmp_path, whole_model, family):
    folder = make_model(tmp_path, family)
    model, reference = load(folder, device=DEVICE), reference_model(folder, torch.float32)
    requests = random_requests(3, 70)
    params = SamplingParams(num_generations=2, max_completion_length=20 if REAL else 3)
    for request, replies in zip(requests, sampled(model, requests, params), strict=True):
        for reply in replies:
            ids = torch.tensor([*request.ids, *reply.ids])
            log_probs = reference(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
            expected = log_probs[-len(reply.ids) :, 0].tolist()
            assert reply.log_probs == pytest.approx(expected, abs=1e-4)


@real_gpu
@pytest.mark.parametrize("family", ["llama3", "gpt-oss", "qwen3.5"])
def test_graphs_give_the_replies_of_eager_steps(tmp_path, monkeypatch, family):
    model = load(make_model(tmp_path, family), device=DEVICE, dtype=torch.bfloat16)
    # Replies start and end at different times, in graphs of 16 rows and of 8.
    requests = [
        replace(request, max_completion_length=9 * (1 + number))
        for number, request in enumerate(random_requests(1, 30, 5, 70, 12))
    ]
    params = SamplingParams(num_generations=4, top_k=50, top_p=0.9, max_completion_length=45)
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(id(graph)), replay(graph))
    )
    from_graphs = sampled(model, requests, params, replies=16)
    assert len(replayed) > 45 and len(set(replayed)) == 2
    # The same rows as in the graphs, since another shape would round differently.
    monkeypatch.setattr(DecodeGraphs, "__call__", lambda self, rows: self._step(rows))
    assert from_graphs == sampled(model, requests, params, replies=16)


@real_gpu
def test_the_host_does_not_wait_for_each_token(tmp_path):
    model = load(make_model(tmp_path), device=DEVICE, dtype=torch.bfloat16)

    def waits(new_tokens):
        params = SamplingParams(num_generations=4, max_completion_length=new_tokens)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                sampled(model, random_requests(20), params)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(each.message) for each in caught)

    waits(16)
    # Every 16 steps, the host fetches the tokens and their log-probabilities.
    assert 0 < waits(80) - waits(16) <= 2 * 64 // 16


@real_gpu
def test_a_step_that_cannot_be_captured_runs_eagerly_and_says_so(capsys):
    count = torch.zeros(1, device=DEVICE)
    steps = DecodeGraphs(lambda rows: count.add_(rows).item(), DEVICE)
    for _ in range(4):
        steps(8)
    assert count.item() == 32
    assert capsys.readouterr().err.count("without CUDA graphs") == 1
    # A capture that was left open would break the generator and the allocator.
    assert torch.rand(9, device=DEVICE).max() < 1
    torch.cuda.empty_cache()
