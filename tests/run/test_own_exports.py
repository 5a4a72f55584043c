"""A user's own loop exports to any folder, and loses nothing that was there."""

import os

import pytest
import torch

from pulse_train import TrainConfig, Trainer, UserError
from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.run_record import read_record
from tests.support.dialogues import random_dialogues
from tests.support.ranks import on_ranks
from tests.support.runs import exported

RECORDS = random_dialogues(3)


def trainer_for(model, **changes):
    return Trainer(TrainConfig(model=model, seq_length=96, lr=1e-2, **changes))


def step(trainer):
    trainer.forward_backward(RECORDS)
    trainer.optim_step()


def export_before_and_after_a_save(model, folder):
    with trainer_for(model, save=folder / "run", zero_stage=3) as trainer:
        step(trainer)
        trainer.export(folder / "unsaved")
        saved_by_export = checkpoints_in(folder / "run")
        trainer.save()
        trainer.export(folder / "saved")
    return saved_by_export


def test_an_unsaved_step_exports_as_a_saved_one_and_leaves_no_checkpoint(tiny, tmp_path):
    assert on_ranks(2, export_before_and_after_a_save, tiny["model"], tmp_path) == [[], []]
    unsaved = exported(tmp_path / "unsaved")
    torch.testing.assert_close(unsaved, exported(tmp_path / "saved"), atol=0, rtol=0)
    start = exported(tiny["model"])
    assert not any(torch.equal(unsaved[name], start[name]) for name in unsaved)
    assert sorted(os.listdir(tmp_path)) == ["run", "saved", "unsaved"]
    record = read_record(tmp_path / "run")
    assert (record["status"], record["iteration"]) == ("stopped", 1)


def test_a_run_replaces_its_own_export_and_keeps_that_of_another(tiny, tmp_path):
    output = tmp_path / "out"
    for _ in range(2):
        with trainer_for(tiny["model"], save=tmp_path / "run") as trainer:
            step(trainer)
            trainer.save()
            trainer.export(output)
        (output / "notes.txt").write_text("mine")
    assert list(output.glob("*.orig*")) == []
    weights = (output / "model.safetensors").read_bytes()

    with trainer_for(tiny["model"]) as trainer:
        trainer.export(output)
    assert (output / "model.safetensors.orig").read_bytes() == weights
    assert (output / "notes.txt").read_text() == "mine"


def test_the_runs_own_model_is_its_result_until_it_saves_a_later_step(tiny, tmp_path):
    with trainer_for(tiny["model"], save=tmp_path) as trainer:
        step(trainer)
        trainer.export(tmp_path / "model")
        assert read_record(tmp_path)["status"] == "finished"
        step(trainer)
        trainer.save()
    record = read_record(tmp_path)
    assert (record["status"], record["iteration"]) == ("stopped", 2)
    assert record["export"]["iteration"] == 1


def test_a_folder_with_other_contents_is_refused(tiny, tmp_path):
    with trainer_for(tiny["model"], save=tmp_path / "first") as trainer:
        trainer.export(tmp_path / "first/model")
        trainer.export(tmp_path / "start")
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/README.md").write_text("mine")
    refusals = {
        "start": "that this run starts from",
        "first/model": "belongs to the run",
        "runs": "holds this run's directory",
        "papers": "not empty",
        "papers/README.md": "not empty",
    }
    with trainer_for(tmp_path / "start", save=tmp_path / "runs/second") as trainer:
        for name, words in refusals.items():
            with pytest.raises(UserError, match=words):
                trainer.export(tmp_path / name)
    assert (tmp_path / "papers/README.md").read_text() == "mine"


def test_an_export_cannot_replace_the_reference_model(tiny, tmp_path):
    with trainer_for(tiny["model"]) as trainer:
        reference = trainer.export(tmp_path / "reference")
    with (
        trainer_for(tiny["model"], objective="dpo", reference_model=reference) as trainer,
        pytest.raises(UserError, match="holds this run's reference model"),
    ):
        trainer.export(reference)


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(UserError, match="--model"):
        trainer_for(tmp_path / "no-model", save=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_finished_run_stays_finished_until_another_step_is_saved(tiny, tmp_path):
    with trainer_for(tiny["model"], save=tmp_path) as trainer:
        step(trainer)
        trainer.export(tmp_path / "model")
    with trainer_for(tiny["model"], save=tmp_path) as trainer:
        trainer.log_probs(RECORDS)
    assert read_record(tmp_path)["status"] == "finished"
    with trainer_for(tiny["model"], save=tmp_path) as trainer:
        step(trainer)
        trainer.save()
    assert read_record(tmp_path)["status"] == "stopped"
