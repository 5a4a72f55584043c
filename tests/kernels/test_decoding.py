"""The kernels of a decode step on a CPU: torch's, and the C ones for each instruction set."""

import pytest
import torch

from pulse_train.kernels import decode
from pulse_train.kernels.adapter import Adapter
from pulse_train.kernels.choice import choose_decoding
from pulse_train.kernels.cpu.decoding import kernels
from pulse_train.kernels.decoding.draws import Filters
from tests.support import decoding
from tests.support.cpu_kernels import cpu_kernels

CPU, FP32, BF16 = torch.device("cpu"), torch.float32, torch.bfloat16
BUILDS = [("torch", FP32), ("AVX2", FP32), ("AVX2", BF16), ("AVX512", FP32), ("AVX512-BF16", BF16)]


@pytest.fixture(scope="module", params=BUILDS, ids=lambda build: f"{build[0]}-{build[1]}")
def dtype(request):
    name, dtype = request.param
    with cpu_kernels(name):
        assert choose_decoding(CPU, dtype).name == name
        yield dtype


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("case", decoding.ATTENTION, ids=str)
def test_attention_over_the_cache(dtype, case):
    decoding.check_attention(CPU, dtype, *case)


def test_the_recurrent_steps(dtype):
    decoding.check_convolution(CPU, dtype)
    decoding.check_delta_rule(CPU, dtype)


@pytest.mark.parametrize("filters", decoding.FILTERS, ids=str)
def test_a_draw_is_the_best_token_that_the_filters_leave(dtype, filters):
    decoding.check_draws(CPU, dtype, filters, 64)


def test_broken_logits_end_the_draw(dtype):
    decoding.check_draws_from_broken_logits(CPU, dtype)


def test_greedy_takes_the_lowest_id_of_a_tie(dtype):
    logits, keys = torch.zeros(2, 100), torch.arange(2)
    logits[0, [21, 35, 37]] = 1
    assert decode.choose_tokens(logits, keys, keys, Filters(0.0), dtype)[0].tolist() == [21, 0]


@pytest.mark.parametrize("varied", ["keys", "positions"])
def test_neighbouring_draws_are_independent_and_follow_the_distribution(dtype, varied):
    logits, count = torch.linspace(0, 2, 6), 40_000
    numbers, zeros = torch.arange(count), torch.zeros(count, dtype=torch.int64)
    names = (numbers, zeros) if varied == "keys" else (zeros, numbers)
    tokens, _ = decode.choose_tokens(logits.repeat(count, 1), *names, Filters(0.8), dtype)
    pairs = torch.bincount(6 * tokens[::2] + tokens[1::2], minlength=36)
    chances = (logits.double() / 0.8).softmax(0)
    expected = torch.outer(chances, chances).flatten() * count / 2
    # The 99.99th percentile of chi-squared with 35 degrees of freedom.
    assert ((pairs - expected).square() / expected).sum() < 74.9


@pytest.mark.parametrize(
    ("rows", "depth", "width", "rank", "columns"),
    [
        (1, 576, 960, 0, ()),
        (19, 71, 45, 0, ()),
        (29, 72, 45, 0, ()),
        (41, 72, 32, 0, ()),
        (64, 40, 100, 37, (range(32), range(48, 96))),
        (3, 64, 40, 4, (range(8, 40),)),
        (65, 32, 16, 2, (range(16),)),
    ],
)
def test_a_linear_layer_with_its_adapters(dtype, rows, depth, width, rank, columns):
    # Small whole numbers have exact sums, and narrow products that bf16 holds.
    generator = torch.Generator().manual_seed(0)

    def new(*shape):
        return torch.randint(-1, 2, shape, generator=generator).to(dtype)

    inputs, weight = new(rows, depth), new(width, depth)
    expected = inputs.double() @ weight.double().T
    assert torch.equal(decode.decode_logits([inputs], [weight]).double(), expected)
    a, b = [new(rank, depth) for _ in columns], [new(len(each), rank) for each in columns]
    for first, second, each in zip(a, b, columns, strict=True):
        expected[:, each] += 2 * inputs.double() @ first.double().T @ second.double().T
    adapter = Adapter(torch.cat(a), torch.cat(b), columns, 2.0) if rank else None
    assert torch.equal(decode.decode_linear(inputs, weight, None, adapter), expected.to(dtype))


def test_a_rows_attention_does_not_depend_on_the_other_rows(dtype):
    if choose_decoding(CPU, dtype).name == "torch":
        pytest.skip("torch's products round by their shapes")
    new = decoding.random_tensors(CPU, dtype)
    q, keys, values = new(11, 10, 64), new(2, 600, 64), new(2, 600, 64)
    rows = [(0, 300, 300 + 20 * row, 1 + row // 2) for row in range(11)]
    spans = torch.tensor(rows, dtype=torch.int32)
    for window in (None, 100):

        def attend(rows, window=window):
            cache = keys, values, spans[rows]
            return decode.decode_attend(q[rows], None, None, *cache, window, None, 400)

        assert torch.equal(attend(range(11)), torch.cat([attend([row]) for row in range(11)]))


def test_a_rows_product_does_not_depend_on_the_other_rows(dtype):
    if choose_decoding(CPU, dtype).decode_linear.__module__ != kernels.__name__:
        pytest.skip("torch's products round by their shapes")
    new = decoding.random_tensors(CPU, dtype)
    inputs, weight = new(29, 300), new(200, 300)
    alone = torch.cat([decode.decode_logits([row[None]], [weight]) for row in inputs])
    assert torch.equal(decode.decode_logits([inputs], [weight]), alone)
