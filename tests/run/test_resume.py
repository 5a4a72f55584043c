"""A resumed run is the run that never stopped."""

import json
import os
import shutil

import pytest
import torch

from pulse_train import TrainConfig, UserError, train
from pulse_train.checkpoint.manager import checkpoints_in
from tests.support.dialogues import dialogue, random_dialogues, write_jsonl
from tests.support.models import make_model
from tests.support.runs import assert_same_run, column, command, exported, flags, lines, run, state

DROPOUT = {"attention_dropout": 0.1, "hidden_dropout": 0.1}


@pytest.fixture(scope="module")
def epochs(tiny):
    """Three epochs of three steps."""
    return tiny | {"train_iters": None, "epochs": 3, "global_batch_size": 4, "eval_interval": 2}


@pytest.fixture(scope="module")
def unbroken(epochs, tmp_path_factory):
    folder = run(tmp_path_factory.mktemp("unbroken"), epochs, save_interval=1)
    assert len(lines(folder)) == 9
    return folder


def here(save, settings, **changes):
    given = {key: value for key, value in (settings | changes).items() if value is not None}
    return train(TrainConfig(save=save, **given))


def kept(folder):
    return [int(path.name[5:]) for path in checkpoints_in(folder)]


def cut_back(unbroken, folder, iteration):
    """The directory as a kill just before the checkpoint after `iteration` leaves it."""
    shutil.copytree(unbroken, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model"))
    for later in checkpoints_in(folder)[iteration:]:
        shutil.rmtree(later)
    return checkpoints_in(folder)[-1]


@pytest.mark.parametrize(
    "layout",
    [
        DROPOUT,
        {"ranks": 2, "zero": 2, "offload_optimizer": True},
        {"ranks": 2, "zero": 3, "bf16": True, **DROPOUT},
        {"ranks": 4, "tp": 2, "pp": 2, "bf16": True, **DROPOUT},
    ],
    ids=["dropout", "zero2-offload", "zero3-bf16-dropout", "tp2-pp2-bf16-dropout"],
)
def test_stops_within_an_epoch_and_at_its_end_change_no_bit(epochs, tmp_path, layout):
    broken = tmp_path / "broken"
    for stop in (4, 6):
        run(broken, epochs, **layout, exit_interval=stop)
        assert kept(broken)[-1] == stop
        assert not (broken / "model").exists()
    assert_same_run(run(broken, epochs, **layout), run(tmp_path / "whole", epochs, **layout), 0)


def test_a_run_moves_between_layouts(epochs, unbroken, tmp_path):
    zero3 = {"ranks": 2, "zero": 3}
    for stop, layout in [(2, zero3), (4, {"ranks": 4, "tp": 2, "pp": 2}), (6, {}), (0, zero3)]:
        run(tmp_path, epochs, **layout, exit_interval=stop)
    assert_same_run(tmp_path, unbroken)


def test_other_kernels_resume_within_rounding_and_say_so(epochs, unbroken, tmp_path):
    record = json.loads((unbroken / "run.json").read_text())
    if (before := record["starts"][0]["kernels"]) == "torch":
        pytest.skip("needs the compiled kernels")
    cut_back(unbroken, tmp_path, 4)
    words = flags(epochs | {"save": tmp_path})
    result = command("train", *words, env=os.environ | {"PULSE_TRAIN_KERNELS": "torch"})
    assert f"The kernels were {before} and are now torch" in result.stdout
    assert_same_run(tmp_path, unbroken)


def test_fp16_skips_overflows_and_resumes_its_loss_scale(epochs, tmp_path):
    scale = {"initial_scale_power": 19, "loss_scale_window": 2, "hysteresis": 1}
    (file := tmp_path / "scale.json").write_text(json.dumps({"fp16": scale}))
    settings = epochs | {"fp16": True, "deepspeed_config": file}
    whole = run(tmp_path / "whole", settings)
    assert column(whole, "loss_scale")[:2] == [2**19, 2**18]
    assert column(whole, "grad_norm")[0] is None
    assert any(column(whole, "grad_norm")[:6])
    run(tmp_path / "broken", settings, exit_interval=6)
    assert lines(run(tmp_path / "broken", settings), "eval.jsonl") == lines(whole, "eval.jsonl")
    assert column(tmp_path / "broken", "loss_scale") == column(whole, "loss_scale")


def test_steps_after_the_checkpoint_are_logged_once(epochs, unbroken, tmp_path):
    cut_back(unbroken, tmp_path, 3)
    (tmp_path / "checkpoints" / "iter_0000004.partial").mkdir()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 1')
    assert_same_run(run(tmp_path, epochs), unbroken, 0)
    assert not list(tmp_path.glob("checkpoints/*.partial"))
    assert_same_run(run(tmp_path, epochs), unbroken, 0)


@pytest.mark.parametrize("harm", ["truncated", "flipped", "missing", "manifest"])
def test_a_damaged_checkpoint_falls_back_loudly(epochs, unbroken, tmp_path, capsys, harm):
    newest = cut_back(unbroken, tmp_path, 5)
    file = newest / ("checkpoint.json" if harm == "manifest" else "rank-00000.safetensors")
    content = file.read_bytes()
    if harm == "missing":
        file.unlink()
    elif harm == "manifest":
        file.write_bytes(content.replace(b'"epoch": 1', b'"epoch": 2'))
    else:
        flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        file.write_bytes(flipped if harm == "flipped" else content[:-100])
    here(tmp_path, epochs)
    warning = capsys.readouterr().err
    assert "iter_0000005 is damaged" in warning
    assert "Falling back to" in warning
    assert_same_run(tmp_path, unbroken)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(epochs, unbroken, tmp_path):
    (cut_back(unbroken, tmp_path, 1) / "rank-00000.safetensors").unlink()
    with pytest.raises(UserError, match="No whole checkpoint"):
        here(tmp_path, epochs)


def test_a_checkpoint_from_the_future_is_refused(epochs, unbroken, tmp_path):
    (cut_back(unbroken, tmp_path, 2) / "checkpoint.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="newer pulse-train"):
        here(tmp_path, epochs)


def test_what_changed_is_named_and_needs_a_flag(epochs, unbroken, tmp_path):
    save = tmp_path / "run"
    cut_back(unbroken, save, 4)
    changes = {
        "the data": {"data_path": [write_jsonl(tmp_path / "other.jsonl", random_dialogues(9))]},
        "the tokenizer": {"tokenizer": make_model(tmp_path / "other", tokenizer="sentencepiece")},
        "--seed (1234 to 7)": {"seed": 7},
        "--global-batch-size (4 to 3)": {"global_batch_size": 3},
    }
    for what, change in changes.items():
        with pytest.raises(UserError, match="--allow-data-change") as refusal:
            here(save, epochs, **change)
        assert f": {what}." in str(refusal.value)
    with pytest.raises(UserError, match="other weights"):
        here(save, epochs, model=make_model(tmp_path / "half", dtype=torch.bfloat16))
    with pytest.raises(UserError, match=r"trained with rms_norm_eps = 1e-06 .* not 0\.1"):
        here(save, epochs, model=make_model(tmp_path / "edited", rms_norm_eps=0.1))
    here(save, epochs, global_batch_size=3, allow_data_change=True)
    assert sum(column(save, "tokens")) == sum(column(unbroken, "tokens"))


def test_moved_data_is_the_same_data(epochs, unbroken, tmp_path):
    cut_back(unbroken, tmp_path / "run", 7)
    here(tmp_path / "run", epochs, data_path=[shutil.copy(epochs["data_path"][0], tmp_path)])
    assert_same_run(tmp_path / "run", unbroken)


def test_load_goes_on_in_a_new_directory(epochs, unbroken, tmp_path):
    start = checkpoints_in(unbroken)[4]
    here(tmp_path / "on", epochs, load=start)
    assert column(tmp_path / "on", "iteration") == [6, 7, 8, 9]
    torch.testing.assert_close(state(tmp_path / "on"), state(unbroken))
    here(tmp_path / "fresh", epochs, load=start, load_optim=False)
    first, second, *_ = column(tmp_path / "fresh", "loss")
    assert first == pytest.approx(column(unbroken, "loss")[5])
    assert second != pytest.approx(column(unbroken, "loss")[6])


def test_finetune_takes_only_weights_and_does_not_restart_its_own_run(epochs, unbroken, tmp_path):
    tuned = tmp_path / "tuned"
    assert here(tuned, epochs, load=unbroken, finetune=True, exit_interval=5).iteration == 5
    assert here(tuned, epochs, load=unbroken, finetune=True, exit_interval=5).finished
    here(tmp_path / "plain", epochs, model=unbroken / "model")
    assert_same_run(tuned, tmp_path / "plain", 0)


def test_a_load_may_lie_within_the_save_but_not_rewind_it(tiny, tmp_path):
    here(tmp_path / "first", tiny)
    for _ in range(2):
        result = here(tmp_path, tiny, load=tmp_path / "first", finetune=True, exit_interval=2)
    assert result.finished
    with pytest.raises(UserError, match="To branch off there"):
        here(tmp_path, tiny, load=checkpoints_in(tmp_path)[0])


def test_a_finished_model_and_what_was_added_to_it_are_not_lost(tiny, tmp_path):
    card = here(tmp_path, tiny).model / "README.md"
    card.write_text("mine")
    assert here(tmp_path, tiny, train_iters=5).iteration == 5
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="holds a finished model"):
        here(tmp_path, tiny)
    assert (card.read_text(), len(lines(tmp_path))) == ("mine", 5)


def test_a_finished_run_says_that_new_flags_train_nothing(tiny, tmp_path, capsys):
    here(tmp_path, tiny)
    recorded = (tmp_path / "config.yaml").read_text()
    capsys.readouterr()
    assert here(tmp_path, tiny, lr=1.0).iteration == 4
    said = "".join(capsys.readouterr())
    assert "has taken 4 steps and has none left" in said
    assert "learning rate" not in said and "The run:" not in said and "Resuming" not in said
    assert (tmp_path / "config.yaml").read_text() == recorded


def test_an_empty_load_is_an_error_unless_it_is_the_save(tiny, tmp_path):
    with pytest.raises(UserError, match="holds no checkpoint"):
        here(tmp_path / "run", tiny, load=tmp_path / "typo")
    assert here(tmp_path / "run", tiny, load=tmp_path / "run").finished


def test_the_best_checkpoint_outlives_the_limit_and_is_exported(tiny, tmp_path):
    # The validation reply shares its tag with the training one, so it gains first and then loses.
    files = {
        name: [write_jsonl(tmp_path / f"{name}.jsonl", [dialogue(("to user", text))])]
        for name, text in [("data_path", "one time"), ("valid_data_path", "what other word")]
    }
    save = tmp_path / "run"
    settings = tiny | files | {"train_iters": 16, "eval_interval": 1, "lr_decay_style": "constant"}
    result = here(save, settings, save_total_limit=1, save_interval=5, load_best_model_at_end=True)
    losses = column(save, "loss", "eval.jsonl")
    best = losses.index(min(losses))
    assert 0 < best < 15
    assert kept(save) == [best, 16]
    shorter = here(tmp_path / "shorter", settings, train_iters=best)
    torch.testing.assert_close(exported(result.model), exported(shorter.model), atol=0, rtol=0)
