"""A user's own loop ends in the weights of `train`. `tests/test_notebook.py` has it with nproc."""

import pytest
import torch

from pulse_train import TrainConfig, Trainer, UserError, train
from tests.support.models import reference_model
from tests.support.own_loop import (
    EXAMPLE,
    RECORDS,
    assert_equals_built_in,
    built_in_run,
    example_arguments,
    run_example,
    without_data,
)
from tests.support.preferences import random_pairs
from tests.support.ranks import on_ranks
from tests.support.runs import column, exported, spelt_out

PAIRS = random_pairs(7)
LAYOUTS = {
    "one process": (1, {}),
    "tp2-pp2": (4, {"tp": 2, "pp": 2}),
    "zero3": (2, {"zero": 3}),
}


@pytest.fixture(scope="module")
def built_in(tiny, tmp_path_factory):
    return built_in_run(tmp_path_factory.mktemp("built-in"), tiny)


@pytest.fixture(scope="module")
def built_in_dpo(tiny, tmp_path_factory):
    """Three steps on the same pairs."""
    folder = tmp_path_factory.mktemp("built-in-dpo")
    train(TrainConfig(**without_data(tiny), objective="dpo", save=folder), train_data=PAIRS)
    return folder


def refusal(call, *arguments):
    with pytest.raises(UserError) as caught:
        call(*arguments)
    return str(caught.value)


def dpo_with_mishaps(settings, folder):
    """Three steps of two calls each, with every kind of mishap that a trainer must survive."""
    seen = {}
    with Trainer(TrainConfig(**spelt_out(settings), objective="dpo")) as trainer:
        rank = torch.distributed.get_rank()
        seen["log_probs"] = trainer.log_probs(PAIRS[:2])
        for _ in range(3):
            trainer.forward_backward(PAIRS[:2])
            # Only one data-parallel rank gets this pair, and only its last stage runs the loss.
            seen["loss"] = refusal(trainer.forward_backward, PAIRS[:1], lambda *_: 1 / 0)
            trainer.forward_backward(PAIRS[:2])
            seen["bad"] = refusal(trainer.forward_backward, [PAIRS[0], {"text": "no pair"}])
            if torch.distributed.get_world_size() > 1:
                seen["records"] = refusal(trainer.forward_backward, [PAIRS[rank]])
                seen["calls"] = refusal(trainer.optim_step if rank else trainer.save)
            # The reference's weights come in while gradients are waiting.
            seen["reference"] = trainer.log_probs(PAIRS[:2], reference=True)
            trainer.forward_backward(PAIRS[2:])
            seen.setdefault("losses", []).append(trainer.optim_step().loss)
        trainer.export(folder)
    return seen


def both_programs(arguments, settings, folder):
    run_example(*arguments)
    return dpo_with_mishaps(settings, folder)


@pytest.fixture(scope="module", params=LAYOUTS)
def ran(request, tiny, tmp_path_factory):
    """The folder of the two programs, and what each rank has seen in the second."""
    (ranks, layout), folder = LAYOUTS[request.param], tmp_path_factory.mktemp("own-loop")
    arguments = example_arguments(folder, tiny, **layout)
    settings = without_data(tiny) | layout
    return folder, on_ranks(ranks, both_programs, arguments, settings, folder / "dpo")


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) <= 40


def test_the_example_ends_in_the_weights_of_train(ran, built_in):
    assert column(built_in, "samples") == [len(RECORDS)] * 3
    assert_equals_built_in(ran[0], built_in)


def test_dpo_ends_in_the_weights_of_train_despite_mishaps(ran, built_in_dpo):
    folder, by_rank = ran
    for seen in by_rank:
        assert seen["losses"] == pytest.approx(column(built_in_dpo, "loss"), abs=1e-5)
    weights = exported(built_in_dpo / "model")
    torch.testing.assert_close(exported(folder / "dpo"), weights, atol=2e-5, rtol=1e-5)


def test_every_rank_gets_the_same_refusals(ran):
    first, *others = ran[1]
    assert "records[0]" in first["loss"] and "ZeroDivisionError" in first["loss"]
    assert first["bad"].startswith("records[1]: ")
    for seen in others:
        assert "other records" in seen["records"]
        assert "rank 0 called save, and rank 1 optim_step" in seen["calls"]
        assert all(seen[key] == first[key] for key in ("loss", "bad", "records", "calls"))


@pytest.mark.parametrize("which", ["log_probs", "reference"])
def test_log_probs_are_those_of_transformers(ran, tiny, which):
    """The model before any step, and its reference after two, are both the starting model."""
    model = reference_model(tiny["model"])
    for seen in ran[1]:
        assert [[each.rejected for each in pair] for pair in seen[which]] == [[False, True]] * 2
        for sample in (sample for pair in seen[which] for sample in pair):
            ids = torch.from_numpy(sample.token_ids)
            expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            assert sample.log_probs[1:] == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
