"""The device of the GPU tests, and the measure of an error in a given precision."""

import os
from contextlib import contextmanager

import pytest
import torch

from tests.support.cpu_kernels import choosing_anew
from tests.support.emulated_gpu import emulated_gpu

REAL = os.environ.get("CUDA_VISIBLE_DEVICES") != ""
DEVICE = torch.device("cuda", 0) if REAL else torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def gpu_kernels():
    """A kernel that fails its first check is an error here, and no reason to take torch's."""
    pytest.importorskip("triton")
    if REAL and not torch.cuda.is_available():
        pytest.skip("torch sees no GPU. With PULSE_TRAIN_TEST_DEVICE=cpu, one is emulated.")
    if REAL:
        with choosing_anew() as patch:
            patch.setenv("PULSE_TRAIN_KERNELS", "compiled")
            yield
        return
    from pulse_train.engine.internals import deepspeed

    with emulated_gpu(), pytest.MonkeyPatch.context() as patch:
        # DeepSpeed asks for a CPU with fp16 instructions, but torch computes fp16 without them.
        patch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)
        yield


@contextmanager
def large_tiles():
    """For whole models. The interpreter's time goes by programs, however much each computes.

    The tests of single kernels keep the real tiles, and so does a real GPU.
    """
    from pulse_train.kernels.triton import attention, elementwise, norm, products, softmax

    with pytest.MonkeyPatch.context() as patch:
        if not REAL:
            for module in (attention, elementwise, norm, softmax):
                patch.setattr(module, "_VALUES", 1 << 14)
            patch.setattr(norm, "_STEPS", 1)
            patch.setattr(products, "_BAND", 1)
        yield


def assert_as_exact_as_the_reference(ours, reference, exact, slack=3):
    """Each is a dict of tensors: ours, the reference's in our precision, and its own in fp64.

    A tensor may be `slack` times as far from the exact one as the reference's is, or as all the
    reference's are in proportion, since the error of a small tensor is a matter of luck.
    """
    assert ours.keys() == exact.keys()
    ours, reference, exact = (
        {name: tensor.detach().cpu().double() for name, tensor in each.items()}
        for each in (ours, reference, exact)
    )
    errors = {name: torch.dist(reference[name], exact[name]) for name in exact}
    relative = [errors[name] / exact[name].norm() for name in exact if exact[name].any()]
    # A GPU's fast exponential, root and division are each a few fp32 roundings off.
    usual = max(torch.stack(relative).median(), 4 * torch.finfo(torch.float32).eps)
    assert usual < 0.1, "with a reference this far off, any result would pass"
    for name, wanted in exact.items():
        assert ours[name].shape == wanted.shape, name
        assert torch.dist(ours[name], wanted) <= slack * max(errors[name], usual * wanted.norm()), (
            name
        )
