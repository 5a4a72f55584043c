"""`pulse-train generate`: its lines, its resume, its refusals and rejection sampling."""

import fcntl
import json
import os
import re
import signal
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from pulse_train import TrainConfig, UserError, train
from pulse_train.cli import dispatch
from pulse_train.errors import TrainingError
from pulse_train.evaluation import generate as generating
from pulse_train.evaluation.output_file import OutputFile, progress_file
from tests.data.helpers import chat
from tests.support.dialogues import write_jsonl
from tests.support.models import make_model, reference_model
from tests.support.ranks import on_ranks
from tests.support.runs import flags
from tests.support.tokenizers import WORDS

RECORDS = [{"prompt": f"{word} time", "id": number} for number, word in enumerate(WORDS[:7])]
#: Every other token ends a reply, so that a random model's replies are short and uneven.
HALF_OF_THE_TOKENS = list(range(3, 371, 2))
REWARDS = '''
def length(completion_ids, id, **_):
    """Longer is better. No reply to prompt 0 is good, and those to prompt 1 tie."""
    return [n if n < 2 else len(ids) for ids, n in zip(completion_ids, id)]

def broken(**_):
    raise ValueError("no")
'''


@pytest.fixture
def settings(tiny, tmp_path, monkeypatch):
    """Three rounds, of three prompts, three and one."""
    monkeypatch.setitem(generating._ROUND_REPLIES, "cpu", 6)
    return {
        "model": tiny["model"],
        "data_path": write_jsonl(tmp_path / "prompts.jsonl", RECORDS),
        "output": tmp_path / "out.jsonl",
        "num_generations": 2,
        "max_completion_length": 5,
    }


def generate(settings, **changes):
    dispatch(["generate", *flags(settings | changes)])
    return Path((settings | changes)["output"]).read_bytes()


def parsed(content):
    return [json.loads(line) for line in content.decode().splitlines()]


def test_greedy_lines_keep_their_records_and_have_the_tokens_of_transformers(settings, capsys):
    settings["data_path"].write_text(
        '{"text": "what time", "price": 1.10, "finish_reason": "mine"}\n'
        + json.dumps({"prompt": "the word " * 40})
        + '\n{"prompt": "how hot", "completion": "very"}\n'
    )
    content = generate(settings, temperature=0, num_generations=1, seq_length=40)
    text, question = parsed(content)
    tokenizer = AutoTokenizer.from_pretrained(settings["model"])
    inputs = tokenizer("what time", return_tensors="pt")
    wanted = reference_model(settings["model"]).generate(**inputs, max_new_tokens=5)[0, -5:]
    assert text == {
        "text": "what time",
        "price": 1.1,
        "previous_finish_reason": "mine",
        "completion": tokenizer.decode(wanted),
        "completion_ids": wanted.tolist(),
        "finish_reason": "length",
    }
    assert b'"price": 1.10' in content
    assert (question["prompt"], question["gold_completion"]) == ("how hot", "very")
    messages = capsys.readouterr().err
    assert "3 records read = 2 prompts + 1 set aside" in messages
    assert "prompts.jsonl:2: the prompt has" in messages


def test_replies_depend_on_the_seed_and_not_on_the_order(settings, tmp_path):
    lines = parsed(generate(settings))
    assert [line["id"] for line in lines] == sorted([*range(7)] * 2)
    backwards = write_jsonl(tmp_path / "backwards.jsonl", RECORDS[::-1])
    others = parsed(generate(settings, data_path=backwards, output=tmp_path / "b.jsonl"))
    assert sorted(others, key=lambda line: line["id"]) == lines
    assert parsed(generate(settings, seed=1, output=tmp_path / "c.jsonl")) != lines


def _generate_on_rank(settings, killed_in_write=None):
    generating._ROUND_REPLIES["cpu"] = 6
    write, calls = OutputFile.write, []

    def dying_write(output, content):
        calls.append(content)
        if len(calls) == killed_in_write:
            write(output, content[:30])
            os.kill(os.getpid(), signal.SIGKILL)
        write(output, content)

    OutputFile.write = dying_write
    dispatch(["generate", *flags(settings)])


def test_a_resume_after_a_kill_in_the_middle_of_a_line_ends_in_the_same_bytes(
    settings, tmp_path, capsys
):
    wanted = generate(settings, output=tmp_path / "unbroken.jsonl")
    with pytest.raises(EOFError):
        on_ranks(1, _generate_on_rank, settings, 5)
    assert settings["output"].read_bytes().count(b"\n") == 8
    with progress_file(settings["output"]).open("ab") as file:
        file.write(b'{"prompts": 6, "by')
    assert generate(settings) == wanted
    assert "after 3 prompts" in capsys.readouterr().err
    assert generate(settings) == wanted
    assert "complete already" in capsys.readouterr().err
    settings["output"].write_bytes(wanted[: len(wanted) // 2])
    assert generate(settings) == wanted


@pytest.mark.parametrize("tp", [1, 2])
def test_two_ranks_write_the_file_of_one(settings, tmp_path, tp):
    on_ranks(2, _generate_on_rank, settings | {"tp": tp})
    assert settings["output"].read_bytes() == generate(settings, output=tmp_path / "one.jsonl")


def test_a_file_of_other_flags_data_or_weights_is_left_as_it_is(settings, tmp_path):
    content = generate(settings)
    others = {
        "--seed": {"seed": 1},
        "--top-p": {"top_p": 0.5},
        "the prompts": {"data_path": write_jsonl(tmp_path / "other.jsonl", RECORDS[1:])},
        "the model": {"model": make_model(tmp_path / "other", intermediate_size=32)},
    }
    for cause, changes in others.items():
        with pytest.raises(UserError, match=f"These differ: {cause}\\. .*another --output"):
            generate(settings, **changes)
    assert settings["output"].read_bytes() == content


def test_a_file_that_was_edited_is_in_use_or_is_not_ours_is_left_as_it_is(settings):
    content, output = generate(settings), settings["output"]
    first, *rest = content.splitlines(keepends=True)
    for edited in (content + b"{}\n", b"".join(rest), first + rest[-1]):
        output.write_bytes(edited)
        with pytest.raises(UserError, match="has been changed"):
            generate(settings)
        assert output.read_bytes() == edited
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(UserError, match="being written by another"):
            generate(settings)
    progress = progress_file(output)
    progress.write_text(progress.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UserError, match="newer pulse-train"):
        generate(settings)
    progress.unlink()
    for path in (output, settings["data_path"]):
        with pytest.raises(UserError, match="exists, and has no intact"):
            generate(settings, output=path)
    assert output.read_bytes() == edited


def test_a_bad_record_is_named_before_anything_is_written(settings):
    write_jsonl(settings["data_path"], [*RECORDS, {"ask": "a"}])
    with pytest.raises(UserError, match=r"prompts\.jsonl:8: .*--skip-bad-records"):
        generate(settings)
    assert not settings["output"].exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keep": "best"}, "Add --reward"),
        ({"keep": "pairs", "reward": "exact_match", "num_generations": 1}, "--num-generations 2"),
        ({"min_reward": 1}, "Add --reward and --keep"),
        ({"stop_token_ids": 9999}, "ids from 0 to 370"),
        ({"output": "out.parquet"}, "plain JSON Lines"),
    ],
)
def test_flags_that_cannot_work_are_refused(settings, changes, message):
    with pytest.raises(UserError, match=message):
        generate(settings, **changes)


@pytest.fixture
def rewarded(settings, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return settings | {
        "reward": f"{tmp_path}/rewards.py:length",
        "num_generations": 24,
        "max_completion_length": 3,
        "stop_token_ids": HALF_OF_THE_TOKENS,
    }


def test_the_best_replies_and_pairs_are_kept_and_train_reads_them(rewarded, tmp_path, capsys):
    usable = {number: [] for number in range(7)}
    everything = parsed(generate(rewarded))
    for line in everything:
        text = line["completion"]
        if line["finish_reason"] == "stop" and text.strip() and "<" not in text:
            usable[line["id"]].append((line["reward"], text))
    cut_off = sum(line["finish_reason"] == "length" for line in everything)
    capsys.readouterr()

    def reply(choose, number):
        return chat("", choose(usable[number], key=lambda each: each[0])[1])[1:]

    prompts = [chat(record["prompt"]) for record in RECORDS]
    best = parsed(generate(rewarded, keep="best", output=tmp_path / "sft.jsonl"))
    assert best == [{"prompt": prompts[n], "completion": reply(max, n)} for n in range(1, 7)]
    assert "7 prompts = 6 kept + 1 with no good reply" in capsys.readouterr().out
    pairs = parsed(generate(rewarded, keep="pairs", output=tmp_path / "dpo.jsonl"))
    assert pairs == [
        {"prompt": prompts[n], "chosen": reply(max, n), "rejected": reply(min, n)}
        for n in range(2, 7)
    ]
    said = capsys.readouterr().out
    assert "5 kept + 1 with no good reply + 1 whose usable replies all tie" in said
    assert cut_off and f"{cut_off} cut off" in said

    for objective, count in (("sft", 6), ("dpo", 5)):
        data, run = [tmp_path / f"{objective}.jsonl"], tmp_path / objective
        common = {"model": rewarded["model"], "train_iters": 1, "seq_length": 64}
        train(TrainConfig(**common, data_path=data, objective=objective, save=run))
        assert f"{count} records read = {count} accepted" in capsys.readouterr().out


def test_finished_keeps_each_good_reply_and_counts_the_others(rewarded, tmp_path, capsys):
    usable = [
        line
        for line in parsed(generate(rewarded))
        if line["finish_reason"] == "stop"
        and line["completion"].strip()
        and not re.search("<.+>", line["completion"])
    ]

    def records(lines):
        dialogues = [chat(line["prompt"], line["completion"]) for line in lines]
        return [{"prompt": each[:1], "completion": each[1:]} for each in dialogues]

    def kept(name, settings=rewarded, **changes):
        return parsed(generate(settings, keep="finished", output=tmp_path / name, **changes))

    unrewarded = {key: value for key, value in rewarded.items() if key != "reward"}
    assert kept("all.jsonl", unrewarded) == records(usable)
    assert kept("positive.jsonl") == records(line for line in usable if line["reward"] > 0)
    capsys.readouterr()
    longest = [line for line in usable if line["reward"] == 3]
    assert longest and any(line["reward"] == 2 for line in usable)
    assert kept("longest.jsonl", min_reward=3) == records(longest)
    assert f"{len(usable) - len(longest)} with too low a reward" in capsys.readouterr().out
    best = parsed(generate(rewarded, keep="best", min_reward=0, output=tmp_path / "best.jsonl"))
    assert len(best) == 7 and best[0] == records(usable)[0]


def test_a_reward_that_always_fails_leaves_a_file_that_its_repair_can_fill(rewarded):
    rewarded |= {"num_generations": 2}
    with pytest.raises((UserError, TrainingError), match="scored no reply"):
        generate(rewarded, reward=rewarded["reward"].replace(":length", ":broken"))
    assert len(parsed(generate(rewarded))) == 14


def test_a_run_an_unfinished_adapter_and_its_checkpoint_are_models(settings, tiny, tmp_path):
    run = tmp_path / "run"
    train(TrainConfig(**tiny, save=run, lora_rank=2, exit_interval=2))
    of_run = generate(settings, model=run, output=tmp_path / "run.jsonl")
    assert of_run != generate(settings)
    dispatch(["export", str(run), "--adapter-only", "--output", str(tmp_path / "adapter")])
    for number, model in enumerate([tmp_path / "adapter", run / "checkpoints/iter_0000002"]):
        assert generate(settings, model=model, output=tmp_path / f"{number}.jsonl") == of_run
    train(TrainConfig(**tiny, save=run, lora_rank=2))
    with pytest.raises(UserError, match="These differ: the model"):
        generate(settings, model=run, output=tmp_path / "run.jsonl")


def test_a_reward_need_not_suit_a_record_in_every_round(settings):
    prose = [record | {"answer": "some words"} for record in RECORDS]
    write_jsonl(settings["data_path"], prose)
    with pytest.raises(UserError, match="applies to no record of --data-path"):
        generate(settings, reward="json_match")
    prose[4]["answer"] = "[1]"
    write_jsonl(settings["data_path"], prose)
    rewards = [line["reward"] for line in parsed(generate(settings, reward="json_match"))]
    assert rewards == [None] * 8 + [0, 0] + [None] * 4


def test_a_round_in_which_the_judge_is_down_is_repeated_by_a_resume(settings, tmp_path):
    (tmp_path / "judge.py").write_text(
        "import os\n"
        "def judge(id, **_):\n"
        "    assert max(id) < 3 or not os.path.exists(__file__ + '.down')\n"
        "    return id\n"
    )
    settings["reward"] = f"{tmp_path}/judge.py:judge"
    (tmp_path / "judge.py.down").touch()
    with pytest.raises(TrainingError, match="scored no reply, and failed for 6"):
        generate(settings)
    assert len(parsed(settings["output"].read_bytes())) == 6
    (tmp_path / "judge.py.down").unlink()
    assert [line["reward"] for line in parsed(generate(settings))] == sorted([*range(7)] * 2)
