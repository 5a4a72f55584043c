import random

import numpy as np
import pytest

from pulse_train.data.dataset.account import account, set_aside
from pulse_train.data.dataset.overlong import cut
from pulse_train.data.templates.base import EXCHANGE, TRAINED
from tests.data.helpers import label_ids, samples_of, text_of
from tests.support.dialogues import dialogue, random_dialogues, write_jsonl


def test_split_trains_every_label_exactly_once_whatever_the_flags():
    chance = random.Random(0)
    for _ in range(3000):
        length, limit = chance.randint(2, 40), chance.randint(2, 20)
        flags = [
            TRAINED * (chance.random() < 0.5) | EXCHANGE * (chance.random() < 0.15)
            for _ in range(length)
        ]
        seen = []
        bos = np.array([True] + [chance.random() < 0.1 for _ in flags[1:]])
        bos = bos if chance.random() < 0.5 else None
        for head_start, head_stop, start, stop, adds_bos, labels in cut(
            np.array(flags, np.uint8), limit, "split", bos
        )[0]:
            places = [*range(head_start, head_stop), *range(start, stop)]
            own = [at for at in places[1:] if at >= start and flags[at] & TRAINED]
            assert adds_bos + len(places) <= limit and len(own) == labels > 0
            assert adds_bos == (bos is not None and limit > 2 and not bos[places[0]])
            seen += own
        assert seen == [at for at in range(1, length) if flags[at] & TRAINED]


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
@pytest.mark.parametrize("seq_length", [1, 7, 30, 60])
def test_split_data_has_the_labels_of_the_whole_data(load, tmp_path, seq_length, train_on):
    path = write_jsonl(tmp_path / "d", [*random_dialogues(40), {"text": "the word " * 50}])
    pieces = load(path, seq_length=seq_length, train_on=train_on, overlong="split").train
    assert label_ids(pieces) == label_ids(load(path, train_on=train_on).train)
    assert pieces.lengths.tolist() == [len(sample.ids) for sample in pieces]
    assert pieces.labels.tolist() == [sample.trained.sum() for sample in pieces]
    assert pieces.lengths.max() == seq_length + 1 and pieces.labels.min() > 0


def test_a_conversation_is_cut_between_exchanges_and_repeats_its_instruction(
    load, tmp_path, tokenizer
):
    turns = [("from user", "a"), ("to terminal", "b"), ("from terminal", "c"), ("to user", "d")]
    path = write_jsonl(
        tmp_path / "d", [dialogue(*turns * 3, ("from user", "e " * 9), instruction="x")]
    )
    exchange = "Instructions: x</s>User: a</s>Command: b</s>Terminal: c</s>Helper: d</s>"
    corpus = load(path, seq_length=len(tokenizer.pretrained(exchange)["input_ids"]) + 5).train
    assert [text_of(ids, tokenizer) for ids, _ in samples_of(corpus)] == [exchange] * 3
    assert account(corpus)["overlong"] == {"split": 1, "pieces_without_labels": 1}


def test_by_default_no_reply_is_trained_without_its_question(load, tmp_path, tokenizer):
    short, long = [("from user", "a"), ("to user", "b")], "word " * 60
    records = [
        dialogue(*short, ("from user", "c"), ("to user", long), *short, instruction="x"),
        dialogue(("from user", long), ("to user", "d"), instruction="x"),
    ]
    path = write_jsonl(tmp_path / "d", records)
    corpus, whole = load(path, seq_length=60).train, load(path).train
    first, cut_off, last = (text_of(ids, tokenizer) for ids, _ in samples_of(corpus))
    assert first == last == "Instructions: x</s>User: a</s>Helper: b</s>"
    assert cut_off.startswith("Instructions: x</s>User: c</s>Helper: word word")
    assert not cut_off.endswith("</s>")
    assert [(r["line"], r["reason"]) for r in set_aside(corpus)] == [(2, "overlong")]
    counts = account(corpus)["overlong"]
    assert counts["labels_cut"] == whole.labels.sum() - corpus.labels.sum() > 0
    assert (counts["split"], counts["truncated"], counts["dropped"]) == (1, 1, 1)


def test_by_default_a_pre_encoded_reply_keeps_its_prompt(load, tmp_path):
    ids = list(range(3, 11))
    path = write_jsonl(tmp_path / "d", [{"input_ids": ids, "labels": [-100] * 2 + ids[2:]}])
    corpus = load(path, seq_length=3).train
    assert [ids for ids, _ in samples_of(corpus)] == [[3, 4, 5, 6]]
    assert account(corpus)["overlong"] == {"truncated": 1, "tokens_cut": 4, "labels_cut": 4}


def test_windows_overlap_by_one_token(load, tmp_path):
    corpus = load(
        write_jsonl(tmp_path / "d", [{"input_ids": list(range(3, 11))}]), seq_length=3
    ).train
    assert [ids for ids, _ in samples_of(corpus)] == [[3, 4, 5, 6], [6, 7, 8, 9], [9, 10]]


@pytest.fixture
def three(tmp_path):
    late = {"input_ids": [3] * 6, "labels": [-100] * 5 + [3]}
    return write_jsonl(tmp_path / "d", [{"input_ids": [4] * 4}, {"input_ids": [5] * 7}, late])


def test_truncate_counts_what_it_cuts(load, three):
    corpus = load(three, seq_length=3, overlong="truncate").train
    assert [ids for ids, _ in samples_of(corpus)] == [[4] * 4, [5] * 4]
    counts = {"truncated": 1, "dropped": 1, "tokens_cut": 3 + 6, "labels_cut": 3 + 1}
    assert account(corpus)["overlong"] == counts
    assert [(r["line"], r["reason"]) for r in set_aside(corpus)] == [(3, "overlong")]


def test_drop_sets_aside_what_does_not_fit(load, three):
    corpus = load(three, seq_length=3, overlong="drop").train
    assert [ids for ids, _ in samples_of(corpus)] == [[4] * 4]
    assert [(r["line"], r["reason"]) for r in set_aside(corpus)] == [
        (2, "overlong"),
        (3, "overlong"),
    ]
