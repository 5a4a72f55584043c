"""The Triton kernels of a decode step, and the CUDA graphs that replay it."""

import pytest
import torch

from pulse_train.kernels.choice import choose_decoding
from tests.gpu.device import DEVICE, DTYPES, REAL
from tests.support import decoding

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
    decoding.check_draws(DEVICE, filters, 256 if REAL else 6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_end_the_draw():
    decoding.check_draws_from_broken_logits(DEVICE)
