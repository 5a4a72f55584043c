"""A whole run in one process, against transformers and torch's AdamW."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import pulse_train
from pulse_train import EvalConfig, TrainConfig, TrainingError, UserError
from pulse_train.interop.parsing import parse
from pulse_train.weights.model_source import ModelSource
from tests.support.dialogues import dialogue, random_dialogues, write_jsonl
from tests.support.models import make_model, reference_loss, reference_model
from tests.support.runs import column, exported, lines, planned_steps, train_reference


def train(save, settings, **changes):
    given = {key: value for key, value in (settings | changes).items() if value is not None}
    return pulse_train.train(TrainConfig(save=save, **given))


def test_a_run_equals_transformers_with_adamw(tiny, tmp_path):
    settings = tiny | {"model": make_model(tmp_path / "model", "llama-biases"), "adam_beta1": 0.8}
    settings |= {"adam_beta2": 0.9, "lr_warmup_iters": 2, "lr_decay_style": "linear"}
    result = train(tmp_path / "run", settings, min_lr=2e-3)
    model, (steps, held_out) = reference_model(settings["model"]), planned_steps(settings)
    before = reference_loss(model, held_out).item()
    losses, norms = train_reference(model, settings, rates := [5e-3, 1e-2, 1e-2, 6e-3])
    run = tmp_path / "run"
    assert column(run, "lr") == pytest.approx(rates)
    assert column(run, "loss") == pytest.approx(losses, abs=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-5)
    assert column(run, "samples") == [len(step) for step in steps]
    assert column(run, "tokens") == [sum(len(sample.ids) for sample in step) for step in steps]
    after = reference_loss(model, held_out).item()
    assert column(run, "loss", "eval.jsonl") == pytest.approx([before, after], abs=1e-5)
    torch.testing.assert_close(
        exported(result.model), model.float().state_dict(), atol=1e-5, rtol=0
    )
    data = {"data_path": settings["valid_data_path"], "seq_length": 96}
    for nproc in (None, 2):
        (score,) = pulse_train.evaluate(EvalConfig(model=result.model, nproc=nproc, **data))
        assert (score.loss, score.perplexity) == pytest.approx((after, math.exp(after)), rel=1e-5)


def test_epochs_train_each_label_once_and_validate_at_the_interval(tiny, tmp_path):
    train(tmp_path, tiny, train_iters=None, epochs=2, eval_interval=4)
    account = json.loads((tmp_path / "data.json").read_text())["sets"]["train"]
    assert sum(column(tmp_path, "supervised_tokens")) == 2 * account["supervised_tokens"]
    last = len(lines(tmp_path))
    assert column(tmp_path, "iteration", "eval.jsonl") == [*range(0, last, 4), last]


def test_several_sources_and_sets_each_get_their_own_loss(tiny, tmp_path):
    files = [str(write_jsonl(tmp_path / f"{n}.jsonl", random_dialogues(3, n))) for n in (5, 6)]
    named = [f"first={files[0]}", f"second={files[1]}"]
    run = tmp_path / "run"
    train(run, tiny, data_path=files, valid_data_path=named, global_batch_size=50, train_iters=1)
    model = reference_model(tiny["model"])
    sets = [planned_steps(tiny | {"valid_data_path": [file]})[1] for file in files]
    expected = pytest.approx([reference_loss(model, samples).item() for samples in sets], abs=1e-5)
    assert [lines(run)[0]["source_loss"][file] for file in files] == expected
    assert column(run, "name", "eval.jsonl") == ["first", "second"] * 2
    assert column(run, "loss", "eval.jsonl")[:2] == expected


def test_the_log_line_has_megatrons_fields_in_order(tiny, tmp_path, capsys):
    train(tmp_path, tiny, log_interval=2, log_format="megatron")
    output = capsys.readouterr().out
    line = re.compile(
        r"^ iteration (\d)/4 \| consumed samples: (\d+) \| consumed tokens: \d+ \| "
        r"elapsed time per iteration \(ms\): [\d.]+ \| learning rate: \d\.\d{3}E-\d\d \| "
        r"global batch size: 5 \| lm loss: (\d\.\d{6}E\+00) \| grad norm: [\d.]+ \| "
        r"number of skipped iterations: 0 \| samples per second: [\d.]+ \| "
        r"tokens per gpu per second \(tgs\): [\d.]+ \| TFLOPs: [\d.]+ \|$",
        re.MULTILINE,
    )
    iteration, samples, loss = line.findall(output)[1]
    assert (iteration, int(samples)) == ("4", sum(column(tmp_path, "samples")))
    assert float(loss) == pytest.approx(sum(column(tmp_path, "loss")[2:]) / 2)
    assert output.count("lm loss value: ") == 2
    assert output.index("24 records read = 24 accepted") < output.index("lm loss")


def test_redirected_output_has_a_short_line_with_the_time_left(tiny, tmp_path, capsys):
    train(tmp_path, tiny, log_interval=2)
    output = capsys.readouterr().out
    steps = lines(tmp_path)
    halfway, last = re.findall(r"(?m)^iteration \d/4: .*", output)
    seconds = int(steps[0]["step_time_s"] + steps[1]["step_time_s"])
    assert halfway.endswith(f" {seconds // 60:02}:{seconds % 60:02} left")
    assert last.endswith(" 00:00 left") and len(last) < 100
    assert f"loss {(steps[2]['loss'] + steps[3]['loss']) / 2:.4f}, " in last
    assert f"at iteration 4: {column(tmp_path, 'loss', 'eval.jsonl')[-1]:.4f}, perp" in output
    assert "lm loss" not in output and "gpu" not in output


def test_a_run_records_a_config_that_reads_back_and_its_versions(tiny, tmp_path):
    train(tmp_path, tiny, train_iters=1, seq_length=None)
    config = asdict(parse(TrainConfig, ["--config", str(tmp_path / "config.yaml")], "train"))
    resolved = {"seq_length": 256, "fp32": True, "zero_stage": 0, "lr": tiny["lr"]}
    assert {key: config[key] for key in resolved} == resolved
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["status"] == "finished"
    assert record["starts"][0]["versions"]["torch"] == torch.__version__
    commit = record["starts"][0]["git_commit"]
    if (Path(__file__).parents[2] / ".git").exists():
        assert re.fullmatch(r"[0-9a-f]{40}(-dirty)?", commit)
    else:
        assert commit is None


def test_a_loss_that_is_not_finite_stops_the_run_and_names_its_samples(tiny, tmp_path):
    model = make_model(tmp_path / "model", "llama2")
    weights = exported(model)
    weights["model.norm.weight"][0] = math.inf
    save_file(weights, model / "model.safetensors")
    data = write_jsonl(tmp_path / "data.jsonl", random_dialogues(2))
    with pytest.raises(TrainingError, match=r"loss of step 1 .*data.jsonl:1, .*data.jsonl:2"):
        train(tmp_path / "run", tiny, model=model, data_path=[data])
    assert not (tmp_path / "run" / "checkpoints").exists()


GOOD = json.dumps(dialogue(("from user", "a"), ("to user", "b")))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'{GOOD}\n{{"digs": [\n{GOOD}\n', r"data.jsonl:2.*--skip-bad-records"),
        (json.dumps(dialogue(("narrator", "a"))), r"data.jsonl:1.*narrator"),
        (json.dumps(dialogue(("from user", "a"))), r"(?i)nothing to train on"),
        (None, r"data.jsonl"),
    ],
    ids=["broken line", "unknown speaker", "no labels", "missing file"],
)
def test_bad_data_is_refused_before_the_weights_load(tiny, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(ModelSource, "files", property(lambda _: pytest.fail("opened the weights")))
    if content:
        (tmp_path / "data.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", tiny, data_path=[tmp_path / "data.jsonl"])


def test_apex_is_asked_for_by_its_real_home(tiny, tmp_path):
    with pytest.raises(UserError, match=r"github\.com/NVIDIA/apex"):
        train(tmp_path, tiny, optimizer="apex-adam")
