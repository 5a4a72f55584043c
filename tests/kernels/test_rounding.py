"""The dithered rounding of master weights to bf16."""

import pytest
import torch

from pulse_train.kernels.choice import kernels_for
from pulse_train.kernels.rounding import round_weights


def rounded(master):
    return round_weights(master, torch.empty_like(master, dtype=torch.bfloat16))


def pretrained(count=1 << 18):
    return (0.02 * torch.randn(count, generator=torch.Generator().manual_seed(0))).bfloat16()


def test_each_bf16_value_is_kept():
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    torch.testing.assert_close(rounded(every.float()), every, rtol=0, atol=0, equal_nan=True)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    master = torch.randn(200_001, generator=torch.Generator().manual_seed(0))
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(rounded(master))
    assert torch.equal(*results)


def test_the_compiled_kernels_give_the_same_bits(kernels):
    master = torch.randn(70_001, generator=torch.Generator().manual_seed(0))
    weights = torch.empty_like(master, dtype=torch.bfloat16)
    assert torch.equal(kernels_for(weights).round_weights(master, weights), rounded(master))


def test_a_nan_with_any_bits_stays_one():
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    assert rounded(nans).isnan().all()


def test_the_result_is_a_neighbour_and_never_falls_as_the_weight_rises():
    master = torch.randn(200_001, generator=torch.Generator().manual_seed(0)).sort().values
    result = rounded(master).float()
    assert (result.diff() >= 0).all()
    assert ((result - master).abs() < master.abs() * 2**-7).all()


@pytest.mark.parametrize("update", [1e-6, 1e-5])
def test_an_update_that_rounding_to_nearest_hides_arrives_on_average(update):
    start = pretrained()
    start = start[start.abs() > 0.01].float()
    signs = torch.randn(len(start), generator=torch.Generator().manual_seed(1)).sign()
    master = start + update * signs
    assert torch.equal(master.bfloat16().float(), start)
    assert ((rounded(master) - start) * signs).mean().item() == pytest.approx(update, rel=0.1)
