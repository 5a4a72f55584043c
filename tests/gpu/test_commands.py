"""What a user does with a GPU, from `doctor` to `chat`, under the defaults that it gets there."""

import io
import json

import pytest
import torch

from pulse_train import EvalConfig, evaluate
from pulse_train.cli import dispatch
from tests.gpu.device import REAL
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.models import make_model
from tests.support.runs import column, flags, lines

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not REAL, reason="needs a GPU")]


@pytest.fixture(scope="module")
def settings(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands") / "model"
    return tiny | {"model": make_model(folder, dtype=torch.bfloat16, head_dim=32)}


def test_train_stop_resume_evaluate_and_chat(settings, tmp_path, monkeypatch, capsys):
    folder, prompts = tmp_path / "run", tmp_path / "prompts.txt"
    prompts.write_text("the word\n")
    extra = {"save": folder, "save_interval": 1, "eval_interval": 2, "sample_prompts": prompts}
    dispatch(["train", *flags(settings | extra | {"exit_interval": 3})])
    dispatch(["train", *flags(settings | extra)])
    assert "in bf16 on NVIDIA" in capsys.readouterr().out
    assert column(folder, "iteration") == [1, 2, 3, 4]
    assert lines(folder, "samples.jsonl")

    first, *_, last = column(folder, "loss", "eval.jsonl")
    data = {"data_path": settings["valid_data_path"], "seq_length": settings["seq_length"]}
    (score,) = evaluate(EvalConfig(model=folder / "model", **data))
    assert score.loss == pytest.approx(last, rel=1e-3) and last < first

    monkeypatch.setattr("sys.stdin", io.StringIO("the word\n"))
    capsys.readouterr()
    dispatch(["chat", "--model", str(folder / "model"), "--max-new-tokens", "8"])
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("method", [{}, {"lora_rank": 8}], ids=["full", "lora"])
def test_dpo_starts_at_its_reference_and_learns(settings, tmp_path, method):
    texts = [record["instruction"] for record in random_dialogues(10)]
    pairs = [{"prompt": text, "chosen": "the word", "rejected": "hot time"} for text in texts]
    data = {"data_path": [write_jsonl(tmp_path / "pairs.jsonl", pairs)], "valid_data_path": None}
    folder = tmp_path / "run"
    dispatch(["train", *flags(settings | data | method | {"objective": "dpo", "save": folder})])
    first, *_, last = column(folder, "loss")
    assert first == pytest.approx(0.693, abs=0.01) and last < 0.65


def test_init_writes_a_config_that_trains(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dispatch(["init", *flags({key: settings[key] for key in ("model", "data_path")})])
    (config,) = tmp_path.glob("*.yaml")
    dispatch(["train", "--config", str(config)])
    (record,) = tmp_path.rglob("run.json")
    assert json.loads(record.read_text())["status"] == "finished"
