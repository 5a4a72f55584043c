"""One dialogue in the shapes of Anthropic, Bedrock, Gemini and LLaMA-Factory v1."""

import copy
import json
import random

import pytest

from pulse_train.config.data import RecordOptions
from pulse_train.data.dataset.account import account
from pulse_train.data.formats.conversation import BadRecord
from pulse_train.data.formats.detection import RecordParser
from tests.data.chat_styles import chat_tokenizer
from tests.data.helpers import TOOLS, WEATHER, samples_of, says, text_of
from tests.support.dialogues import write_jsonl

ABOUT = {"description": WEATHER["description"], "name": "weather"}
SCHEMA = WEATHER["parameters"]
CALLS = {"a": {"city": "Oslo"}, "b": {"city": "北京"}}
RESULTS = {"a": {"degrees": 4}, "b": {"degrees": 31}}
CACHED = {"cache_control": {"type": "ephemeral"}}
CACHE_POINT = {"cachePoint": {"type": "default"}}

OPENAI = {
    "tools": TOOLS,
    "messages": [
        says("system", "Be brief."),
        says("user", "Is it hot?"),
        says(
            "assistant",
            "Wait.",
            reasoning_content="Look.",
            tool_calls=[
                {"id": id, "function": {"name": "weather", "arguments": json.dumps(arguments)}}
                for id, arguments in CALLS.items()
            ],
        ),
        *(says("tool", json.dumps(result), tool_call_id=id) for id, result in RESULTS.items()),
        says("user", "Well?"),
        says("assistant", "In one."),
    ],
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", **CACHED}],
    "tools": [{"input_schema": SCHEMA, **ABOUT, **CACHED}],
    "messages": [
        says("user", "Is it hot?"),
        says(
            "assistant",
            [
                {"type": "thinking", "thinking": "Look.", "signature": "x"},
                {"type": "text", "text": "Wait.", "citations": None},
                *(
                    {"type": "tool_use", "id": id, "name": "weather", "input": arguments}
                    for id, arguments in CALLS.items()
                ),
            ],
        ),
        says(
            "user",
            [
                {"type": "tool_result", "tool_use_id": "a", "content": json.dumps(RESULTS["a"])},
                {
                    "type": "tool_result",
                    "tool_use_id": "b",
                    "content": [{"type": "text", "text": json.dumps(RESULTS["b"])}],
                    "is_error": False,
                },
                {"type": "text", "text": "Well?"},
            ],
        ),
        says("assistant", "In one."),
    ],
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "Be brief."}, CACHE_POINT],
    "toolConfig": {
        "tools": [{"toolSpec": {**ABOUT, "inputSchema": {"json": SCHEMA}}}, CACHE_POINT]
    },
    "messages": [
        says("user", [{"guardContent": {"text": {"text": "Is it hot?"}}}]),
        says(
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": "Look.", "signature": "x"}}},
                {"text": "Wait."},
                *(
                    {"toolUse": {"toolUseId": id, "name": "weather", "input": arguments}}
                    for id, arguments in CALLS.items()
                ),
            ],
        ),
        says(
            "user",
            [
                {"toolResult": {"toolUseId": "a", "content": [{"json": RESULTS["a"]}]}},
                {"toolResult": {"toolUseId": "b", "content": [{"text": json.dumps(RESULTS["b"])}]}},
                {"text": "Well?"},
            ],
        ),
        says("assistant", [{"text": "In "}, {"citationsContent": {"content": [{"text": "one."}]}}]),
    ],
}


def gemini(system, declarations, call, response):
    schema = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}
    calls = [{call: {"id": id, "name": "weather", "args": args}} for id, args in CALLS.items()]
    results = [{response: {"id": id, "response": result}} for id, result in RESULTS.items()]
    thought = {"text": "Look.", "thought": True, "thoughtSignature": "x"}
    return {
        system: {"role": "system", "parts": [{"text": "Be brief."}]},
        "tools": [{declarations: [{**ABOUT, "parameters": schema}]}],
        "contents": [
            {"parts": [{"text": "Is it hot?", call: None}]},
            {"role": "model", "parts": [thought, {"text": "Wait."}, *calls]},
            {"role": "user", "parts": [*results, {"text": "Well?"}]},
            {"role": "model", "parts": [{"text": "In one."}]},
        ],
    }


def valued(role, *parts):
    content = [{"type": kind, "value": value} for kind, value in parts]
    return says(role, content, loss_weight=float(role == "assistant"))


LLAMA_FACTORY = {
    "tools": json.dumps([WEATHER]),
    "messages": [
        valued("system", ("text", "Be brief.")),
        valued("user", ("text", "Is it hot?")),
        valued(
            "assistant",
            ("reasoning", "Look."),
            ("text", "Wait."),
            *(
                ("tool_call", json.dumps({"name": "weather", "arguments": a}))
                for a in CALLS.values()
            ),
        ),
        *(valued("tool", ("text", json.dumps(result))) for result in RESULTS.values()),
        valued("user", ("text", "Well?")),
        valued("assistant", ("text", "In one.")),
    ],
}
RECORDS = {
    "Anthropic": ANTHROPIC,
    "Bedrock": BEDROCK,
    "Gemini": gemini(
        "systemInstruction", "functionDeclarations", "functionCall", "functionResponse"
    ),
    "Gemini's SDK": gemini(
        "system_instruction", "function_declarations", "function_call", "function_response"
    ),
    "LLaMA-Factory": LLAMA_FACTORY,
}


@pytest.mark.parametrize("template", ["pulse", "chat"])
@pytest.mark.parametrize("service", RECORDS)
def test_a_services_record_gives_the_tokens_of_openais(load, tmp_path, service, template):
    options = {"tokenizer": chat_tokenizer("qwen3"), "template": template}
    expected = load(write_jsonl(tmp_path / "openai", [OPENAI]), **options).train
    found = load(write_jsonl(tmp_path / "d", [RECORDS[service]]), **options).train
    assert samples_of(found) == samples_of(expected)
    assert account(found)["notes"] == account(expected)["notes"]


@pytest.mark.parametrize("service", ["Anthropic", "Bedrock", "Gemini"])
def test_each_result_keeps_the_id_of_its_call(tokenizer, service):
    turns = RecordParser(RecordOptions(), tokenizer).parse(RECORDS[service])[1].turns
    details = [turn.details for turn in turns if turn.details]
    assert details == [{key: id} for key in ("id", "tool_call_id") for id in "ab"]


@pytest.mark.parametrize(
    ("role", "part", "note"),
    [
        ("assistant", {"type": "redacted_thinking", "data": "x"}, "left out: reasoning"),
        ("assistant", {"reasoningContent": {"redactedContent": "x"}}, "left out: reasoning"),
        ("user", {"type": "tool_result", "content": "x", "is_error": True}, "left out: error"),
        ("user", {"toolResult": {"content": [], "status": "error"}}, "left out: error"),
        ("user", {"type": "text", "text": "x", "mood": "y"}, "parts with the field 'mood'"),
    ],
)
def test_what_a_part_loses_is_counted(load, tmp_path, role, part, note):
    record = {"messages": [says(role, [part, {"text": "a"}]), says("assistant", "b")]}
    notes = account(load(write_jsonl(tmp_path / "d", [record])).train)["notes"]
    assert [count for text, count in notes.items() if text.startswith(note)] == [1]


@pytest.mark.parametrize(
    "result", [[{"text": "a", "score": 1}], [{"type": "wind", "value": 3}], [{"json": 1}], []]
)
def test_a_tools_own_json_is_not_taken_for_parts(load, tmp_path, tokenizer, result):
    record = {"messages": [says("tool", result), says("assistant", "b")]}
    (sample,) = load(write_jsonl(tmp_path / "d", [record])).train
    assert f"Terminal: {json.dumps(result)}</s>" in text_of(sample.ids.tolist(), tokenizer)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places(value[key])


def test_a_wrong_value_anywhere_gives_a_record_or_a_reason(tokenizer):
    parser, chance = RecordParser(RecordOptions(), tokenizer), random.Random(0)
    wrong = [None, 3, True, "", "x", "\ud83d", [], {}, [3], [[]], [{}], {"x": []}, {"type": []}]
    outcomes = set()
    for _ in range(3000):
        record = copy.deepcopy(chance.choice([OPENAI, *RECORDS.values()]))
        parent, key = chance.choice(list(places(record)))
        parent[key] = chance.choice(wrong)
        try:
            content = parser.parse(record)[1]
        except BadRecord as error:
            outcomes.add(error.reason)
        else:
            # This raises if a text is no string, or cannot be tokenized.
            "".join([content.instruction or "", *(turn.text for turn in content.turns)]).encode()
            outcomes.add("accepted")
    assert outcomes >= {"accepted", "bad_field", "bad_encoding", "not_text"}
