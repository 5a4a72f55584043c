"""What pulse-train writes into a data folder is not read as data."""

import shutil
from pathlib import Path

import pytest

from pulse_train import UserError
from pulse_train.cli import dispatch
from pulse_train.data.readers.files import find_files
from tests.support.runs import assert_same_run, flags


def names(path):
    return [file.name for file in find_files(path, "train").files]


@pytest.fixture
def settings(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/more").mkdir(parents=True)
    shutil.copy(tiny["data_path"][0], "data/train.jsonl")
    # The user's own file, under a name that a run uses too.
    shutil.copy(tiny["valid_data_path"][0], "data/more/eval.jsonl")
    return tiny | {"data_path": ["data"], "data_cache_path": "data/cache"}


@pytest.mark.parametrize("save", ["data/run", "data"])
def test_a_run_inside_its_data_folder_resumes_on_the_same_data(settings, save):
    dispatch(["train", *flags(settings | {"save": "outside"})])
    Path("prompts.txt").write_text("the time\n")
    inside = settings | {"save": save, "report_to": "tensorboard", "sample_prompts": "prompts.txt"}
    dispatch(["train", *flags(inside | {"exit_interval": 2})])
    dispatch(["train", *flags(inside)])
    assert_same_run(save, "outside", tolerance=0)

    some = {name: settings[name] for name in ("model", "data_path")}
    dispatch(["export", save, "--output", "data/exported"])
    dispatch(["init", *flags(some | {"output": "data/train.yaml"})])
    dispatch(["data", "inspect", *flags(some | {"html": "data/report.html"})])
    for path in ("data", "data/*", "data/**/*.json*", "data/**"):
        assert sorted(names(path)) == ["data/more/eval.jsonl", "data/train.jsonl"]
    assert names(f"{save}/metrics.jsonl") == [f"{save}/metrics.jsonl"]


def test_a_refused_save_hides_none_of_the_users_files(settings):
    with pytest.raises(UserError, match="Choose another folder"):
        dispatch(["train", *flags(settings | {"save": "data/more"})])
    assert names("data") == ["data/more/eval.jsonl", "data/train.jsonl"]
