"""The GPU's recurrent kernels over a tree, against each of its samples alone in fp64."""

from importlib.util import find_spec

import pytest
import torch

from pulse_train.kernels import choice, offers
from pulse_train.kernels.checks import faults_of
from pulse_train.kernels.segments import Segments
from tests.gpu.device import DEVICE, DTYPES, REAL
from tests.kernels.test_recurrent import (
    assert_close,
    convolution_inputs,
    exact,
    random_tree,
    results,
    rule_inputs,
    textbook_convolution,
    textbook_rule,
)
from tests.support.cpu_kernels import choosing_anew

pytestmark = pytest.mark.gpu


def own_kernel(name):
    return offers.gpu_recurrent_layers(torch.float32)[0].kernels[name]


def rule_on_the_device(seed, segments, dtype):
    q, k, v, g, beta = rule_inputs(seed, segments.tokens, heads=(2, 4, 128, 128))
    return [*(t.to(DEVICE, dtype) for t in (q, k, v)), g.to(DEVICE), beta.to(DEVICE, dtype)]


@pytest.mark.parametrize("seed", range(6))
def test_the_convolution(seed):
    segments, dtype = random_tree(seed, DEVICE), list(DTYPES.values())[seed // 2]
    inputs = [tensor.to(DEVICE, dtype) for tensor in convolution_inputs(seed, segments.tokens)]
    ours = results(own_kernel("convolution"), inputs, segments)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    assert_close(ours, exact(textbook_convolution, inputs, segments), tolerance)


def test_the_convolution_passes_its_first_check():
    assert faults_of({"convolution": own_kernel("convolution")}, DEVICE, torch.bfloat16) == {}


@pytest.mark.parametrize(
    ("installed", "dtype", "name"),
    [(True, "bf16", "fla"), (True, "fp32", "triton"), (False, "bf16", "triton")],
)
def test_flash_linear_attention_is_offered_only_in_half_precision(
    monkeypatch, installed, dtype, name
):
    monkeypatch.setattr(offers, "find_spec", lambda _: installed or None)
    offer = offers.gpu_recurrent_layers(DTYPES[dtype])[0]
    assert offer.name == name
    assert ("pip install fla-core" in "".join(offer.lacks)) == (not installed)


@pytest.mark.parametrize("seed", range(4))
def test_the_delta_rule_without_flash_linear_attention(seed):
    segments = random_tree(seed, DEVICE)
    inputs = [tensor.to(DEVICE) for tensor in rule_inputs(seed, segments.tokens)]
    ours = results(own_kernel("delta_rule"), inputs, segments)
    assert_close(ours, exact(textbook_rule, inputs, segments))


def test_our_own_delta_rule_replaces_a_library_that_refuses_the_gpu():
    def refuse(*_, **__):
        raise RuntimeError("upgrade Triton")

    with choosing_anew() as patch:
        patch.setenv("PULSE_TRAIN_KERNELS", "auto")
        patch.setattr(offers, "find_spec", lambda _: True)
        patch.setattr(offers, "_chunk_gated_delta_rule", refuse)
        patch.setattr(offers, "gpu_capability", lambda _: (9, 0))
        kernels = choice.choose_recurrent(DEVICE, torch.bfloat16)
    assert kernels.delta_rule.args == own_kernel("delta_rule").args
    assert kernels.replaced == (
        "Slower kernels replace those that failed their check (flash-linear-attention's delta "
        "rule): delta_rule raised RuntimeError (upgrade Triton).",
    )


@pytest.mark.skipif(not REAL, reason="needs a GPU")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_delta_rule(seed, dtype):
    kernels, segments = choice.choose_recurrent(DEVICE, DTYPES[dtype]), random_tree(seed, DEVICE)
    assert kernels.name == ("fla" if dtype != "fp32" and find_spec("fla") else "triton")
    inputs = rule_on_the_device(seed, segments, DTYPES[dtype])
    ours = results(kernels.delta_rule, inputs, segments)
    assert_close(ours, exact(textbook_rule, inputs, segments), 1e-5 if dtype == "fp32" else 0.03)
    assert all(map(torch.equal, ours, results(kernels.delta_rule, inputs, segments)))


@pytest.mark.skipif(not REAL, reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_host_never_waits(dtype):
    kernels, tree = choice.choose_recurrent(DEVICE, dtype), ([0, 70, 72, 150], [-1, 0, 0], DEVICE)
    rule = rule_on_the_device(0, Segments(*tree), dtype)
    convolution = [tensor.to(DEVICE, dtype) for tensor in convolution_inputs(0, 150)]
    # The first round may compile and tune.
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            for kernel, inputs in ((kernels.delta_rule, rule), (kernels.convolution, convolution)):
                kernel(*(t.requires_grad_() for t in inputs), Segments(*tree)).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
