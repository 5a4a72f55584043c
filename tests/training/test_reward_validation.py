"""Validation by reward, and `--metric-for-best-model`."""

import os
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pulse_train import EvalConfig, TrainConfig, TrainingError, UserError, evaluate, train
from pulse_train.checkpoint.format import Checkpoint
from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.reporting.trackers.plot import panels
from tests.data.helpers import chat
from tests.support.dialogues import write_jsonl
from tests.support.runs import assert_same_run, column, exported, lines, run, state

#: The best step is 2 for the first reward, and 4 for the second.
REWARDS = """
import os

def peak(completion_ids, trainer_state, **kwargs):
    if os.path.exists(__file__ + ".down") and trainer_state.global_step == 2:
        raise ConnectionError("the judge is down")
    return [sum(ids) % 7 / 100 - abs(trainer_state.global_step - 2) for ids in completion_ids]

def later(completions, trainer_state, **kwargs):
    return [-abs(trainer_state.global_step - 4)] * len(completions)
"""


def here(save, settings, **changes):
    return train(TrainConfig(**settings | changes, save=save))


def rewards_in(save):
    return [(line["iteration"], line["rewards"]) for line in lines(save, "eval.jsonl")]


def best_of(save):
    return Checkpoint(checkpoints_in(save)[-1]).manifest.progress.best


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rewards") / "mine.py"
    path.write_text(REWARDS)
    return path


@pytest.fixture(scope="module")
def following(tiny, file):
    settings = {"reward": [f"{file}:peak", f"{file}:later"], "metric_for_best_model": "peak"}
    settings |= {"num_generations": 2, "max_completion_length": 3, "eval_interval": 1}
    settings |= {"early_stopping_patience": 2, "train_iters": 9, "lr_decay_style": "constant"}
    return tiny | settings | {"hidden_dropout": 0.1, "save_total_limit": 1}


@pytest.fixture(scope="module")
def unbroken(following, tmp_path_factory):
    save = tmp_path_factory.mktemp("unbroken")
    assert here(save, following).iteration == 4
    return save


def test_it_follows_the_reward_and_changes_no_bit_of_training(tiny, unbroken, tmp_path):
    plain = tiny | {"hidden_dropout": 0.1, "lr_decay_style": "constant", "eval_interval": 1}
    best = exported(here(tmp_path, plain, train_iters=2).model)
    torch.testing.assert_close(exported(unbroken / "model"), best, atol=0, rtol=0)
    here(tmp_path, plain, train_iters=4)
    assert_same_run(unbroken, tmp_path, 0)
    assert [int(folder.name[5:]) for folder in checkpoints_in(unbroken)] == [2, 4]


@pytest.mark.parametrize("how", ["pause", "signal", "failure"])
def test_a_resumed_run_is_the_run_that_never_stopped(following, unbroken, file, tmp_path, how):
    if how == "pause":
        assert not here(tmp_path, following, exit_interval=3).finished
    elif how == "signal":

        def after_the_best_step(entry):
            if (entry["split"], entry["iteration"]) == ("train", 2):
                os.kill(os.getpid(), signal.SIGTERM)

        config = TrainConfig(**following, save=tmp_path)
        assert not train(config, callbacks=[after_the_best_step]).finished
    else:
        down = file.with_suffix(".py.down")
        down.touch()
        with pytest.raises(TrainingError, match="the judge is down"):
            here(tmp_path, following)
        down.unlink()
    if how != "pause":
        assert column(tmp_path, "iteration", "eval.jsonl") == [0, 1]
        assert checkpoints_in(tmp_path)[-1].name == "iter_0000002"
    result = here(tmp_path, following)
    assert (result.iteration, best_of(tmp_path)) == (4, 2)
    assert_same_run(tmp_path, unbroken, 0)
    assert rewards_in(tmp_path) == rewards_in(unbroken)
    torch.testing.assert_close(exported(result.model), exported(unbroken / "model"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "notice", "best"),
    [
        ({"metric_for_best_model": "later"}, "has changed from peak to later", 4),
        ({"metric_for_best_model": "loss"}, "has changed from peak to loss", 5),
        ({"temperature": 0.5}, "The validation has changed", 4),
    ],
)
def test_another_metric_forgets_the_best(following, tmp_path, capsys, change, notice, best):
    here(tmp_path, following, exit_interval=3)
    here(tmp_path, following, train_iters=5, **change)
    assert notice in capsys.readouterr().out
    if change.get("metric_for_best_model") == "loss":
        losses = column(tmp_path, "loss", "eval.jsonl")
        best = losses.index(min(losses[4:]))
    assert best_of(tmp_path) == best


def test_a_lost_best_step_gives_way_to_the_next_highest(following, tmp_path, capfd):
    settings = following | {"save_total_limit": None, "save_interval": 1}
    here(tmp_path, settings, exit_interval=3)
    (tmp_path / "checkpoints" / "iter_0000002" / "checkpoint.json").unlink()
    here(tmp_path, settings)
    means = {step: rewards["peak"]["mean"] for step, rewards in rewards_in(tmp_path)}
    assert best_of(tmp_path) == max((1, 3), key=means.get)
    assert "had the highest peak" in capfd.readouterr().err


def test_a_step_whose_replies_make_the_reward_raise_is_not_the_best(tiny, tmp_path):
    def harsh(number, trainer_state):
        """Step 1 is right twice. Later steps are right once, and else write garbage."""
        if trainer_state.global_step < 2:
            return [1 if n < 2 * trainer_state.global_step else -1 for n in number]
        return [{0: 1}[n] for n in number]

    asked = [{"prompt": chat("how hot"), "number": n} for n in range(4)]
    settings = tiny | {"valid_data_path": write_jsonl(tmp_path / "asked.jsonl", asked)}
    settings |= {"train_iters": 2, "eval_interval": 1, "max_completion_length": 2}
    settings |= {"metric_for_best_model": "harsh", "load_best_model_at_end": True}
    save = tmp_path / "run"
    train(TrainConfig(**settings, save=save), reward=harsh)
    assert [rewards["harsh"]["mean"] for _, rewards in rewards_in(save)] == [-1, 0, -0.5]
    assert best_of(save) == 1


def test_under_zero_3_it_changes_no_bit_either(tiny, file, tmp_path):
    settings = tiny | {"zero": 3, "ranks": 2, "train_iters": 2, "eval_interval": 1}
    scored = run(tmp_path / "scored", settings, reward=f"{file}:later", max_completion_length=3)
    torch.testing.assert_close(
        state(scored), state(run(tmp_path / "plain", settings)), atol=0, rtol=0
    )
    assert [rewards["later"]["mean"] for _, rewards in rewards_in(scored)] == [-4, -3, -2]


def test_accuracy_rises_and_is_reported_everywhere(tiny, tmp_path, capsys):
    pairs = [("how hot", "some"), ("what time", "one other")]
    taught = [{"messages": chat(*pair)} for pair in pairs]
    asked = [{"prompt": chat(question), "solution": answer} for question, answer in pairs]

    def right(completions, solution, **_):
        return [c[0]["content"].strip() == s for c, s in zip(completions, solution, strict=True)]

    config = TrainConfig(
        model=tiny["model"],
        save=tmp_path,
        lr=1e-2,
        train_iters=40,
        seq_length=64,
        global_batch_size=1,
        max_completion_length=8,
        metric_for_best_model="reward",
        report_to="tensorboard",
        test_data_path=write_jsonl(tmp_path.parent / "asked.jsonl", asked),
    )
    result = train(config, train_data=taught, valid_data=asked, reward=right)
    scores = [entry for entry in result.history if entry["split"] != "train"]
    found = [(e["split"], e["loss"], e["rewards"]["right"]["mean"]) for e in scores]
    assert found == [("validation", None, 0), ("validation", None, 1), ("test", None, 1)]
    assert "validation reward at iteration 40: right 1.0000 ± 0.0000" in capsys.readouterr().out
    card = (result.model / "README.md").read_text()
    assert "| `validation` | 40 | none | none | 1.0000 ± 0.0000 |" in card
    assert panels(tmp_path)[1].curves["validation: right"] == [(0, 0), (40, 1)]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [each.value for each in events.Scalars("validation/rewards/right/mean")] == [0, 1]
    (score,) = evaluate(EvalConfig(model=tmp_path, reward="exact_match"), data=taught)
    assert score.rewards["exact_match"]["mean"] == 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"metric_for_best_model": "peek"}, "this run measures loss, .*Did you mean peak"),
        ({"metric_for_best_model": "peak/pass@4"}, "Did you mean peak/pass@"),
        ({"valid_data_path": [], "early_stopping_patience": None}, "--reward scores the model in"),
        ({"valid_data_path": "prompts", "metric_for_best_model": "loss"}, "has no gold replies"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(following, tmp_path, change, expected):
    if change.get("valid_data_path") == "prompts":
        file = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "how"}])
        change = change | {"valid_data_path": file}
    with pytest.raises(UserError, match=expected):
        here(tmp_path / "run", following, **change)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
