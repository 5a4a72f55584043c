import pickle

import pytest

from pulse_train.data.dataset.packing_map import packing_map
from pulse_train.errors import UserError
from tests.support.dialogues import dialogue, random_dialogues, write_jsonl
from tests.support.tokenizers import make_tokenizer


def columns(records):
    return {key: [record[key] for record in records] for key in records[0]}


def test_a_row_holds_its_samples_with_unshifted_labels_and_their_own_positions():
    tokenizer = make_tokenizer()
    context, reply = (
        tokenizer(t)["input_ids"] for t in ("Instructions: a</s>User: b</s>", "Helper: c</s>")
    )
    record = {"instruction": "a", "digs": {"speaker": ["from user", "to user"], "text": ["b", "c"]}}
    length = len(context + reply)
    rows = packing_map(tokenizer, 2 * length - 1)(columns([record] * 3))
    assert rows == {
        "input_ids": [(context + reply) * n for n in (2, 1)],
        "labels": [([-100] * len(context) + reply) * n for n in (2, 1)],
        "position_ids": [list(range(length)) * n for n in (2, 1)],
    }


@pytest.mark.parametrize("streaming", [False, True])
def test_under_datasets_it_gives_the_samples_that_training_has(load, tmp_path, streaming):
    import datasets

    records = [*random_dialogues(60), dialogue(("Pretrain", "the word " * 60))]
    dataset = datasets.Dataset.from_list(records)
    dataset = dataset.to_iterable_dataset() if streaming else dataset
    function = pickle.loads(pickle.dumps(packing_map(make_tokenizer(), 40)))
    found = []
    for row in dataset.map(
        function, batched=True, batch_size=25, remove_columns=["instruction", "digs"]
    ):
        assert len(row["input_ids"]) <= 41
        for id, label, position in zip(
            *(row[k] for k in ("input_ids", "labels", "position_ids")), strict=True
        ):
            found += [[]] * (position == 0)
            found[-1].append((id, label))
    expected = [
        [
            (id, id if trained else -100)
            for id, trained in zip(s.ids.tolist(), s.trained, strict=True)
        ]
        for s in load(write_jsonl(tmp_path / "d", records), seq_length=40).train
    ]
    assert sorted(found) == sorted(expected)


def test_nothing_is_left_out_unseen(caplog):
    turns = [("to user", "a"), ("narrator", "a"), ("from user", "a"), ("to user", "a " * 99)]
    batch = columns([dialogue(turn) for turn in turns])
    with pytest.raises(
        UserError, match=r"Record 2: turn 1: unknown speaker 'narrator'.*skip_bad_records"
    ):
        packing_map(make_tokenizer(), 40)(batch)
    function = packing_map(make_tokenizer(), 40, overlong="drop", skip_bad_records=True)
    assert len(function(batch)["input_ids"]) == 1
    assert (function.counts["records"], function.counts["accepted"]) == (4, 1)
    for reason in ("unknown_speaker", "no_labels", "overlong"):
        assert function.counts[reason] == 1 and f"{reason}: 1" in caplog.text
    assert function({"instruction": [], "digs": []})["input_ids"] == []
