"""A recorded decode step on a CPU gives the bits of an eager one."""

from dataclasses import replace

import pytest
import torch

from pulse_train.config.adapter import LoraOptions
from pulse_train.generation import graphs
from pulse_train.generation.requests import SamplingParams
from pulse_train.generation.sampler import Sampler, SamplerLimits
from pulse_train.kernels.cpu import recording
from pulse_train.kernels.cpu.recording import Recording
from pulse_train.kernels.elementwise import swiglu
from pulse_train.model.transformer import Transformer
from pulse_train.peft.lora import new_lora
from pulse_train.peft.quantization import Quantization
from tests.model.test_transformer import load
from tests.support.cpu_kernels import skip_unless_buildable
from tests.support.models import FAMILIES, make_model
from tests.support.sampling import random_requests


@pytest.fixture(autouse=True)
def compiled_kernels_without_gradients():
    skip_unless_buildable("AVX2")
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_give_the_replies_of_eager_ones(tmp_path, monkeypatch, family):
    assert_replays_agree(load(make_model(tmp_path, family), dtype=torch.bfloat16), monkeypatch)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_adapters_and_a_quantized_base_are_replayed(tmp_path, monkeypatch, quantize):
    base = load(make_model(tmp_path, hidden_size=192))
    config = replace(base.config, lora=new_lora(LoraOptions(lora_rank=4), base.config.spec))
    model = Transformer(replace(config, quantization=quantize and Quantization(quantize)))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        # These bytes are valid codes, and also small scales.
        values = parameter if parameter.is_floating_point() else parameter.view(torch.float32)
        values.normal_(std=0.1, generator=generator)
    assert_replays_agree(model, monkeypatch)


def assert_replays_agree(model, monkeypatch):
    # The third prompt takes over the rows of the first, and at the end there are fewer rows.
    pairs = zip(random_requests(5, 30, 1), (8, 12, 14), strict=True)
    requests = [replace(request, max_completion_length=length) for request, length in pairs]
    params = SamplingParams(num_generations=3, top_k=40, top_p=0.9)
    sampler = Sampler(model, limits=replace(SamplerLimits.of("cpu"), replies=6))
    replays, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: replays.append(replay(self)))
    replayed = dict(sampler.sample(requests, params))
    # The experts' kernels read on the host how many rows each expert has.
    assert bool(replays) == (not model.config.spec.num_experts)
    monkeypatch.setattr(graphs, "_STEPS_BEFORE_RECORDING", 1000)
    assert replayed == dict(sampler.sample(requests, params))


def test_a_replay_follows_its_inputs_through_kernels_views_and_torch():
    values, total = torch.zeros(3, 32), torch.zeros(3, 2)

    def step():
        first = swiglu(values + 1)
        # The second product is freed at once, and the third takes its buffer.
        second, third = swiglu(values).sum(), swiglu(values.flip(0))
        total.add_((first + third)[:, 4:].topk(2).values * second)

    # The first use of a kernel checks it, which reads results.
    step()
    with Recording() as recorded:
        step()
    values.copy_(torch.linspace(-2, 3, 96).view(3, 32))
    recorded.replay()
    replayed = total.clone()
    total.zero_()
    step()
    assert total.all() and torch.equal(replayed, total)


@pytest.mark.parametrize("read", ["item", "tolist", "numpy", "data_ptr", "__bool__", "__int__"])
def test_a_function_that_reads_a_tensor_is_not_replayed(read):
    with Recording() as recorded:
        getattr(torch.ones(1), read)()
    assert not recorded.replayable


def test_a_recording_reuses_freed_memory_and_holds_no_more_than_its_limit(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_BYTES", 10_000)
    with Recording() as recorded:
        for _ in range(10):
            torch.empty(1000)
        assert recorded.replayable
        kept = [torch.empty(1000) for _ in range(3)]
    assert len({each.data_ptr() for each in kept}) == 3
    assert not recorded.replayable
