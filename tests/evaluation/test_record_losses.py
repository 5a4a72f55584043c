"""`eval --worst` and `--compare-with`, against transformers on one record at a time."""

import json

import pytest
import torch
import torch.nn.functional as F

from pulse_train import EvalConfig, UserError, evaluate
from pulse_train.cli import dispatch
from pulse_train.config.data import DataOptions
from pulse_train.data.dataset.loading import load_data
from pulse_train.data.tokenization.tokenizer import load_tokenizer
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.models import make_model, reference_loss, reference_model
from tests.support.ranks import on_ranks


@torch.no_grad()
def sums_and_labels(folder, file, length=96):
    """For each line of `file`: its summed loss, and its number of labels."""
    corpus = load_data(DataOptions(data_path=[file]), load_tokenizer(str(folder)), length).train
    model, found = reference_model(folder), {}
    for sample in map(corpus.__getitem__, range(len(corpus))):
        line, labels = int(sample.origin.rpartition(":")[2]), sample.num_labels
        total, count = found.get(line, (0, 0))
        found[line] = total + labels * reference_loss(model, [sample]).item(), count + labels
    return found


def means(sums):
    return {line: total / count for line, (total, count) in sums.items()}


def largest(values, count, size=float):
    lines = sorted(values, key=lambda line: -size(values[line]))[:count]
    return [(line, pytest.approx(values[line], abs=1e-4)) for line in lines]


def test_the_worst_records_and_the_largest_changes_on_any_layout(tiny, tmp_path):
    file, other = tiny["data_path"][0], make_model(tmp_path / "other", "llama2")
    # At this length, some records are split into several samples.
    sums = [sums_and_labels(model, file, 48) for model in (tiny["model"], other)]
    ours, theirs = map(means, sums)
    changes = {line: ours[line] - theirs[line] for line in ours}
    settings = {"model": tiny["model"], "data_path": [file], "seq_length": 48}
    settings |= {"worst": 30, "compare_with": other, "most_changed": 3}
    layout = {"tensor_model_parallel_size": 2, "context_parallel_size": 2, "micro_batch_size": 12}
    (alone,) = evaluate(EvalConfig(**settings))
    (split,) = on_ranks(4, evaluate, EvalConfig(**settings | layout))[0]
    for score in (alone, split):
        assert score.samples > len(ours)
        assert [(each["line"], each["loss"]) for each in score.worst] == largest(ours, 30)
        assert {each["file"] for each in score.worst} == {file}
        found = score.comparison
        changed = [(each["line"], each["difference"]) for each in found["most_changed"]]
        assert changed == largest(changes, 3, abs)
        total, count = map(sum, zip(*sums[1].values(), strict=True))
        assert found["other_loss"] == pytest.approx(total / count, abs=1e-5)
        assert found["difference"] == pytest.approx(score.loss - total / count, abs=1e-5)
        assert found["lower"] == sum(change < 0 for change in changes.values())
        assert (found["differs"], found["per"], found["records"]) == (None, "token", 24)
    assert [each["text"] for each in alone.worst] == [each["text"] for each in split.worst]


def test_models_with_other_tokenizers_are_compared_by_whole_records(tiny, tmp_path, capsys):
    file, other = (
        tiny["valid_data_path"][0],
        make_model(tmp_path / "other", "llama2", "sentencepiece"),
    )
    words = ["eval", "--model", tiny["model"], "--data-path", file, "--compare-with", str(other)]
    dispatch(words)
    out = capsys.readouterr().out
    assert "The tokenizers differ" in out and f"{file}:5" in out
    dispatch([*words, "--json"])
    found = json.loads(capsys.readouterr().out)["comparison"]
    for key, model in (("loss", tiny["model"]), ("other_loss", other)):
        wanted = sum(total for total, _ in sums_and_labels(model, file, 200).values()) / 5
        assert found[key] == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(UserError, match=r"^--compare-with: .*absent"):
        dispatch([*words[:-1], "./absent"])


def test_records_on_one_line_are_listed_apart(tiny, tmp_path, capsys):
    records = random_dialogues(5, seed=1)
    (file := tmp_path / "all.json").write_text(json.dumps(records))
    ((worst, _),) = largest(means(sums_and_labels(tiny["model"], tiny["valid_data_path"][0])), 1)
    (score,) = evaluate(EvalConfig(model=tiny["model"], data_path=[file], worst=9))
    assert len(score.worst) == 5
    assert (score.worst[0]["line"], score.worst[0]["record"]) == (1, worst)
    assert score.worst[0]["text"].startswith("Helper: " + records[worst - 1]["digs"][1]["text"][:9])
    dispatch(["eval", "--model", tiny["model"], "--data-path", str(file), "--worst", "5"])
    assert f"{file}:1 (record 2)  Helper: " in capsys.readouterr().out


@torch.no_grad()
def test_under_dpo_a_record_s_loss_is_that_of_its_pair(tiny, tmp_path):
    sides = [("a word", "the"), ("it", "one other time"), ("hot", "when")]
    records = [{"prompt": "how", "chosen": good, "rejected": bad} for good, bad in sides]
    file = write_jsonl(tmp_path / "pairs.jsonl", records)
    policy = make_model(tmp_path / "policy")
    changed = reference_model(policy, torch.float32)
    changed.model.norm.weight *= 1.5
    changed.save_pretrained(policy)
    margins = torch.zeros(3)
    for side, sign in (("chosen", 1), ("rejected", -1)):
        alone = [{"prompt": "how", "completion": record[side]} for record in records]
        replies = write_jsonl(tmp_path / f"{side}.jsonl", alone)
        for model, factor in ((policy, -sign), (tiny["model"], sign)):
            sums = sums_and_labels(model, replies).values()
            margins += factor * torch.tensor([total for total, _ in sums])
    wanted = dict(enumerate((-F.logsigmoid(0.1 * margins)).tolist(), 1))
    settings = {"objective": "dpo", "reference_model": tiny["model"], "compare_with": tiny["model"]}
    (score,) = evaluate(EvalConfig(model=policy, data_path=[file], worst=3, **settings))
    assert [(each["line"], each["loss"]) for each in score.worst] == largest(wanted, 3)
    assert score.comparison["other_loss"] == pytest.approx(0.693147, abs=1e-5)
