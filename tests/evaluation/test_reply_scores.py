"""`eval --reward`, against transformers' greedy replies, and the table of several models."""

import json
import math
import re

import numpy as np
import pytest
from transformers import AutoTokenizer

from pulse_train import EvalConfig, TrainingError, UserError, evaluate
from pulse_train.cli import dispatch
from pulse_train.reporting.columns import side_by_side
from tests.data.helpers import chat
from tests.support.dialogues import write_jsonl
from tests.support.models import make_model, reference_model
from tests.support.ranks import on_ranks

QUESTIONS = ["how hot", "what time is it", "one word", "some other", "when", "they have"]
MOST = 5
REWARDS = """
import os

def logged(completion_ids, number, **kwargs):
    with open(os.path.join(os.path.dirname(__file__), "calls"), "a") as log:
        log.writelines(f"{n}\\n" for n in number)
    return [ids[0] % 2 for ids in completion_ids]

def brittle(number, **kwargs):
    return [1 / (n - 2) for n in number]
"""


def greedy_replies(folder):
    model, tokenizer = reference_model(folder), AutoTokenizer.from_pretrained(folder)
    found = []
    for question in QUESTIONS:
        inputs = tokenizer(question, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=MOST, do_sample=False)
        found.append(output[0, inputs["input_ids"].shape[1] :].tolist())
    return found


def total_of_ids(completion_ids, **_):
    return [sum(ids) for ids in completion_ids]


@pytest.fixture
def task(tiny, tmp_path):
    """Prompts without a gold reply, and a file of rewards."""
    records = [{"prompt": chat(question), "number": n} for n, question in enumerate(QUESTIONS)]
    (tmp_path / "mine.py").write_text(REWARDS)
    file = str(write_jsonl(tmp_path / "prompts.jsonl", records))
    return {"model": tiny["model"], "data_path": [file], "max_completion_length": MOST}


def words_for(task, *more):
    flags = ["--model", task["model"], "--data-path", *task["data_path"]]
    return ["eval", *flags, "--max-completion-length", str(MOST), *map(str, more)]


def test_three_models_are_scored_on_their_greedy_replies(task, tmp_path, capsys):
    texts = [{"text": question, "number": n} for n, question in enumerate(QUESTIONS)]
    task["data_path"] = [str(write_jsonl(tmp_path / "texts.jsonl", texts))]
    other = str(make_model(tmp_path / "other", "llama2"))
    ours, theirs = (np.array([*map(sum, greedy_replies(each))]) for each in (task["model"], other))
    config = EvalConfig(**task, compare_with=[other, task["model"]], worst=2)
    (score,) = evaluate(config, reward=lambda completion_ids: [*map(sum, completion_ids)])
    assert score.comparison["other_loss"] == pytest.approx(score.others[0].score.loss)
    found = score.rewards["lambda"]
    assert found["mean"] == pytest.approx(ours.mean())
    assert found["standard_error"] == pytest.approx(ours.std(ddof=1) / math.sqrt(6))
    assert [each["line"] - 1 for each in score.worst_replies] == [*ours.argsort(stable=True)[:2]]
    assert [each.score.rewards["lambda"]["mean"] for each in score.others] == pytest.approx(
        [theirs.mean(), ours.mean()]
    )
    differences = [each.reward_differences["lambda"]["mean"] for each in score.others]
    assert differences == pytest.approx([(ours - theirs).mean(), 0])

    reward = f"{tmp_path}/mine.py:logged"
    capsys.readouterr()
    dispatch(words_for(task, "--reward", reward, "--compare-with", other, task["model"]))
    header, *rows = [line.split() for line in capsys.readouterr().out.splitlines()[-4:]]
    assert header == ["model", "loss", "perplexity", "logged"]
    odd = [np.mean([ids[0] % 2 for ids in greedy_replies(row[0])]) for row in rows]
    assert [row[0] for row in rows] == [task["model"], other, task["model"]]
    assert [float(row[3]) for row in rows] == pytest.approx(odd, abs=1e-4)


def test_on_several_ranks_each_reply_is_scored_once_and_alike(task, tmp_path):
    settings = task | {"reward": f"{tmp_path}/mine.py:logged", "num_generations": 4}
    (alone,) = evaluate(EvalConfig(**settings))
    (tmp_path / "calls").unlink()
    for (split,) in on_ranks(4, evaluate, EvalConfig(**settings, tensor_model_parallel_size=2)):
        assert split.rewards == alone.rewards
    assert (tmp_path / "calls").read_text().split() == [str(n // 4) for n in range(24)]
    passes = alone.rewards["logged"]["pass_at"]
    assert passes["pass@1"] == pytest.approx(alone.rewards["logged"]["mean"])
    assert 0 < passes["pass@1"] < passes["pass@2"] < passes["pass@4"]


def test_only_records_with_a_gold_reply_have_a_loss(task):
    with_gold = [{"messages": chat(question, "a word")} for question in QUESTIONS[:2]]
    settings = {"model": task["model"], "max_completion_length": 2}
    (expected,) = evaluate(EvalConfig(model=task["model"]), data=with_gold)
    mixed = [{"prompt": chat("when")}, *with_gold]
    (score,) = evaluate(EvalConfig(**settings), data=mixed, reward=lambda prompts: [1] * 3)
    assert (score.loss, score.rewards["lambda"]["prompts"]) == (expected.loss, 3)
    with pytest.raises(UserError, match=r"data:1: --reward exact_match needs a gold reply"):
        evaluate(EvalConfig(**settings, reward="exact_match"), data=mixed)
    with pytest.raises(UserError, match=r"data:2"):
        evaluate(EvalConfig(**settings, reward="exact_match"), data=[with_gold[0], {"what": 1}])


def test_prompts_alone_have_no_loss_under_a_preference_objective_either(task):
    config = EvalConfig(**task, objective="dpo", reference_model=task["model"])
    (score,) = evaluate(config, reward=lambda number: number)
    assert math.isnan(score.loss)
    assert score.rewards["lambda"]["mean"] == 2.5


def test_a_split_gives_each_record_to_one_set(task):
    records = [{"messages": chat(q, "a"), "bit": 2**n} for n, q in enumerate(QUESTIONS)]
    config = EvalConfig(model=task["model"], max_completion_length=1, split="4,2", worst=9)
    scores = evaluate(config, data=records, reward=lambda bit: bit)
    assert [score.rewards["lambda"]["prompts"] for score in scores] == [4, 2]
    for score in scores:
        assert {e["line"] for e in score.worst_replies} == {e["line"] for e in score.worst}


def test_a_failure_is_named_and_the_output_stays_json(task, tmp_path, capfd):
    dispatch(words_for(task, "--reward", f"{tmp_path}/mine.py:brittle", "--json", "--worst", 1))
    printed = capfd.readouterr()
    line = json.loads(printed.out)
    found = line["rewards"]["brittle"]
    assert (line["loss"], found["failed"], found["prompts"]) == (None, 1, 6)
    assert found["mean"] == pytest.approx((-1 / 2 - 1 - 1 + 1 + 1 / 2 + 1 / 3) / 6)
    assert (line["worst_replies"][0]["line"], line["worst_replies"][0]["reward"]) == (3, None)
    assert "prompts.jsonl:3: it raised ZeroDivisionError" in printed.err
    with pytest.raises(TrainingError, match="scored no reply, and failed for 6"):
        evaluate(EvalConfig(**task), reward=lambda completions: [math.nan] * len(completions))


def test_a_model_gains_nothing_from_replies_that_make_the_reward_raise(task, tmp_path):
    other = str(make_model(tmp_path / "other", "llama2"))
    calls = tmp_path / "calls"

    def harsh(number):
        """The first model, which takes one call, is right twice. The other is right once."""
        if not calls.exists():
            calls.touch()
            return [1 if n < 2 else -1 for n in number]
        return [{0: 1}[n] for n in number]

    (score,) = evaluate(EvalConfig(**task, compare_with=[other]), reward=harsh)
    (rival,) = score.others
    assert score.rewards["harsh"]["mean"] == pytest.approx(-2 / 6)
    assert rival.score.rewards["harsh"]["mean"] == pytest.approx(-4 / 6)
    assert rival.reward_differences["harsh"]["mean"] == pytest.approx(2 / 6)


def test_the_worst_replies_cannot_control_the_terminal(task, tmp_path, capsys):
    record = {"prompt": chat("how \x1b[2Jhot"), "answer": "很热\x07"}
    file = str(write_jsonl(tmp_path / "odd.jsonl", [record]))
    dispatch(words_for(task | {"data_path": [file]}, "--reward", "exact_match", "--worst", 1))
    out = capsys.readouterr().out
    assert re.search(
        r"odd.jsonl:1: exact_match 0.0000.*\n +how \\x1b\[2Jhot +\| .* \| 很热\\x07", out
    )
    assert "\x1b" not in out and "\x07" not in out


def test_columns_line_up_by_cells_and_keep_both_ends_of_a_long_text():
    assert side_by_side(["很热很热很热", "one two three"], 19) == [
        "很热很热 | one two",
        "很热     | three",
    ]
    lines = side_by_side(["\n".join(map(str, range(100)))], 20)
    assert (lines[0], lines[5], lines[-1], len(lines)) == ("0", "[...]", "99", 12)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"reward": "absent.py:f"}, "no Python file absent.py"),
        ({"num_generations": 4}, "--num-generations concerns .* no reward is given"),
        ({"reward": total_of_ids}, r"evaluate\(config, reward=function\)"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_looked_for(settings, expected):
    with pytest.raises(UserError, match=expected):
        evaluate(EvalConfig(model="./absent", data_path="absent.jsonl", **settings))


def test_a_table_of_questions_and_answers_is_scored(task, tmp_path):
    (table := tmp_path / "quiz.csv").write_text("Quiz\nQuestion;Answer\nhow hot;3\nwhen;5\n")
    config = EvalConfig(
        **task | {"data_path": [table]}, field=["question=prompt"], reward="exact_match", worst=2
    )
    (score,) = evaluate(config)
    shown = [(each["line"], each["prompt"], each["gold"]) for each in score.worst_replies]
    assert shown == [(3, "how hot", "3"), (4, "when", "5")]
