"""`--early-stopping-patience`."""

import json

import pytest
import torch

from pulse_train import TrainConfig, TrainResult, UserError, train
from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.checkpoint.progress import Progress
from tests.support.dialogues import dialogue, write_jsonl
from tests.support.runs import assert_same_run, column, exported

PATIENCE = 3


def here(save, settings, **changes):
    return train(TrainConfig(**settings | changes, save=save))


@pytest.fixture(scope="module")
def overfitting(tiny, tmp_path_factory):
    """The validation reply shares its tag with the training one, so it gains and then loses."""
    folder = tmp_path_factory.mktemp("overfitting")
    files = {
        name: [write_jsonl(folder / f"{name}.jsonl", [dialogue(("to user", text))])]
        for name, text in [("data_path", "one time"), ("valid_data_path", "what other word")]
    }
    settings = {"train_iters": 40, "eval_interval": 1, "lr_decay_style": "constant"}
    return tiny | files | settings | {"early_stopping_patience": PATIENCE, "save_total_limit": 1}


@pytest.fixture(scope="module")
def stopped(overfitting, tmp_path_factory):
    save = tmp_path_factory.mktemp("stopped")
    result = here(save, overfitting)
    losses = column(save, "loss", "eval.jsonl")
    return save, result, losses.index(min(losses))


def test_it_finishes_n_validations_after_the_best_and_exports_that(overfitting, stopped, tmp_path):
    save, result, best = stopped
    assert 0 < best < 30
    assert result == TrainResult(best + PATIENCE, True, save / "model")
    assert json.loads((save / "run.json").read_text())["reason"] == "EARLY_STOPPING"
    assert [int(folder.name[5:]) for folder in checkpoints_in(save)] == [best, best + PATIENCE]
    shorter = here(tmp_path, overfitting, train_iters=best, early_stopping_patience=None)
    torch.testing.assert_close(exported(result.model), exported(shorter.model), atol=0, rtol=0)


def test_the_count_outlives_a_resume_and_only_more_patience_trains_on(
    overfitting, stopped, tmp_path, capsys
):
    save, expected, best = stopped
    assert not here(tmp_path, overfitting, exit_interval=best + PATIENCE - 1).finished
    assert here(tmp_path, overfitting).iteration == expected.iteration
    assert_same_run(tmp_path, save, 0)

    written = (tmp_path / "model" / "model.safetensors").stat().st_mtime_ns
    assert here(tmp_path, overfitting) == TrainResult(expected.iteration, True, tmp_path / "model")
    assert "raise --early-stopping-patience" in capsys.readouterr().out
    assert (tmp_path / "model" / "model.safetensors").stat().st_mtime_ns == written

    longer = here(tmp_path, overfitting, early_stopping_patience=PATIENCE + 1)
    assert longer.iteration > expected.iteration


def test_a_new_best_starts_the_count_again_and_the_first_validation_does_not_count():
    progress, counts = Progress(), []
    for progress.iteration, loss in enumerate([1.0, 5.0, 6.0, 4.0, 4.0, float("nan")]):
        progress.record_validation(loss)
        if progress.improved:
            progress.best, progress.best_value = progress.iteration, loss
        counts.append(progress.validations_since_best)
    assert counts == [0, 0, 1, 0, 1, 2]


@pytest.mark.parametrize(
    "change", [{"valid_data_path": []}, {"eval_iters": 0}, {"eval_interval": 0}]
)
def test_it_is_refused_without_validation(overfitting, tmp_path, change):
    with pytest.raises(UserError, match="--early-stopping-patience needs validation"):
        here(tmp_path, overfitting, **change)
    assert not checkpoints_in(tmp_path)


def test_it_warns_if_the_run_has_too_few_validations(overfitting, tmp_path, capsys):
    here(tmp_path, overfitting, train_iters=PATIENCE + 1)
    assert "cannot stop a run of 4 steps" in capsys.readouterr().err
