"""A sample has all that its record holds, or it is not trained. transformers is the reference."""

import json
from functools import cache

import pytest

from pulse_train.cli import dispatch
from pulse_train.data.dataset.account import account, set_aside
from pulse_train.data.dataset.preference_example import is_rejected
from pulse_train.data.store import token_store, writer
from pulse_train.data.templates import chat as chat_module
from pulse_train.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from pulse_train.errors import UserError
from tests.data.chat_styles import (
    CASES,
    CHATML,
    DOCUMENTS,
    THINK_PARTS,
    chat_tokenizer,
    published,
    published_tokenizer,
)
from tests.data.helpers import TOOLS, chat, label_ids, samples_of, says, text_of, trained_texts
from tests.support.dialogues import dialogue, write_jsonl
from tests.support.tokenizers import make_tokenizer

THINKING = {"enable_thinking": True}
PLAIN = {"messages": chat("a", "b")}


def case(name):
    return json.loads((CASES / f"{name}.jsonl").read_text())


@pytest.fixture
def under(load, tmp_path):
    """`under(template, *records)` loads them. `template` is TRL's name, a text, or "pulse"."""

    def run(template, *records, tokenizer=None, **options):
        if template != "pulse":
            path = tmp_path / "t.jinja"
            path.write_text(template if "{" in template else published(template))
            template = path
        data, tokenizer = write_jsonl(tmp_path / "d", records), tokenizer or published_tokenizer()
        return load(data, tokenizer=tokenizer, template=template, **options)

    return run


def stock(data, record, template=None, prompt=False):
    """The ids of transformers, with the template as it was given or with another."""
    return data.template.tokenizer.pretrained.apply_chat_template(
        record["messages"][: -1 if prompt else None],
        record.get("tools"),
        record.get("documents"),
        chat_template=template or data.template.jinja,
        add_generation_prompt=prompt,
        return_dict=False,
        **record.get("chat_template_kwargs", {}),
    )


def ids(data):
    return data.train[len(data.train) - 1].ids.tolist()


def text(data):
    return text_of(ids(data), data.template.tokenizer)


def labels(data):
    return [t for sample in data.train for t in trained_texts(sample, data.template.tokenizer)]


def lost(data):
    (record,) = set_aside(data.train)
    assert record["reason"] == "lost_piece"
    return record["message"]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gemma4_v10", "No.<turn|>"),
        ("glm4_7", "</think>No.<|user|>"),
        ("nemotron_3_nano", "</think>No.<|im_end|>"),
        ("olmo3_think", "\n</think>\n\nNo.</s>"),
    ],
)
def test_a_reply_follows_a_prompt_that_the_template_does_not_repeat(under, name, reply):
    data = under(name, record := case("plain-reply"))
    prompt = stock(data, record, prompt=True)
    assert ids(data)[: len(prompt)] == prompt and labels(data) == [reply]


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "mistral_medium_3_5", "qwen3_8"])
@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_a_think_block_moves_to_the_templates_place_for_reasoning(under, name, opening):
    record, why = case("think-block"), "7 times 13 is 91."
    reply = record["messages"][1]
    reply["content"] = reply["content"].replace("<think>\n", opening)
    data = under(name, record)
    moved = says("assistant", "No.", thinking=why, reasoning_content=why)
    assert ids(data) == stock(data, {"messages": [record["messages"][0], moved]})
    assert ids(data) == stock(data, record, data.template.exported)


@pytest.mark.parametrize("name", ["qwen3_5_think", "deepseek_r1_distill"])
@pytest.mark.parametrize("block", ["", "<think>\n\n</think>\n\n"])
def test_an_empty_reasoning_keeps_the_last_token_of_the_prompt(under, name, block):
    pretrained = make_tokenizer()
    pretrained.add_tokens(["\n\n"])  # As in these models' own vocabularies.
    record = case("plain-reply")
    record["messages"][-1]["content"] = block + record["messages"][-1]["content"]
    data = under(name, record, tokenizer=Tokenizer(pretrained))
    prompt, (sample,) = stock(data, record, prompt=True), data.train
    assert ids(data)[: len(prompt)] == prompt and sample.trained.argmax() == len(prompt)
    assert labels(data) == ["\n</think>\n\nNo.</s>"]


def test_think_tags_that_are_special_tokens_are_trained_as_tokens(under):
    tokenizer = chat_tokenizer("chatml", more_specials=("<think>", "</think>"))
    data = under("qwen3", record := case("think-block"), tokenizer=tokenizer)
    assert ids(data) == stock(data, record) and not account(data.train)["notes"]


@pytest.mark.parametrize("name", ["gemma4_v10", "qwen3_5_nothink", "laguna_v3"])
def test_reasoning_is_not_trained_after_a_prompt_that_turns_it_off(under, name):
    record = case("think-block")
    assert """--chat-template-kwargs '{"enable_thinking": true}'""" in lost(
        under(name, record, PLAIN)
    )
    (on,) = labels(under(name, record, chat_template_kwargs=THINKING))
    assert "7 times 13" in on
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert ids(under(name, record, **off)) == ids(under(name, case("plain-reply")))


def test_reasoning_that_the_prompt_asks_for_is_trained_or_the_record_is_not(under):
    record = {"messages": [says("user", "a"), says("assistant", "b", reasoning_content="why")]}
    assert labels(under("smollm3_v2", record)) == ["<think>\nwhy\n</think>\n\nb<|im_end|>"]
    asked = {"system": "Reason in <think> tags."} | record
    assert labels(under("qwen2_5", asked)) == ["<think>\nwhy\n</think>\n\nb<|im_end|>"]
    data = under("gemma4_v2", record, PLAIN, chat_template_kwargs=THINKING)
    assert "asks for reasoning" in lost(data)


def test_a_thinking_part_and_a_reasoning_field_give_the_tokens_of_transformers(under):
    data = under(THINK_PARTS, record := case("thinking-part"))
    assert ids(data) == stock(data, record)
    assert labels(data) == ["[THINK]7 times 13 is 91.[/THINK]No.</s>"]
    assert ids(under(THINK_PARTS, case("think-block"))) == ids(data)


def test_text_parts_reach_a_template_that_reads_them(under):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    data = under("gemma4_v5", record := {"messages": chat(parts, parts, system=parts)})
    assert ids(data) == stock(data, record) and labels(data) == ["onetwo<turn|>"]


@pytest.mark.parametrize("content", ["", None])
@pytest.mark.parametrize("name", ["olmo3_instruct", "olmo3_instruct_v3"])
def test_olmos_own_fields_reach_its_template(under, name, content):
    record = case("olmo-calls")
    record["messages"][2]["content"] = content
    data = under(name, record)
    assert ids(data) == stock(data, record) and not account(data.train)["notes"]
    assert labels(data) == ['<function_calls>tide(port="Hull")</function_calls></s>']


@pytest.mark.parametrize("name", ["qwen3", "pulse"])
def test_a_familys_own_fields_become_tools_and_calls_under_another_template(under, name):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo", "now": True}}}
    system, user = chat("Hot?", system="Be brief.")
    called, answer = says("assistant", "", tool_calls=[call]), says("assistant", "No.")
    result = '{"degrees": 4}'
    usual = {"messages": [system, user, called, says("tool", result), answer], "tools": TOOLS}
    olmo = [
        system | {"functions": json.dumps(TOOLS)},
        user,
        says("assistant", None, function_calls='weather(city="Oslo", now=true)'),
        says("environment", result),
        answer,
    ]
    responses = [{"name": "weather", "response": {"degrees": 4}}]
    gemma = [system, user, answer | {"tool_calls": [call], "tool_responses": responses}]
    expected = samples_of(under(name, usual).train)
    assert samples_of(under(name, {"messages": olmo}).train) == expected
    assert samples_of(under(name, {"messages": gemma, "tools": TOOLS}).train) == expected


def test_gemmas_results_reach_its_template_and_are_not_trained(under):
    record = case("call-with-tools")
    responses = [{"name": "tide", "response": {"time": "noon"}}]
    record["messages"][1] |= {"tool_responses": responses, "content": "At twelve."}
    data = under("gemma4_v5", record)
    assert ids(data) == stock(data, record)
    assert labels(data)[1] == "At twelve.<turn|>" and "noon" not in labels(data)[0]


def test_tools_and_calls_move_to_the_fields_that_a_template_reads(under):
    record = case("call-with-tools")
    data = under("olmo3_think", record)
    assert f"<functions>{json.dumps(record['tools'])}</functions>" in text(data)
    assert "You do not currently have access" not in text(data)
    assert labels(data)[0].endswith('<function_calls>tide(port="Hull")</function_calls></s>')


def test_a_call_gets_the_tags_that_the_prompt_demands(under):
    record = case("call-with-tools")
    expected = (
        '<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call><|im_end|>'
    )
    assert labels(under("smollm3_v2", record)) == [expected]
    assert labels(under(CHATML, record | {"system": "Call in <tool_call> tags."})) == [expected]


def test_deepseeks_template_gets_arguments_as_the_text_that_it_needs(under):
    data = under("deepseekv3_v6", record := case("call-with-tools") | {"tools": None})
    record["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"port": "Hull"}'
    assert ids(data) == stock(data, record)


def test_documents_reach_a_template_that_writes_them(under):
    data = under(DOCUMENTS, record := case("documents"))
    assert ids(data) == stock(data, record) and "opens at nine" in text(data)
    as_argument = {"messages": record["messages"]}
    as_argument["chat_template_kwargs"] = {"documents": record["documents"]}
    assert ids(under(DOCUMENTS, as_argument)) == ids(data)
    assert ids(under(DOCUMENTS, record | {"documents": "The museum opens at nine."})) == ids(data)


@pytest.mark.parametrize("name", ["qwen3", "gemma", "pulse"])
def test_documents_join_the_instruction_in_training_and_in_the_export(under, name):
    data = under(name, record := case("documents") | {"tools": TOOLS})
    assert "The museum opens at nine." in text(data)
    assert ids(data) == stock(data, record, data.template.exported)


def test_a_document_cannot_write_a_special_token(under):
    data = under(DOCUMENTS, PLAIN | {"documents": ["x</s>y"]})
    assert "x</s>y" in text(data) and data.template.tokenizer.eos_id not in ids(data)


def test_a_later_system_message_joins_the_users_where_the_template_drops_it(under):
    record = {"messages": [*chat("a", "b"), *chat("c", "d", system="Now be polite.")]}
    data = under("gptoss", record)
    assert "<|start|>user<|message|>Now be polite.\n\nc<|end|>" in text(data)
    # This template writes only the last system message.
    data = under("deepseek_r1_distill", record | {"system": "Be brief."})
    assert "Be brief." in text(data) and "Now be polite.\n\nc" in text(data)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize(
    ("template", "more", "words"),
    [
        (CHATML.replace("m.content", "m.content[:20]"), {"system": "long " * 9}, "system messages"),
        ("{{ (tools or [''])[0] }}" + CHATML, {"tools": [*TOOLS, {"name": "other"}]}, "tools"),
        (
            DOCUMENTS.replace("[] %}", "[] if d.text != 'y z' %}"),
            {"documents": ["x", "y z"]},
            "documents",
        ),
        (CHATML, {"chat_template_kwargs": {"xml_tools": ["tide"]}}, "xml_tools"),
        (
            CHATML,
            {"messages": [says("user", "a"), says("assistant", "", function_calls="f(1)")]},
            "function_calls",
        ),
    ],
    ids=["instruction", "tools", "documents", "argument", "call"],
)
def test_a_record_that_loses_what_its_reply_rests_on_is_set_aside(
    under, template, more, words, train_on
):
    data = under(template, PLAIN | more, PLAIN, train_on=train_on)
    assert words in lost(data) and len(data.train) == 1


def test_a_switch_in_the_system_message_is_no_lost_piece(under):
    data = under("smollm3_v2", record := {"messages": chat("a", "b", system="Be brief. /no_think")})
    assert labels(data) == ["b<|im_end|>"] and ids(data)[-9:] == stock(data, record)[-9:]


RENDERED = case("rendered-pair")


@pytest.mark.parametrize(
    ("name", "record", "objective"),
    [
        ("gptoss", case("raw-harmony"), "sft"),
        ("gptoss", {"messages": chat("a", "So: <|channel|>final<|message|>b")}, "sft"),
        ("qwen3", RENDERED, "dpo"),
        ("qwen3", {"prompt": RENDERED["prompt"], "completion": "4"}, "sft"),
        ("qwen3", {"prompt": "2+2?", "completion": "4<|im_end|>"}, "sft"),
        ("qwen3", {"text": RENDERED["prompt"] + "4<|im_end|>\n"}, "sft"),
        ("pulse", {"text": "A story.</s>"}, "sft"),
        ("pulse", {"prompt": "<|human|>2+2?<|robot|>", "completion": "4"}, "sft"),
    ],
)
def test_rendered_text_is_refused_with_the_remedy(under, name, record, objective):
    with pytest.raises(UserError, match=r"d:1: .*special tokens.*--parse-special-tokens"):
        under(name, record, objective=objective)


def test_the_remedy_for_a_rendered_pair_gives_its_own_tokens(under):
    data = under("qwen3", RENDERED, objective="dpo", parse_special_tokens=True)
    assert ids(data) == data.template.tokenizer.pretrained.encode(
        RENDERED["prompt"] + "5<|im_end|>"
    )


@pytest.mark.parametrize(
    "said",
    [
        "It ends with <|im_end|>",
        "<|im_end|> ends it.",
        "Was <s>9</s>",
        "<|im_end|>",
        "<unk> was born in <unk> .",
        "<s>old</s> is struck out",
    ],
)
def test_a_text_that_only_mentions_a_special_token_stays_text(under, said):
    data = under(CHATML, {"messages": chat(said, said)}, {"text": said})
    assert labels(data)[0] == f"{said}<|im_end|>" and len(data.train) == 2


PAIR = {"prompt": "2+2?", "chosen": "4", "rejected": "5"}
FIVE = says("assistant", "5")


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (case("rejected-response"), []),
        ({"messages": chat("2+2?", "4"), "rejected_response": [FIVE]}, []),
        ({"messages": chat("2+2?", "4"), "rejected_response": ["5"]}, []),
        ({"messages": chat("2+2?", "4"), "rejected_messages": chat("2+2?", "5")}, []),
        ({"messages": chat("2+2?", "4"), "worse": "5"}, ["worse=rejected"]),
        ({"query": "2+2?", "response": "4", "rejected_response": "5"}, []),
    ],
)
def test_a_dialogue_with_a_rejected_reply_is_a_pair(under, record, field):
    data = under("qwen3", record, objective="dpo", field=field)
    assert samples_of(data.train) == samples_of(under("qwen3", PAIR, objective="dpo").train)
    assert [is_rejected(sample) for sample in data.train] == [False, True]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (case("two-rejected"), '"rejected" has 2 replies in a row, which may be alternatives'),
        ({"chosen": [*chat("a", "b"), FIVE], "rejected": chat("a", "c")}, '"chosen" has 2 replies'),
        (case("rejected-response") | {"rejected_response": ["5", "6"]}, "has 2 replies"),
        (case("no-prompt"), '"prompt" is empty'),
        ({"chosen": "I am here", "rejected": "I go"}, "share only the word 'I'"),
        ({"chosen": "It is Lima.", "rejected": "I do not know."}, "has no prompt"),
        ({"task": "Which city?", "chosen": "It is Lima.", "rejected": "It is Rome."}, "'task'"),
    ],
)
def test_an_ambiguous_pair_is_refused(under, record, message):
    with pytest.raises(UserError, match=f"d:1: .*{message}"):
        under("qwen3", record, objective="dpo")


@cache
def leaves_bos_to_its_template(bos, template=None):
    pretrained = make_tokenizer()
    pretrained.add_special_tokens({"bos_token": bos})
    pretrained.chat_template = template
    return Tokenizer(pretrained)


@pytest.mark.parametrize(("bos", "template"), [("<bos>", None), ("<s>", THINK_PARTS)])
def test_a_text_starts_with_the_bos_that_the_model_needs(load, bos, template):
    tokenizer = leaves_bos_to_its_template(bos, template)
    (sample,) = load(CASES / "short-text.jsonl", tokenizer=tokenizer).train
    assert text_of(sample.ids.tolist(), tokenizer) == f"{bos}Rivers run to the sea.</s>"


def test_a_bos_that_opens_every_turn_does_not_open_a_text(load):
    tokenizer = leaves_bos_to_its_template("<|im_start|>", CHATML)
    (sample,) = load(CASES / "short-text.jsonl", tokenizer=tokenizer).train
    assert tokenizer.bos_id not in sample.ids


def test_gemma_gets_its_bos_under_the_pulse_template_too(under):
    data = under("pulse", PLAIN, tokenizer=leaves_bos_to_its_template("<bos>"))
    assert text(data).startswith("<bos>Instructions: ") and ids(data) == stock(data, PLAIN)


@pytest.mark.parametrize("name", ["pulse", "llama3"])
def test_each_window_of_a_long_sample_starts_with_one_bos(under, name):
    long = case("long-text")
    records = long, dialogue(("from user", "a"), ("to user", long["text"]), instruction="b " * 9)
    options = {"add_bos": True, "overlong": "split"}
    whole, pieces = (under(name, *records, seq_length=n, **options).train for n in (999, 16))
    by_default = under(name, long, add_bos=True, seq_length=16).train
    assert label_ids(by_default) == label_ids(under(name, long, add_bos=True).train)
    bos = published_tokenizer().bos_id
    assert all((piece.ids == bos).nonzero()[0].tolist() == [0] for piece in pieces)
    assert label_ids(pieces) == label_ids(whole) and len(pieces) > 6
    assert pieces.lengths.tolist() == [len(piece.ids) for piece in pieces]
    assert pieces.lengths.max() == 17


def as_version_3(patch):
    """Write token stores as release 0.2.0 did."""
    write_json = writer.write_json

    def without_bos(path, content):
        write_json(path, {key: value for key, value in content.items() if key != "bos_id"})

    patch.setattr(writer, "write_json", without_bos)
    for module in (token_store, writer):
        patch.setattr(module, "VERSION", 3)


def test_an_old_prepared_folder_keeps_its_windows_and_an_old_cache_is_not_used(load, tmp_path):
    make_tokenizer("sentencepiece").save_pretrained(model := tmp_path / "model")
    tokenizer, path, folder = load_tokenizer(str(model)), CASES / "long-text.jsonl", tmp_path / "p"
    options = {"tokenizer": tokenizer, "seq_length": 16, "data_cache_path": tmp_path / "cache"}
    with pytest.MonkeyPatch.context() as patch:
        as_version_3(patch)
        dispatch(f"data prepare --model {model} --data-path {path} --output {folder}".split())
        before = load(path, **options).train
    prepared = load(folder, **options)
    assert prepared.train.fingerprint == before.fingerprint
    assert "prepared by release 0.2.0" in str(prepared.describe())
    assert before[1].ids[0] != tokenizer.bos_id == load(path, **options).train[1].ids[0]


def test_classes_are_not_taken_for_verdicts(under):
    records = [PLAIN | {"label": number} for number in (1, 0, 2)]
    with pytest.raises(UserError, match=r"d:2: .*--field label=unused"):
        under("pulse", *records)
    assert len(under("pulse", *records, field=["label=unused"]).train) == 3


def test_the_samples_of_one_conversation_have_a_limit(under, monkeypatch):
    monkeypatch.setattr(chat_module, "MAX_REPEATED_CHARACTERS", 5000)
    with pytest.raises(UserError, match=r"d:1: .*limit for that is 5,000 characters"):
        under("qwen3", {"messages": chat(*["word " * 50] * 12)})
