import json
import random
from collections import Counter

import pytest

from pulse_train.cli import dispatch
from pulse_train.data.dataset.account import account, left_out_warning
from pulse_train.data.tokenization import encoder
from pulse_train.errors import UserError
from tests.data.chat_styles import chat_tokenizer
from tests.data.helpers import chat, says
from tests.support.dialogues import dialogue, write_jsonl

#: A line, and the reason for which it is set aside under `--overlong drop`.
LINES = [
    (lambda n: json.dumps(dialogue(("from user", "a"), ("to user", f"b{n}"))), None),
    (lambda n: json.dumps({"text": f"word {n}"}), None),
    (lambda n: json.dumps({"messages": chat("a", f"b{n}", "c", "d " * 200)}), "partly overlong"),
    (lambda n: json.dumps({"text": f"{n} " * 200}), "overlong"),
    (lambda n: json.dumps(dialogue(("from user", "a"))), "no_labels"),
    (lambda n: json.dumps({"text": ""}), "no_labels"),
    (lambda n: json.dumps(dialogue(("nobody", "a"))), "unknown_speaker"),
    (lambda n: '{"text": "a', "bad_json"),
    (lambda n: "", "blank"),
]


@pytest.mark.parametrize("seed", range(12))
def test_every_record_is_accepted_or_set_aside_with_its_place(load, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(encoder, "CHUNK_CHARACTERS", 1500)
    chance, reason_at = random.Random(seed), {}
    # Qwen's template makes a sample of each reply, of which the short one survives.
    template = chance.choice(["pulse", "chat"])
    paths = [tmp_path / f"{n}.jsonl" for n in range(chance.randint(1, 3))]
    for path in paths:
        kinds = LINES[:2] * 3 + chance.choices(LINES, k=chance.randint(0, 60))
        path.write_text("".join(make(n) + "\n" for n, (make, _) in enumerate(kinds)))
        for line, (_, reason) in enumerate(kinds, 1):
            if reason == "partly overlong":
                reason = "overlong" if template == "pulse" else None
            if reason != "blank":
                reason_at[f"{path}:{line}"] = reason
    data = load(
        *paths,
        tokenizer=chat_tokenizer("qwen3"),
        template=template,
        seq_length=120,
        overlong="drop",
        skip_bad_records=True,
        split=chance.choice([None, "6,2,2"]),
        data_workers=chance.choice([1, 2]),
    )
    data.write_account(tmp_path)
    listed = [json.loads(line) for line in (tmp_path / "set_aside.jsonl").read_text().splitlines()]
    found = [(f"{record['file']}:{record['line']}", record["reason"]) for record in listed]
    found += [(sample.origin, None) for corpus in data.corpora().values() for sample in corpus]
    assert sorted(found, key=str) == sorted(reason_at.items(), key=str)
    sets = json.loads((tmp_path / "data.json").read_text())["sets"].values()
    assert sum(facts["records"] for facts in sets) == len(reason_at)
    reasons = sum((Counter(facts["set_aside"]) for facts in sets), Counter())
    assert reasons == Counter(filter(None, reason_at.values()))
    for facts in sets:
        for own in (facts, *facts["sources"].values()):
            assert own["records"] == own["accepted"] + sum(own["set_aside"].values())


def test_the_log_opens_with_the_account(load, tmp_path):
    path = write_jsonl(tmp_path / "d", [{"input_ids": [3, 4, 5]}, {"input_ids": [3]}])
    assert load(path).describe() == [
        "template: pulse",
        "train: 2 records read = 1 accepted + 1 set aside; 1 samples, 3 tokens, 2 supervised",
        f"  set aside, no_labels: 1 (first at {path}:2: the record has nothing to train on)",
    ]
    assert account(load(path).train)["shapes"] == {"pre-encoded": 2}


def test_one_warning_sums_up_what_all_sets_leave_out(load, tmp_path):
    hidden = [{"type": "redacted_thinking"}, {"text": "b"}]
    records = [
        {"input_ids": [5] * 104, "id": 1},
        {"messages": [says("user", "a", mood="x"), says("assistant", hidden)], "id": 2},
        {"prompt": "a", "completion": "b", "label": False},
    ]
    valid = write_jsonl(tmp_path / "v", [{"text": "a b"}, {"text": ""}, records[2]])
    path = write_jsonl(tmp_path / "d", records)
    data = load(path, valid_data_path=[valid], seq_length=100, overlong="truncate")
    assert left_out_warning(data.corpora().values()) == [
        "WARNING: Some of the data is left out: records set aside: 3 (rejected_label 2, "
        "no_labels 1); labels cut by --overlong: 3; fields not read: 'id', 'mood'; reasoning that "
        "the service encrypted: 1."
    ]


def test_the_warning_is_short_and_only_for_a_loss(load, tmp_path):
    wide = write_jsonl(tmp_path / "wide", [{"text": "a b", **{f"\x1b{n}": n for n in range(50)}}])
    (line,) = left_out_warning([load(wide).train])
    assert line.endswith("'\\x1b3', and 46 more.") and line.isprintable()
    whole = write_jsonl(tmp_path / "whole", [{"text": "a " * 50}, {"prompt": 1, "completion": "b"}])
    assert left_out_warning([load(whole, seq_length=20).train]) == []


@pytest.mark.parametrize(
    "command", ["train --train-iters 1 --save out", "eval", "data prepare --output out"]
)
def test_a_command_warns_once_on_stderr(tiny, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    records = [{"prompt": "a", "completion": "b", "label": good, "id": 1} for good in (True, False)]
    write_jsonl(tmp_path / "d", records)
    dispatch([*command.split(), "--model", tiny["model"], "--data-path", "d"])
    printed = capsys.readouterr()
    assert [line for line in printed.err.splitlines() if "left out" in line] == [
        "WARNING: Some of the data is left out: records set aside: 1 (rejected_label 1); fields "
        "not read: 'id'."
    ]
    assert "WARNING" not in printed.out


def test_data_with_nothing_to_train_on_is_refused_with_its_account(load, tmp_path):
    silent = write_jsonl(tmp_path / "silent", [dialogue(("from user", "a"))])
    good = write_jsonl(tmp_path / "good", [{"text": "a b"}])
    for paths in ([silent], [1, good, 1, silent]):
        with pytest.raises(UserError, match=r"(?s)Nothing to train on in \S*silent.*no_labels: 1"):
            load(*paths)
    with pytest.raises(UserError, match="Nothing to score"):
        load(good, valid_data_path=[silent])
    with pytest.raises(UserError, match="--data-path is required"):
        load()
