"""No command overwrites or deletes a file that it did not write, or saves a broken model."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from pulse_train import TrainConfig, TrainingError, UserError, train
from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.cli import dispatch
from pulse_train.launch.environment import command_process
from pulse_train.run.directory import record_failure
from pulse_train.run_record import read_record
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.models import make_model
from tests.support.runs import column, exported


def run(save, settings, **changes):
    return train(TrainConfig(**settings | changes, save=save))


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def finished_once(tiny, tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished"), tiny).model.parent


@pytest.fixture
def finished(finished_once, tmp_path):
    return shutil.copytree(finished_once, tmp_path / "run")


def test_any_name_that_a_run_writes_is_safe_in_a_new_folder(tiny, finished_once, tmp_path):
    names = {path.name for path in finished_once.iterdir() if not path.name.startswith(".")}
    assert names > {"data.json", "progress.svg", "model"}
    for name in names - {"config.yaml", "checkpoints"}:
        save = tmp_path / f"with {name}"
        save.mkdir()
        (save / name).write_text('{"version": 1, "mine": true}')
        with pytest.raises(UserError, match=f"holds a {name} that no run"):
            run(save, tiny)
        assert (save / name).read_text() == '{"version": 1, "mine": true}'


def test_training_data_in_the_place_of_a_runs_account_is_safe(tiny, finished):
    data = write_jsonl(finished / "data.json", random_dialogues(5))
    before = files_in(finished)
    with pytest.raises(UserError, match=r"holds a data\.json"):
        run(finished, tiny, data_path=[data], allow_data_change=True, train_iters=5)
    assert files_in(finished) == before


def test_a_start_that_died_before_its_first_record_blocks_nothing(tiny, finished_once, tmp_path):
    for name in ("data.json", "set_aside.jsonl"):
        shutil.copy(finished_once / name, tmp_path)
    assert run(tmp_path, tiny, train_iters=0).finished


def test_each_config_that_the_user_wrote_or_edited_is_kept(tiny, tmp_path):
    (tmp_path / "config.yaml").write_text("# first")
    (tmp_path / "config.yaml.orig").write_text("# second")
    run(tmp_path, tiny, train_iters=1)
    run(tmp_path, tiny, train_iters=2)
    (tmp_path / "config.yaml").write_text("# third")
    run(tmp_path, tiny, train_iters=3)
    kept = [path.read_text() for path in sorted(tmp_path.glob("config.yaml.orig*"))]
    assert kept == ["# second", "# first", "# third"]


@pytest.mark.parametrize("recorded", [True, False], ids=["now", "first release"])
def test_edits_in_the_model_outlive_the_same_command_and_more_steps(tiny, finished, recorded):
    kept = {"generation_config.json.orig"}
    if not recorded:
        record = json.loads((finished / "run.json").read_text())
        del record["export"], record["crc32"]
        (finished / "run.json").write_text(json.dumps(record))
        # Without checksums, the weights might be the user's.
        kept.add("model.safetensors.orig")
    model = finished / "model"
    (model / "notes").mkdir()
    for name in ("generation_config.json", "README.md", "notes/a.txt"):
        (model / name).write_text("mine")
    before = files_in(model)
    run(finished, tiny)
    assert files_in(model) == before
    run(finished, tiny, train_iters=5)
    after = files_in(model)
    assert after.keys() - before.keys() == kept
    mine = {name for name, content in after.items() if content == b"mine"}
    assert mine == {"generation_config.json.orig", "README.md", "notes/a.txt"}
    assert after["model.safetensors"] != before["model.safetensors"]


def test_a_model_folder_that_was_made_during_a_stop_is_kept(tiny, tmp_path):
    run(tmp_path, tiny, exit_interval=1)
    dispatch(["export", str(tmp_path), "--output", str(tmp_path / "model")])
    before = files_in(tmp_path / "model")
    after = files_in(run(tmp_path, tiny).model)
    assert after["model.safetensors.orig"] == before["model.safetensors"]
    assert after["README.md.orig"] == before["README.md"] and b"step 4" in after["README.md"]


def test_data_in_the_place_of_a_runs_log_is_safe(tiny, finished):
    content = write_jsonl(finished / "eval.jsonl", random_dialogues(5)).read_bytes()
    with pytest.raises(UserError, match=r"holds a eval\.jsonl"):
        run(finished, tiny, train_iters=5, valid_data_path=[f"mine={finished / 'eval.jsonl'}"])
    run(finished, tiny, train_iters=5)
    assert (finished / "eval.jsonl.orig").read_bytes() == content


def test_a_failure_is_recorded_only_in_the_run_that_the_command_has_started(finished):
    record = read_record(finished) | {"status": "running"}
    for content, process, status in [
        ({"status": "running"}, command_process(), "running"),
        (record, "elsewhere:1", "running"),
        (record, command_process(), "failed"),
    ]:
        (finished / "run.json").write_text(json.dumps(content))
        record_failure(finished, "killed", process)
        assert json.loads((finished / "run.json").read_text())["status"] == status


def test_every_command_takes_a_finished_run_as_its_model(tiny, finished_once, tmp_path, capsys):
    model, data = ["--model", str(finished_once)], ["--data-path", *tiny["data_path"]]
    dispatch(["data", "inspect", *model, *data])
    dispatch(["data", "prepare", *model, *data, "--output", str(tmp_path)])
    dispatch(["eval", *model, *data])
    dispatch(["plan", *model, "--gpus", "1", "--gpu-memory", "24"])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("24 accepted", "Done.", "perplexity", "GiB"))


def test_another_export_type_replaces_our_weights_but_not_the_users(tiny, finished):
    (finished / "model/model.safetensors").write_text("mine")
    run(finished, tiny, export_dtype="bf16")
    run(finished, tiny, export_dtype="fp16")
    assert {str(t.dtype) for t in exported(finished / "model").values()} == {"torch.float16"}
    assert [path.read_text() for path in finished.glob("model/*.orig*")] == ["mine"]


def test_an_export_leaves_its_neighbours_alone(finished, tmp_path):
    for name in ("ex.partial", "ex.replaced"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine").touch()
    dispatch(["export", str(finished), "--output", str(tmp_path / "ex")])
    assert len(list(tmp_path.glob("ex.*/mine"))) == 2
    assert not list(tmp_path.glob(".*"))


def test_a_checkpoint_with_a_users_file_is_not_pruned(tiny, finished):
    note = finished / "checkpoints/iter_0000004/note.txt"
    note.touch()
    run(finished, tiny, train_iters=6, save_interval=1, save_total_limit=1)
    assert [path.name for path in checkpoints_in(finished)] == ["iter_0000004", "iter_0000006"]
    assert note.exists()


def test_the_web_page_replaces_only_an_earlier_page(tiny, tmp_path):
    data = Path(shutil.copy(tiny["data_path"][0], tmp_path))
    words = ["data", "inspect", "--model", tiny["model"], "--data-path", str(data), "--html"]
    before = data.read_bytes()
    with pytest.raises(UserError, match=r"--html .* is no report"):
        dispatch([*words, str(data)])
    assert data.read_bytes() == before
    for _ in range(2):
        dispatch([*words, str(tmp_path / "page.html")])


def test_weights_that_are_not_finite_replace_nothing_and_the_failure_is_recorded(tiny, finished):
    model, wild = files_in(finished / "model"), {"lr": 3e38, "lr_decay_style": "constant"}
    with pytest.raises(TrainingError, match=r"not finite, so .*iter_0000005 is not saved"):
        run(finished, tiny, **wild, weight_decay=1e3, train_iters=5, save_total_limit=1)
    assert [path.name for path in (finished / "checkpoints").iterdir()] == ["iter_0000004"]
    assert files_in(finished / "model") == model
    record = json.loads((finished / "run.json").read_text())
    assert (record["status"], record["iteration"]) == ("failed", 4)
    assert "not finite" in record["reason"]
    assert run(finished, tiny, train_iters=5).finished


def test_weights_beyond_the_range_of_fp16_are_not_exported_as_infinite(tiny, tmp_path):
    model = make_model(tmp_path / "in")
    weights = exported(model)
    weights["model.norm.weight"][0] = 1e5
    save_file(weights, model / "model.safetensors")
    with pytest.raises(TrainingError, match=r"model\.norm\.weight .* --export-dtype bf16"):
        run(tmp_path / "run", tiny, model=model, train_iters=0, export_dtype="fp16")
    assert not list(tmp_path.glob("run/*model*"))


def test_the_best_step_is_chosen_afresh_on_other_validation_data(tiny, tmp_path, capsys):
    valid = Path(shutil.copy(tiny["data_path"][0], tmp_path / "valid.jsonl"))
    settings = tiny | {"valid_data_path": [valid], "eval_interval": 1}
    settings |= {"load_best_model_at_end": True}
    run(tmp_path / "run", settings, exit_interval=2)
    run(tmp_path / "run", settings, exit_interval=3)
    assert "afresh" not in capsys.readouterr().out
    write_jsonl(valid, [{"text": "QZX#@ JK~^ " * 4}])
    run(tmp_path / "run", settings)
    *before, last = column(tmp_path / "run", "loss", "eval.jsonl")
    assert last > min(before)
    printed = capsys.readouterr().out
    assert "starts afresh" in printed and "The model of step 4 is" in printed
