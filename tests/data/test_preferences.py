"""Preference data and weights, from records to examples."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from pulse_train import TrainConfig, UserError
from pulse_train.cli import dispatch
from pulse_train.data.batching.micro_batcher import MicroBatcher
from pulse_train.data.dataset.account import account
from pulse_train.data.dataset.preference_example import is_rejected
from pulse_train.data.dataset.sampler import DataPosition, StepSampler
from tests.data.chat_styles import chat_tokenizer
from tests.data.helpers import TOOLS, chat, samples_of, says, text_of, tool_chat, trained_texts
from tests.support.dialogues import write_jsonl
from tests.support.preferences import random_pairs

REAL = Path(__file__).parents[3] / "shared" / "data"
ASKED = chat("Hi", "Hello", "Is it hot?")
YES, NO = says("assistant", "It is."), says("assistant", "No idea.")
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Is it hot?\n\nAssistant:"
HISTORY = {"history": [["Hi", "Hello"]], "chosen": "It is.", "rejected": "No idea."}


def share_gpt(message):
    return {"from": {"user": "human"}.get(message["role"], "gpt"), "value": message["content"]}


SHAPES = {
    "messages": {"prompt": ASKED, "chosen": [YES], "rejected": [NO]},
    "texts": HISTORY | {"prompt": "Is it hot?"},
    "question": HISTORY | {"question": "Is it hot?"},
    "Alpaca": HISTORY | {"instruction": "Is it hot?", "input": ""},
    "whole dialogues": {"chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
    "with a prompt too": {"prompt": "Hi", "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
    "a table's cells": {
        "prompt": json.dumps(ASKED),
        "chosen": json.dumps([YES]),
        "rejected": json.dumps(NO),
    },
    "a table's dialogues": {
        "prompt": "Hi",
        "chosen": json.dumps([*ASKED, YES]),
        "rejected": json.dumps([*ASKED, NO]),
    },
    "ShareGPT": {
        "conversations": list(map(share_gpt, ASKED)),
        "chosen": share_gpt(YES),
        "rejected": share_gpt(NO),
    },
    "HH": {"chosen": f"{HH} It is.", "rejected": f"{HH} No idea."},
    "HH with a prompt": {"prompt": HH, "chosen": " It is.", "rejected": " No idea."},
    "OpenAI": {
        "input": {"messages": ASKED, "tools": [], "parallel_tool_calls": True},
        "preferred_output": [YES],
        "non_preferred_output": [NO],
    },
    "LLaMA-Factory v1": {"chosen_messages": [*ASKED, YES], "rejected_messages": [*ASKED, NO]},
}


@pytest.fixture
def read(load, tmp_path):
    def run(*records, objective="dpo", **options):
        return load(
            write_jsonl(tmp_path / "d.jsonl", records), objective=objective, **options
        ).train

    return run


@pytest.fixture(scope="module", params=["pulse", "qwen3"])
def either(request, tokenizer):
    return tokenizer if request.param == "pulse" else chat_tokenizer(request.param)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_side_has_the_tokens_of_its_dialogue_and_labels_on_its_reply(read, either, shape):
    dialogues = [{"messages": [*ASKED, reply]} for reply in (YES, NO)]
    expected = read(*dialogues, objective="sft", train_on="last", tokenizer=either)
    corpus = read(SHAPES[shape], tokenizer=either)
    assert samples_of(corpus) == samples_of(expected)
    assert [is_rejected(sample) for sample in corpus.example(0).samples] == [False, True]
    assert account(corpus)["notes"] == account(expected)["notes"]


def test_a_side_may_have_reasoning_calls_and_several_turns(read, either):
    system, user, *steps = tool_chat(reasoning_content="Look it up.")
    longer = [*steps, says("user", "Sure?"), says("assistant", "Yes.")]
    whole = {"chosen": [system, user, *longer], "rejected": [system, user, NO], "tools": TOOLS}
    dialogues = [{"messages": whole[side], "tools": TOOLS} for side in ("chosen", "rejected")]
    expected = samples_of(read(*dialogues, objective="sft", tokenizer=either))
    split = {"prompt": [system, user], "chosen": longer, "rejected": [NO], "tools": TOOLS}
    for record in (whole, split):
        corpus = read(record, tokenizer=either)
        assert samples_of(corpus) == expected
        *chosen, rejected = corpus.example(0).samples
        assert is_rejected(rejected) and not any(is_rejected(sample) for sample in chosen)
        assert len(chosen) == len(expected) - 1
    assert read(whole, objective="kto", tokenizer=either).example_bounds == [0, 2]


def test_two_texts_without_a_prompt_differ_after_their_common_words(read, tokenizer):
    corpus = read({"chosen": "The sky is blue.", "rejected": "The sky is black."})
    assert [trained_texts(sample, tokenizer) for sample in corpus] == [
        [" blue.</s>"],
        [" black.</s>"],
    ]
    assert any("--field YOURS=prompt" in note for note in account(corpus)["notes"])


def test_a_label_judges_the_last_reply_and_a_pair_gives_two_labels(read, tokenizer):
    labelled = read(
        {"messages": [*ASKED, YES], "liked": True},
        {"prompt": ASKED, "completion": [NO], "label": "false"},
        field=["liked=label"],
        objective="kto",
    )
    paired = read(SHAPES["messages"], objective="kto")
    assert samples_of(labelled) == samples_of(paired)
    assert labelled.keys.tolist() == paired.keys.tolist()
    assert [is_rejected(labelled.example(n).samples[0]) for n in (0, 1)] == [False, True]


@pytest.mark.parametrize("order", ["by prompt", "by label"])
def test_ktos_mismatched_example_has_the_reply_to_another_prompt(read, tokenizer, order):
    places = [(n, good) for n in range(40) for good in (True, False)]
    places.sort(key=lambda place: place[order == "by label"])
    records = [{"prompt": f"q{n}", "completion": f"a{n} {ok}", "label": ok} for n, ok in places]
    corpus = read(*records, objective="kto")
    texts = [
        text_of(corpus.example(n).mismatched.samples[0].ids.tolist(), tokenizer) for n in range(80)
    ]
    found = [re.search(r"q(\d+)\D.*a(\d+) (True|False)", text, re.S).groups() for text in texts]
    assert [int(prompt) for prompt, *_ in found] == [n for n, _ in places]
    assert len({reply[1:] for reply in found}) == 80
    assert sum(prompt == reply for prompt, reply, _ in found) < 8
    assert len({*corpus.keys, *corpus.mismatched_keys}) == 160


@pytest.mark.parametrize("prompt", ["Write it", chat("Write it")], ids=["text", "messages"])
@pytest.mark.parametrize(
    "replies",
    [
        ('{"role": "assistant", "content": "hi"}', "hi there"),
        ('{"from": "Paris", "to": "Rome"}', '{"value": 42}'),
        ('[{"role": "assistant", "content": "a"}]', '[{"role": "assistant", "content": "b"}]'),
        ("Human: hi\n\nAssistant: yo", "Human: hey\n\nAssistant: yo"),
        ("Something", ""),
    ],
)
def test_a_reply_stays_text_whatever_it_looks_like(read, prompt, replies):
    expected = read(*({"messages": chat("Write it", text)} for text in replies), objective="sft")
    key = "prompt" if isinstance(prompt, str) else "messages"
    corpus = read({key: prompt, "chosen": replies[0], "rejected": replies[1]})
    assert samples_of(corpus) == samples_of(expected)


def test_a_prompt_that_ends_in_a_reply_is_counted_and_leaks_no_answer(read):
    corpus = read({"messages": [*ASKED, YES], "chosen": "It is.", "rejected": "No idea."})
    assert samples_of(corpus) == samples_of(read(SHAPES["messages"]))
    assert any("end in one of the two replies" in note for note in account(corpus)["notes"])
    corpus = read({"messages": [*ASKED, YES], "chosen": "Very.", "rejected": "Not."})
    assert any("end in a message of the model" in note for note in account(corpus)["notes"])


def test_openais_pair_may_have_its_tools_beside_the_input(read):
    corpus = read(SHAPES["OpenAI"] | {"tools": TOOLS})
    assert samples_of(corpus) == samples_of(read(SHAPES["messages"] | {"tools": TOOLS}))


def test_a_label_does_not_move_to_an_earlier_reply(read):
    good = {"prompt": ASKED, "completion": YES, "label": "good"}
    corpus = read({"messages": ASKED, "label": False}, good, objective="kto")
    assert account(corpus)["set_aside"] == {"no_labels": 1}
    assert [is_rejected(sample) for sample in corpus] == [False]


def test_an_overlong_or_identical_pair_is_set_aside_whole(read):
    corpus = read(
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": "b", "rejected": "b"},
        {"chosen": [*ASKED, YES], "rejected": [*ASKED, YES]},
        {"prompt": "a", "chosen": "b", "rejected": "word " * 99},
        seq_length=60,
    )
    facts = account(corpus)
    assert (facts["records"], facts["accepted"], facts["samples"]) == (4, 1, 2)
    assert facts["set_aside"] == {"identical_pair": 2, "overlong": 1}


@pytest.mark.parametrize(
    ("record", "objective", "message"),
    [
        (SHAPES["messages"], "sft", "preference data .* --objective dpo"),
        (SHAPES["OpenAI"], "sft", "preference data .* --objective dpo"),
        ({"messages": [*ASKED, YES]}, "orpo", '--objective orpo needs "chosen" and "rejected"'),
        ({"messages": [*ASKED, YES], "label": True}, "dpo", "--objective kto trains on its label"),
        ({"messages": [*ASKED, YES]}, "kto", '--objective kto needs .* "label"'),
        ({"messages": [*ASKED, YES], "label": "so-so"}, "kto", "must be true or false"),
        ({"chosen": chat("a", "b"), "rejected": chat("c", "d")}, "dpo", "same up to a reply"),
        ({"task": "a", "response_0": "b"}, "dpo", "--field better=chosen"),
        ({"task": "a", "chosen": "Yes", "rejected": "No"}, "dpo", "--field YOURS=prompt"),
        (SHAPES["messages"] | {"chosen": [YES | {"weight": 2}]}, "dpo", "only for --objective sft"),
        ({"input_ids": [3, 4], "weights": [1]}, "sft", "a finite number for each of the 2"),
        ({"input_ids": [3, 4], "weights": [1, None]}, "sft", "a finite number for each"),
        ({"messages": [*ASKED, YES | {"weight": "nan"}]}, "sft", "weight must be a number"),
    ],
)
def test_data_that_does_not_suit_the_objective_is_refused(read, record, objective, message):
    with pytest.raises(UserError, match=f"d.jsonl:1: .*{message}"):
        read(record, objective=objective)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"beta": 0.1}, "--beta is for --objective dpo"),
        ({"objective": "orpo", "reference_model": "m"}, "--reference-model is for"),
        ({"objective": "dpo", "simpo_gamma": 1}, "--simpo-gamma is for --objective simpo"),
        ({"objective": "dpo", "train_on": "all"}, "--train-on"),
        ({"objective": "kto", "overlong": "truncate"}, "--overlong truncate"),
        ({"objective": "kto", "desirable_weight": 0, "undesirable_weight": 0}, "both 0"),
        ({"objective": "kto", "bpe_dropout": 0.1}, "--bpe-dropout"),
    ],
)
def test_a_flag_that_the_objective_would_ignore_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        TrainConfig(model="m", **flags)


@pytest.mark.parametrize("seed", range(3))
def test_no_mixture_split_or_micro_batch_parts_a_pair(load, tmp_path, seed):
    files = [write_jsonl(tmp_path / f"{n}.jsonl", random_pairs(30, seed + n)) for n in (0, 9)]
    data = load(1, files[0], 3, files[1], objective="dpo", seq_length=60, split="8,2")
    sampler, position, seen, oversized = StepSampler(data.train, 60, 4, seed), DataPosition(), [], 0
    while position.epoch == 0:
        examples, position = sampler.step(position)
        for rank in (0, 1):
            batcher = MicroBatcher(60, ranks=2, share_prefixes=False)
            for batch in batcher.arrange(examples, rank).micro_batches:
                assert len(batch.tokens) <= 60 or len(batch.examples) == 1
                oversized += len(batch.tokens) > 60
                seen += batch.examples
    assert oversized and len(seen) == sum(sampler.quotas)
    assert np.mean([each.samples[0].source for each in seen]) == pytest.approx(0.75, abs=0.03)
    for chosen, rejected in (each.samples for each in seen):
        assert (
            chosen.origin == rejected.origin and is_rejected(rejected) and not is_rejected(chosen)
        )
    assert not {each.key for each in seen} & set(data.valid["validation"].keys.tolist())


def test_prepared_pairs_are_the_same_and_inspect_shows_both_sides(load, tiny, tmp_path, capsys):
    file, output = write_jsonl(tmp_path / "d.jsonl", random_pairs(5)), tmp_path / "out"
    words = ["--model", tiny["model"], "--objective", "dpo", "--data-path"]
    with pytest.raises(UserError, match="--objective dpo"):
        dispatch(["data", "prepare", *words[:2], "--data-path", str(file), "--output", str(output)])
    dispatch(["data", "prepare", *words, str(file), "--output", str(output)])
    shown = []
    for path in (file, output):
        capsys.readouterr()
        dispatch(["data", "inspect", *words, str(path), "--show", "1"])
        shown.append(capsys.readouterr().out)
    assert shown[0] == shown[1]
    assert all(word in shown[0] for word in ("5 pairs", "d.jsonl:1 (chosen, ", ":1 (rejected, "))
    with pytest.raises(UserError, match="prepared for --objective dpo"):
        dispatch(["data", "inspect", "--model", tiny["model"], "--data-path", str(output)])


@pytest.mark.parametrize("seq_length", [4096, 24])
def test_a_messages_weight_is_on_its_labels_under_any_template(read, either, seq_length):
    messages = chat("Hi", "AA", "So?", "BB", "And?", "CC", "Then?", "DD")
    for message, weight in zip(messages[1::2], [0.5, 0, -2, 1], strict=True):
        message |= {"weight": weight, "reasoning_content": message["content"][0]}
    records = [{"messages": chat("a", "b")}, {"messages": messages}]
    options = {"seq_length": seq_length, "overlong": "split"}
    corpus = read(*records, objective="sft", tokenizer=either, **options)
    texts = {}
    for sample in list(corpus)[1:]:
        for weight in set(sample.label_weights):
            labels = sample.ids[sample.trained][sample.label_weights == weight]
            texts[weight] = texts.get(weight, "") + text_of(labels.tolist(), either)
    capitals = {weight: "".join(c for c in text if c in "ABCD") for weight, text in texts.items()}
    assert capitals == {0.5: "AAA", -2: "CCC", 1: "DDD"}
    assert not corpus[0].values


def test_damaged_weights_are_found_and_other_weights_are_other_data(read, tmp_path):
    record, cache = {"input_ids": [3, 4, 5], "weights": [0, 2, -1]}, tmp_path / "cache"
    before = read(record, objective="sft", data_cache_path=cache).fingerprint
    next(cache.glob("*/weights.bin")).write_bytes(bytes(12))
    assert read(record, objective="sft", data_cache_path=cache)[0].label_weights.tolist() == [2, -1]
    assert read(record | {"weights": [0, 2, 1]}, objective="sft").fingerprint != before
    with pytest.raises(UserError, match="--bpe-dropout"):
        read(record, objective="sft", bpe_dropout=0.1)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_real_preference_data_is_read(load, objective):
    if not (file := REAL / f"{objective}_en_demo.json").exists():
        pytest.skip("the real data is absent")
    corpus = load(file, objective=objective, seq_length=10**5).train
    records = json.loads(file.read_text())
    kept = [r for r in records if r.get("chosen", 0) != r.get("rejected", 1)]
    assert corpus.example_bounds == [0, len(kept)]
    assert sum(is_rejected(sample) for sample in corpus) == sum(not r.get("label") for r in kept)


def test_another_trainers_flag_gets_the_hint_that_fits():
    with pytest.raises(UserError, match="write `--objective simpo"):
        dispatch(["train", "--loss_type", "simpo"])
