"""Callbacks, the history, and calling `train` as a program does: twice, in a thread, on ranks."""

import gc
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from pulse_train import TrainConfig, TrainingError, TrainResult, UserError, train
from pulse_train.checkpoint.format import Checkpoint
from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.model.transformer import Transformer
from tests.support.dialogues import random_dialogues
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_run, column, exported


def here(save, settings, *callbacks, **changes):
    return train(TrainConfig(**settings | changes, save=save), callbacks=callbacks)


def status(save):
    record = json.loads((save / "run.json").read_text())
    return record["status"], record["reason"], record["iteration"]


def places(history):
    return [(entry["split"], entry["iteration"]) for entry in history]


def fails_at(iteration):
    return lambda entry: 1 / (entry["iteration"] - iteration)


@pytest.fixture(scope="module")
def settings(tiny):
    return tiny | {"eval_interval": 2, "test_data_path": tiny["valid_data_path"]}


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    """A run off the main thread, with callbacks that change their entry and return a number."""
    save, seen = tmp_path_factory.mktemp("whole"), []
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(here, save, settings, dict.clear, seen.append, len).result()
    return save, result, seen


def test_a_callback_sees_the_history_as_it_comes_about(whole):
    save, result, seen = whole
    assert places(seen) == [
        *[("validation", 0), ("train", 1), ("train", 2), ("validation", 2)],
        *[("train", 3), ("train", 4), ("validation", 4), ("test", 4)],
    ]
    assert result.history == seen
    assert [entry["loss"] for entry in seen if entry["split"] == "train"] == column(save, "loss")


def test_a_result_is_made_compared_and_hashed_without_its_history(whole):
    save, result, _ = whole
    assert {result} == {TrainResult(4, True, save / "model")}


def test_true_finishes_the_run_at_that_step_with_an_export(settings, tmp_path):
    result = here(tmp_path, settings, lambda entry: np.int64(entry["iteration"]) == 1)
    assert result == TrainResult(1, True, tmp_path / "model")
    assert places(result.history)[1:] == [("train", 1), ("validation", 1), ("test", 1)]
    assert exported(result.model)
    assert status(tmp_path) == ("finished", "CALLBACK", 1)


def test_an_exception_loses_no_step_and_the_history_spans_the_resume(settings, whole, tmp_path):
    with pytest.raises(ZeroDivisionError):
        here(tmp_path, settings, fails_at(3))
    assert status(tmp_path) == ("stopped", "CALLBACK_ERROR", 3)
    # In the last step, there is nothing left to stop.
    with pytest.raises(ZeroDivisionError):
        here(tmp_path, settings, fails_at(4))
    assert status(tmp_path) == ("finished", None, 4)
    assert_same_run(tmp_path, whole[0], 0)
    assert places(here(tmp_path, settings).history) == places(whole[1].history)


@pytest.mark.parametrize("callbacks", [print, [object()], [dict]])
def test_what_is_no_list_of_functions_is_refused(tiny, tmp_path, callbacks):
    with pytest.raises(UserError, match="callbacks"):
        train(TrainConfig(**tiny, save=tmp_path), callbacks=callbacks)


def several_runs(settings, folder):
    """What a script under a launcher sees of its runs, and what they leave in its process."""
    seen, threads, rows = [], [], random_dialogues(24)
    settings = settings | {"data_path": [], "train_iters": 3}

    def run(name, callback, **changes):
        config = TrainConfig(**settings | changes, save=Path(folder, name))
        return train(config, train_data=rows, callbacks=[seen.append, callback])

    results = []
    for stage in (1, 2, 3):
        results.append(run(str(stage), lambda entry: entry["iteration"] == 1, zero_stage=stage))
        gc.collect()
        threads.append(psutil.Process().num_threads())
    models = sum(type(value) is Transformer for value in gc.get_objects())
    with pytest.raises((ZeroDivisionError, TrainingError)) as failure:
        run("failing", fails_at(1))
    rows = rows[int(os.environ["RANK"]) :]
    with pytest.raises(UserError, match="ranks were given different data"):
        run("sharded", print)
    return results, seen, threads, models, failure.type


def test_ranks_agree_and_train_again_and_again_in_one_process(settings, tmp_path):
    first, second = on_ranks(2, several_runs, settings, tmp_path)
    for results, _, threads, models, _ in (first, second):
        assert [(result.iteration, result.finished) for result in results] == [(1, True)] * 3
        assert results[0].history == first[1][:4]
        assert threads[-1] < threads[0] + 6  # The groups of a run have a dozen.
        assert models == 0
    assert second[1] == []
    assert (first[-1], second[-1]) == (ZeroDivisionError, TrainingError)
    assert status(tmp_path / "failing") == ("stopped", "CALLBACK_ERROR", 1)


def test_a_step_that_a_callback_ends_on_is_validated_before_it_is_saved(settings, tmp_path):
    changes = {"save_interval": 1, "train_iters": 9, "lr": 1e-3}
    here(tmp_path, settings, lambda entry: entry["iteration"] == 3, **changes)
    assert Checkpoint(checkpoints_in(tmp_path)[-1]).manifest.progress.validated == 3
