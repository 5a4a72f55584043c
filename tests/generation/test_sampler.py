"""The sampler in one process, against transformers and against the training pass."""

import gc
from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from pulse_train.data.batching.micro_batcher import MicroBatcher
from pulse_train.errors import TrainingError, UserError
from pulse_train.generation import sampler as sampler_module
from pulse_train.generation.cache import Cache, CacheCost, CacheSize
from pulse_train.generation.requests import Request, SamplingParams
from pulse_train.generation.sampler import Sampler, SamplerLimits
from pulse_train.model.inputs import ModelInputs
from tests.model.test_transformer import load
from tests.support.models import FAMILIES, SIZES, make_model, reference_model
from tests.support.sampling import random_requests, reply_example

ROOMY = SamplerLimits(replies=64, steps=4, prefill_tokens=2048)


def sampled(model, requests, params, limits=ROOMY, **options):
    """Each request's completions, in the order of the requests."""
    found = dict(Sampler(model, limits=limits).sample(requests, params, **options))
    return [found[index] for index in range(len(requests))]


def ids_of(results):
    return [[completion.ids for completion in completions] for completions in results]


@torch.no_grad()
def training_log_probs(model, prompt, reply):
    (batch,) = MicroBatcher(256).arrange([reply_example(prompt, reply)]).micro_batches
    return (-model(None, ModelInputs.of(batch, model.config.device, None, "")).result).tolist()


@torch.no_grad()
def next_logits(reference, ids):
    return reference(torch.tensor([ids])).logits[0, -1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_are_those_of_transformers_and_of_the_training_pass(tmp_path, family):
    folder = make_model(tmp_path, family)
    model, reference = load(folder), reference_model(folder, torch.float32)
    # A prompt of one token caches nothing, one of three is shorter than a convolution, and the
    # longest has several chunks of the delta rule. There are more replies than rows.
    requests = random_requests(1, 3, 28, 70)
    limits = SamplerLimits(replies=3, steps=5, prefill_tokens=40)
    greedy = SamplingParams(temperature=0, max_completion_length=12)
    for request, (reply,) in zip(requests, sampled(model, requests, greedy, limits), strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([[*request.ids, *reply.ids]])).logits[0]
        assert reply.ids == logits[len(request.ids) - 1 : -1].argmax(1).tolist()
        assert len(reply.ids) == 12

    params = SamplingParams(num_generations=2, max_completion_length=12)
    for request, replies in zip(requests, sampled(model, requests, params, limits), strict=True):
        assert replies[0].ids != replies[1].ids
        for reply in replies:
            expected = training_log_probs(model, request.ids, reply.ids)
            assert reply.log_probs == pytest.approx(expected, abs=1e-5)


def test_longrope_draws_each_token_as_if_its_whole_prefix_were_computed_again(tmp_path):
    folder = make_model(tmp_path, "phi3", original_max_position_embeddings=32)
    reference, requests = reference_model(folder), random_requests(28, 32, 33)
    params = SamplingParams(num_generations=2, max_completion_length=8)
    for request, replies in zip(requests, sampled(load(folder), requests, params), strict=True):
        for reply in replies:
            prefixes = ([*request.ids, *reply.ids[:count]] for count in range(8))
            rows = torch.stack([next_logits(reference, ids) for ids in prefixes]).log_softmax(1)
            assert reply.log_probs == pytest.approx(rows[range(8), reply.ids].tolist(), abs=1e-5)


@pytest.mark.parametrize("length", [28, 40])
def test_dynamic_rope_keeps_cached_keys_as_transformers_does(tmp_path, length):
    folder = make_model(tmp_path, "llama-dynamic", max_position_embeddings=32)
    (request,) = random_requests(length)
    params = SamplingParams(temperature=0, max_completion_length=16)
    ((reply,),) = sampled(load(folder), [request], params)
    expected = reference_model(folder).generate(
        torch.tensor([request.ids]),
        do_sample=False,
        max_new_tokens=16,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert reply.ids == expected.sequences[0, length:].tolist()
    best = torch.cat(expected.logits).log_softmax(1).amax(1)
    assert reply.log_probs == pytest.approx(best.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 0.5, "top_k": 9}, [TopKLogitsWarper(9)]),
        ({"temperature": 1.5, "top_p": 0.5}, [TopPLogitsWarper(0.5)]),
        (
            {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
            [TopKLogitsWarper(40), TopPLogitsWarper(0.9), MinPLogitsWarper(0.05)],
        ),
    ],
)
def test_draws_follow_the_distribution_of_transformers(folder, model, settings, warpers):
    (request,), draws = random_requests(5), 4000
    params = SamplingParams(num_generations=draws, max_completion_length=1, **settings)
    (replies,) = sampled(model, [request], params, replace(ROOMY, replies=1000))
    logits = next_logits(reference_model(folder), request.ids)[None]
    tempered = TemperatureLogitsWarper(params.temperature)(None, logits)
    expected = draws * LogitsProcessorList(warpers)(None, tempered.clone())[0].softmax(0)
    counts = torch.tensor([reply.ids[0] for reply in replies]).bincount(minlength=len(expected))
    assert not counts[expected == 0].any()

    # Pearson's test. The rare tokens count as one.
    common = expected >= 5
    statistic = ((counts - expected)[common] ** 2 / expected[common]).sum()
    statistic += (counts - expected)[~common].sum() ** 2 / expected[~common].sum().clamp(min=1)
    freedom = int(common.sum())
    assert freedom > 3 and statistic < freedom + 4 * (2 * freedom) ** 0.5

    unfiltered = tempered[0].log_softmax(0)[[reply.ids[0] for reply in replies]]
    assert [reply.log_probs[0] for reply in replies] == pytest.approx(unfiltered.tolist(), abs=1e-5)


@pytest.mark.parametrize("family", ["llama3", "qwen3.5"])
def test_replies_depend_on_no_batch_size_order_or_room_in_the_cache(tmp_path, family):
    model, requests = load(make_model(tmp_path, family)), random_requests(9, 1, 30, 4, 17, 2)
    params = SamplingParams(3, max_completion_length=14, stop_ids=tuple(range(0, 371, 9)))
    expected = ids_of(sampled(model, requests, params))
    assert len({len(ids) for replies in expected for ids in replies}) > 4
    # The longest prompt and one reply fill this cache.
    tight = CacheCost.of(model).total(CacheSize(replies=4, tokens=29 + 14))
    for limits in (SamplerLimits(1, 1, 1), SamplerLimits(5, 3, 20), SamplerLimits(4, 2, 99, tight)):
        assert ids_of(sampled(model, requests[::-1], params, limits))[::-1] == expected


def test_the_seed_the_step_and_the_key_each_change_the_draws(model):
    (request,), params = random_requests(5), SamplingParams(max_completion_length=8)
    first, same, other_key = sampled(model, [request, request, replace(request, key=1)], params)
    (other_seed,) = sampled(model, [request], replace(params, seed=1))
    (other_step,) = sampled(model, [request], params, step=1)
    assert first[0].ids == same[0].ids
    assert len({tuple(each[0].ids) for each in (first, other_key, other_seed, other_step)}) == 4


@pytest.mark.parametrize(
    ("extreme", "same_as"),
    [
        ({"temperature": 1e-300}, {"temperature": 0}),
        ({"top_p": 1e-300}, {"temperature": 0}),
        ({"min_p": 1.0}, {"temperature": 0}),
        ({"top_k": 1}, {"temperature": 0}),
        ({"top_k": 2**70}, {}),
    ],
)
def test_settings_at_the_end_of_their_range_give_their_limit(model, extreme, same_as):
    requests, params = random_requests(5, 9), SamplingParams(max_completion_length=6)
    expected = sampled(model, requests, replace(params, **same_as))
    assert ids_of(sampled(model, requests, replace(params, **extreme))) == ids_of(expected)


def test_a_prompt_is_computed_once_and_an_ended_reply_makes_room_at_once(model):
    first, *others = random_requests(20, 20, 20, 20)
    requests = [first, *(replace(request, max_completion_length=2) for request in others)]
    rows = []
    with model.register_forward_pre_hook(lambda _, given: rows.append(len(given[1].tokens))):
        params = SamplingParams(num_generations=2, max_completion_length=12)
        order = Sampler(model, limits=SamplerLimits(3, 2, 19)).sample(requests, params)
        assert [index for index, _ in order][:2] == [1, 2]
    # Six short replies pass through the third row while the two long ones run.
    assert Counter(rows) == {19: 4, 3: 12}


def test_a_reply_ends_at_a_stop_token_a_found_end_or_a_limit(model):
    (request,), params = random_requests(5), SamplingParams(max_completion_length=10)
    ((whole,),) = sampled(model, [request], params)
    assert (len(set(whole.ids)), whole.finish_reason) == (10, "length")

    def ending(request=request, find_end=None, **changes):
        ((reply,),) = sampled(model, [request], replace(params, **changes), find_end=find_end)
        assert reply.ids == whole.ids[: len(reply.ids)] and len(reply.log_probs) == len(reply.ids)
        return len(reply.ids), reply.finish_reason

    assert ending(stop_ids=(whole.ids[5], whole.ids[6])) == (6, "stop")
    assert ending(stop_ids=(whole.ids[9],)) == (10, "stop")
    assert ending(find_end=lambda ids: 5 if whole.ids[6] in ids else None) == (5, "stop")
    assert ending(replace(request, max_completion_length=3)) == (3, "length")
    ((last,),) = sampled(model, random_requests(SIZES["max_position_embeddings"] - 2), params)
    assert (len(last.ids), last.finish_reason) == (2, "length")


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([], "Prompt 2 has no tokens"),
        ([1] * 256, "Prompt 2 has 256 tokens.* 256 positions"),
        ([1, 371], "Prompt 2: the model has no row for token 371"),
        ([1] * 90, "Prompt 2 has 90 tokens.* cache of only 50. Lower --max-completion-length"),
    ],
)
def test_a_prompt_that_does_not_fit_is_refused_before_any_reply(model, ids, message):
    limits = replace(ROOMY, cache_bytes=CacheCost.of(model).total(CacheSize(2, 50)))
    params = SamplingParams(max_completion_length=4)
    with pytest.raises(UserError, match=message):
        next(Sampler(model, limits=limits).sample([Request([1], 0), Request(ids, 1)], params))


def test_weights_that_are_not_numbers_give_an_error_and_no_reply(folder):
    broken = load(folder)
    broken.layers[-1].norm.weight.data.fill_(torch.nan)
    with pytest.raises(TrainingError, match="not numbers"):
        sampled(broken, random_requests(3), SamplingParams(max_completion_length=3))


@pytest.mark.parametrize(
    ("family", "token", "slot"),
    [
        # Two of four layers have keys of their own: 3 heads of 8 values, and 3 heads of 16.
        ("gemma4-vision", 2 * (3 * 8 + 3 * 16) * 4, 0),
        # One layer has attention. Two have a state, and three inputs of the convolution.
        ("qwen3.5", 2 * 3 * 16 * 4, 2 * (6 * 32 * 12 + 3 * (2 * 3 * 32 + 6 * 12)) * 4),
    ],
)
def test_the_cache_takes_what_the_layers_declare(tmp_path, family, token, slot):
    model, size = load(make_model(tmp_path, family)), CacheSize(replies=3, tokens=50)
    assert CacheCost.of(model) == (token, slot)
    cache = Cache(model, size)
    pools = (cache.keys, cache.values, cache.tails, cache.states)
    held = sum(tensor.nbytes for pool in pools for tensor in pool.values())
    assert held == CacheCost.of(model).total(size)


@pytest.mark.parametrize("how", ["finished", "closed", "interrupted"])
def test_the_cache_is_freed_without_a_collection(model, monkeypatch, how):
    freed = []

    class WatchedCache(Cache):
        def __del__(self):
            freed.append(True)

    monkeypatch.setattr(sampler_module, "Cache", WatchedCache)
    short, long = random_requests(3, 4)
    requests = [replace(short, max_completion_length=1), long]
    results = Sampler(model).sample(
        requests, SamplingParams(max_completion_length=20), interrupted=lambda: how == "interrupted"
    )
    gc.disable()
    try:
        assert next(results)[0] == 0 and not freed and torch.is_grad_enabled()
        if how == "closed":
            results.close()
        assert len(list(results)) == (how == "finished")
        assert freed and model.training
    finally:
        gc.enable()
