"""A kernel that is wrong or broken on this machine is never trained with."""

import pytest
import torch

from pulse_train import UserError
from pulse_train.kernels import choice, offers, reference
from pulse_train.kernels.interface import Kernels, Offer
from tests.support.cpu_kernels import choosing_anew

NAMES = [name for name in Kernels._fields if callable(getattr(Kernels(), name))]


@pytest.fixture
def choose():
    """The choice on a machine that offers the reference, with some kernels replaced."""
    with choosing_anew() as patch:

        def with_offer(wish="auto", **replaced):
            offered = {name: getattr(Kernels(), name) for name in NAMES} | replaced
            patch.setenv("PULSE_TRAIN_KERNELS", wish)
            patch.setattr(offers, "for_layers", lambda *_: [Offer("fast", "fast ones", offered)])
            return choice.choose_kernels(torch.device("cpu"), torch.bfloat16)

        yield with_offer


def a_fifth_off(kernel):
    def wrong(*arguments):
        result = kernel(*arguments)
        first = result[0] if isinstance(result, tuple) else result
        first.data.copy_(first.data * 1.2)
        return result

    return wrong


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_kernel_is_left_out_and_named(choose, name):
    wrong = a_fifth_off(getattr(Kernels(), name))
    kernels = choose(**{name: wrong})
    assert wrong not in kernels
    # At most the three kernels of LoRA are rejected together.
    rejected = kernels.name.removeprefix("fast less ").split()
    assert name in rejected and len(rejected) <= 3
    assert name in kernels.replaced[0]
    assert name in kernels.remark and "other results than the reference" in kernels.remark


def test_a_kernel_that_raises_is_left_out_with_its_cause(choose):
    def broken(*_):
        raise RuntimeError("at line 3:\nFailed to find C compiler")

    kernels = choose(rotate=broken)
    assert kernels.rotate is reference.rotate
    assert "rotate raised RuntimeError (Failed to find C compiler)" in kernels.remark


def test_a_result_that_is_not_finite_fails_the_check(choose):
    kernels = choose(swiglu=lambda gate_up: reference.swiglu(gate_up) * torch.nan)
    assert kernels.swiglu is reference.swiglu


def test_falling_back_can_be_forbidden(choose):
    with pytest.raises(UserError, match="asks for compiled kernels, but rotate gave other results"):
        choose("compiled", rotate=a_fifth_off(reference.rotate))


def test_sound_kernels_are_chosen_and_the_checks_draw_no_random_number(choose):
    def sound(gate_up):
        return reference.swiglu(gate_up.float()).bfloat16()

    before = torch.get_rng_state()
    kernels = choose(swiglu=sound)
    assert (kernels.name, kernels.remark, kernels.swiglu) == ("fast", "fast ones", sound)
    assert not kernels.replaced
    assert torch.equal(torch.get_rng_state(), before)
