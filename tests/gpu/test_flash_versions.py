"""FlashAttention 3 and 4, through torch's own adapters, with stand-ins for the two packages."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.nn.attention import current_flash_attention_impl

from pulse_train import UserError
from pulse_train.kernels import choice, offers, reference
from pulse_train.kernels.segments import Segments
from pulse_train.model.registry import spec_of
from pulse_train.trainer.kernel_report import own_kernels
from tests.gpu.device import DEVICE, REAL
from tests.support.emulated_gpu import flash_backward, flash_forward
from tests.support.models import SIZES

pytestmark = pytest.mark.gpu
emulated = pytest.mark.skipif(REAL, reason="the stand-ins are for a CPU")


class Packages:
    """Both packages' kernels, with the arguments that the adapters give them."""

    def __init__(self):
        self.calls, self.ignores_window = [], set()

    def forward(self, version, q, k, v, edges, causal, left, right):
        self.calls.append(version)
        left = -1 if version in self.ignores_window else left
        window = {"window_size_left": left, "window_size_right": right}
        most = max(len(q), 2), len(k)
        return flash_forward(q, k, v, *edges, *most, 0, causal, False, **window)[:2]

    def backward(self, gradient, q, k, v, output, log_sums, edges, causal, left, right):
        settings = *edges, max(len(q), 2), len(k), 0, causal, None, None
        window = {"window_size_left": left, "window_size_right": right}
        return flash_backward(gradient, q, k, v, output, log_sums, *settings, **window)

    def forward_3(self, q, k, v, *others):
        return *self.forward(3, q, k, v, others[4:6], *others[21:24]), None, None

    def backward_3(self, *given):
        gradients = self.backward(*given[:6], given[9:11], *given[16:19])
        for room, gradient in zip(given[6:9], gradients, strict=True):
            room.copy_(gradient)

    def forward_4(self, q, k, v, **named):
        return self.forward(4, q, k, v, *self.settings_4(named))

    def backward_4(self, q, k, v, output, gradient, log_sums, **named):
        return self.backward(gradient, q, k, v, output, log_sums, *self.settings_4(named))

    def settings_4(self, named):
        sides = (named[f"window_size_{side}"] for side in ("left", "right"))
        edges = named["cu_seqlens_q"], named["cu_seqlens_k"]
        return edges, named["causal"], *(-1 if side is None else side for side in sides)


def forget_the_version():
    from pulse_train.kernels.triton import flash_versions

    choice._choose_attention.cache_clear()
    flash_versions.load.cache_clear()


@pytest.fixture
def packages(monkeypatch, whole_model):
    """An H100 with both versions installed."""
    from torch.nn.attention import _fa3, _fa4

    from pulse_train.kernels.triton import flash_versions

    packages = Packages()
    kernels_3 = SimpleNamespace(fwd=packages.forward_3, bwd=packages.backward_3)
    kernels_4 = SimpleNamespace(
        _flash_attn_fwd=packages.forward_4, _flash_attn_bwd=packages.backward_4
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", ModuleType("flash_attn_interface"))
    monkeypatch.setitem(vars(torch.ops), "flash_attn_3", kernels_3)
    monkeypatch.setattr(_fa4, "_fa4_import_module", lambda _: kernels_4)
    # The adapters ask for tensors on a GPU.
    monkeypatch.setattr(_fa3, "_fa3_common_support_error", lambda *_: None)
    monkeypatch.setattr(_fa4, "_fa4_common_support_error", lambda *_, **__: None)
    monkeypatch.setattr(_fa4, "_get_device_major", lambda _: 9)
    monkeypatch.setattr(offers, "gpu_capability", lambda _: (9, 0))
    monkeypatch.setattr(flash_versions, "_is_installed", lambda _: True)
    monkeypatch.setenv("PULSE_TRAIN_KERNELS", "auto")
    forget_the_version()
    yield packages
    forget_the_version()


def in_use(head_dim=64, **options):
    spec = spec_of(SIZES | {"model_type": "llama", "head_dim": head_dim}, "the config")
    return own_kernels(spec, DEVICE, torch.bfloat16, **options)


def attention_results(attend, dtype):
    generator, segments = (
        torch.Generator().manual_seed(0),
        Segments([0, 30, 41, 50], [-1, 0, 0], DEVICE),
    )
    inputs = [torch.randn(50, heads, 64, generator=generator).bfloat16() for heads in (4, 2, 2)]
    inputs = [tensor.to(DEVICE, dtype).requires_grad_() for tensor in inputs]
    output = attend(*inputs, segments, None, None)
    return [each.float() for each in (output, *torch.autograd.grad(output.square().sum(), inputs))]


@emulated
@pytest.mark.parametrize(("wrong", "version"), [((), 3), ((3,), 4), ((3, 4), 2)])
def test_the_fastest_version_that_passes_its_check_is_used(packages, wrong, version):
    packages.ignores_window.update(wrong)
    kernels = in_use()
    assert kernels.name == {2: "triton", 3: "triton FA3", 4: "triton FA4"}[version]
    assert kernels.replaced == tuple(
        f"Slower kernels replace those that failed their check (FlashAttention {each} for heads of "
        "size 64): attend gave other results than the reference."
        for each in wrong
    )
    packages.calls.clear()
    attend = choice.choose_attention(DEVICE, torch.bfloat16, 64).attend
    ours = attention_results(attend, torch.bfloat16)
    assert set(packages.calls) == {version} - {2}
    for actual, expected in zip(
        ours, attention_results(reference.attend, torch.float32), strict=True
    ):
        assert torch.dist(actual, expected) < 0.01 * expected.norm()
    assert current_flash_attention_impl() is None, "other attention in the process is left alone"


@emulated
def test_a_package_that_does_not_import_is_named_and_can_be_an_error(packages, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    (sentence,) = in_use().replaced
    assert "FlashAttention 3" in sentence and "raised ModuleNotFoundError" in sentence
    monkeypatch.setenv("PULSE_TRAIN_KERNELS", "compiled")
    forget_the_version()
    with pytest.raises(UserError, match=r"asks for compiled kernels, but .*FlashAttention 3"):
        in_use()


def test_attention_that_no_version_can_take_is_named():
    assert "heads of size 512" in in_use(head_dim=512).replaced[0]
    assert "--attention-dropout" in in_use(attention_dropout=0.1).replaced[0]


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_each_version_that_is_really_installed_passes_its_check(head_dim):
    assert in_use(head_dim).replaced == ()
