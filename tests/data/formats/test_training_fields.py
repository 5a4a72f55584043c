"""Fields that change what should be trained are obeyed, or set their record aside."""

import json

import pytest

from pulse_train.config.data import RecordOptions
from pulse_train.data.dataset.account import account
from pulse_train.data.dataset.packing_map import packing_map
from pulse_train.data.formats.detection import RecordParser
from pulse_train.errors import UserError
from tests.data.helpers import chat, samples_of, says, tool_chat, trained_texts
from tests.support.dialogues import dialogue, random_dialogues, write_jsonl
from tests.support.tokenizers import make_tokenizer

PAIR = {"prompt": "a", "completion": "b"}


@pytest.fixture
def read(load, tmp_path):
    return lambda *records, **options: load(write_jsonl(tmp_path / "d", records), **options).train


@pytest.mark.parametrize(
    ("key", "on", "off"),
    [
        ("weight", 1, "0"),
        ("loss", True, False),
        ("loss_weight", 1.0, 0.0),
        ("loss_scale", 1, 0),
        ("loss_mask", 1, 0),
        ("train", "true", "False"),
        ("training", True, False),
        ("trainable", None, False),
        ("masked", False, True),
    ],
)
def test_a_message_whose_loss_is_off_is_only_context(read, tokenizer, key, on, off):
    said = [("from user", "a", off), ("to user", "no", off), ("to user", "yes", on)]
    corpus = read(
        {"messages": [says(who, text, **{key: state}) for who, text, state in said]},
        {"messages": [says(who, [{"text": text, key: state}]) for who, text, state in said]},
        {"digs": [{"speaker": who, "text": text, key: state} for who, text, state in said]},
    )
    assert [trained_texts(sample, tokenizer) for sample in corpus] == [["Helper: yes</s>"]] * 3
    assert account(corpus)["notes"] == {}


def test_a_switch_also_covers_the_messages_reasoning_and_calls(read, tokenizer):
    corpus = read({"messages": tool_chat(reasoning="Look.", loss=False)})
    assert trained_texts(corpus[0], tokenizer) == ["Helper: It is.</s>"]


CALL = {"name": "f", "arguments": {}}


def test_a_switch_on_a_call_is_obeyed_or_refused(read, tokenizer):
    def record(text):
        calling = says("assistant", text, tool_calls=[CALL | {"loss": False}])
        return {"messages": [says("user", "a"), calling, says("tool", "b"), says("assistant", "c")]}

    assert trained_texts(read(record(""))[0], tokenizer) == ["Helper: c</s>"]
    with pytest.raises(UserError, match="only a part of the message"):
        read(record("Wait."))


@pytest.mark.parametrize(
    ("reply", "unread"),
    [
        ({"content": "b", "text": "other"}, "'text'"),
        ({"content": "b", "reasoning_content": "c", "thinking": "other"}, "'thinking'"),
        ({"tool_calls": [CALL], "function_call": CALL | {"name": "g"}}, "'function_call'"),
        ({"parts": [{"functionCall": CALL, "text": "other"}]}, "'text'"),
        ({"content": "b", "text": "b", "reasoning": "c", "thinking": "c"}, None),
        ({"tool_calls": [CALL], "function_call": CALL}, None),
    ],
)
def test_a_second_field_for_the_same_thing_is_counted_if_it_differs(read, reply, unread):
    notes = account(read({"messages": [says("user", "a"), {"role": "assistant"} | reply]}))["notes"]
    assert [note.split()[4].rstrip(",") for note in notes] == [unread] * bool(unread)


def test_a_weight_on_the_users_message_is_counted_where_that_is_trained(read):
    record = {"messages": [says("user", "a", weight=3), says("assistant", "b")]}
    (note,) = account(read(record, train_on="all"))["notes"]
    assert note.startswith("left out: weights")


def test_a_switch_that_asks_to_train_the_user_is_counted(read):
    record = {"messages": [says("user", "a", train=True), says("assistant", "b")]}
    (note,) = account(read(record))["notes"]
    assert note.startswith("left out: loss switches")
    assert account(read(record, train_on="all"))["notes"] == {}


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        *((PAIR | {"label": no}, "rejected_label") for no in (False, "FALSE", 0, "rejected")),
        ({"instruction": "a", "output": "b", "kto_tag": False}, "rejected_label"),
        (PAIR | {"label": "bad"}, "rejected_label"),
        *((PAIR | {key: False}, "no_labels") for key in ("weight", "loss", "train")),
        *((PAIR | {key: ["x"]}, "has_media") for key in ("images", "audios", "videos")),
        *((PAIR | {key: "x"}, "has_media") for key in ("Image", "audio_path", "image_1")),
        ({"messages": [says("user", "a", images=["x"]), says("assistant", "b")]}, "has_media"),
        ({"messages": [says("tool", [{"type": "image", "source": {}}])]}, "has_media"),
        ({"text": "<image> A door.", "images": ["x"]}, "has_media"),
        ({"input_ids": [3, 4], "pixel_values": [[0.5]]}, "has_media"),
    ],
)
@pytest.mark.parametrize("rendered", [False, True])
def test_a_record_that_must_not_be_trained_is_set_aside_without_a_flag(
    read, record, reason, rendered
):
    facts = account(read(PAIR, record, parse_special_tokens=rendered))
    assert (facts["samples"], facts["set_aside"]) == (1, {reason: 1})


@pytest.mark.parametrize(
    "record",
    [
        *(PAIR | {"label": value} for value in (True, 1, 2, "negative", None, "")),
        *(PAIR | {"images": empty} for empty in ([], "[]", None, [None], "")),
        PAIR | {"image_id": "7", "audio": False},
        {"text": "a b", "label": 0},
        {"text": "a b", "image_url": "door.png", "replies": 3},
        {"input_ids": [3, 4], "label": 0},
        {"messages": [says("user", "a", id=1), says("assistant", "b", id=2, parent_id=1)]},
    ],
)
def test_a_harmless_field_with_such_a_name_changes_nothing(read, record):
    plain = {key: record[key] for key in record.keys() & {*PAIR, "text", "input_ids", "messages"}}
    first, second = samples_of(read(record, plain))
    assert first == second


def test_a_field_that_the_user_calls_unused_has_no_effect(read):
    messages = [says("user", "a"), says("assistant", "b", loss=2.5)]
    corpus = read(
        PAIR,
        {"messages": messages, "label": 0, "image": "x"},
        field=["label=unused", "image=unused", "loss=unused"],
    )
    first, second = samples_of(corpus)
    assert first == second and account(corpus)["notes"] == {}


def test_the_names_of_such_fields_can_still_be_the_users_own(read):
    expected = samples_of(read(PAIR))
    for fields in (
        ["contents=prompt", "label=completion"],
        ["prompt=contents", "completion=label"],
    ):
        assert samples_of(read({"contents": "a", "label": "b"}, field=fields)) == expected


def test_packing_map_sets_a_bad_reply_aside():
    function = packing_map(make_tokenizer(), 400)
    function({"prompt": ["a", "a"], "completion": ["b", "c"], "label": [True, False]})
    assert (function.counts["accepted"], function.counts["rejected_label"]) == (1, 1)


NODE = {"message_id": "1", "parent_id": None, "role": "prompter", "text": "a"}
ANSWERS = [says("assistant", text, id=text, parent_id="a") for text in "bc"]


@pytest.mark.parametrize(
    "record",
    [
        NODE,
        {"message_tree_id": "1", "prompt": NODE | {"replies": []}},
        {"messages": [says("user", "a", replies=ANSWERS)]},
        {"messages": [says("user", "a", id="a"), *ANSWERS]},
    ],
)
def test_a_tree_of_replies_is_refused_with_the_remedy(read, record):
    with pytest.raises(UserError, match=r'd:1: .*tree of replies.*one record with "messages"'):
        read(record)


def test_a_thread_of_openassistants_is_a_dialogue(read):
    thread = {
        "thread": [NODE, {"message_id": "2", "parent_id": "1", "role": "assistant", "text": "b"}]
    }
    first, second = samples_of(read(thread, PAIR, field=["thread=messages"]))
    assert first == second


@pytest.mark.parametrize(
    "call",
    [
        {"name": "weather", "args": '{"city": "北京"}'},
        {"name": "weather", "input": {"city": "北京"}, "arguments": None},
        {"function": {"name": "weather"}, "arguments": {"city": "北京"}},
        {"name": "weather", "arguments": json.dumps(json.dumps(json.dumps({"city": "北京"})))},
    ],
)
def test_a_calls_arguments_are_found_and_decoded(read, call):
    messages = tool_chat()
    messages[2] = says("assistant", None, tool_calls=[], function_call=call)
    first, second = samples_of(read({"messages": messages}, {"messages": tool_chat()}))
    assert first == second


@pytest.mark.parametrize(
    "packing",
    [
        {"seq_lengths": [3, 2, 1], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"position_ids": [0, 1, 2, 0, 1, 0]},
        {"attention_mask": [1, 1, 1, 2, 2, 0]},
    ],
)
def test_each_part_of_a_packed_row_is_a_sample(read, packing):
    row = {"input_ids": [3, 4, 5, 6, 7, 0], "labels": [-100, -100, 5, 6, 7, -100], **packing}
    assert samples_of(read(row)) == [([3, 4, 5], [0, 0, 1]), ([6, 7], [0, 1])]


def test_the_rows_of_packing_map_give_their_samples_back(read):
    records = random_dialogues(12)
    rows = packing_map(make_tokenizer(), 400)({k: [r[k] for r in records] for k in dialogue()})
    packed = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
    assert len(packed) < 12
    assert sorted(samples_of(read(*packed))) == sorted(samples_of(read(*records)))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, None),
        ({"chat_template_kwargs": {"effort": "low", "other": None}}, {"effort": "low"}),
        ({"chat_template_kwargs": '{"enable_thinking": true}'}, {"enable_thinking": True}),
        ({"enable_thinking": "False"}, {"enable_thinking": False}),
        (
            {"chat_template_kwargs": {"effort": "low"}, "enable_thinking": False},
            {"effort": "low", "enable_thinking": False},
        ),
    ],
)
@pytest.mark.parametrize("record", [PAIR, {"messages": chat("a", "b")}])
def test_a_record_can_give_arguments_to_the_template(tokenizer, record, fields, expected):
    parser = RecordParser(RecordOptions(), tokenizer)
    assert parser.parse(record | fields)[1].template_arguments == expected
    assert not parser.fields.notes
