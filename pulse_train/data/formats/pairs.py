"""Reads preference pairs: a prompt, the reply that was chosen, and the one that was rejected.

Data sets write a pair in several ways: a prompt with two replies, two whole dialogues that begin
alike, two plain texts, or a supervised record with a rejected reply beside it. Each becomes a
`Preference` whose two sides share an untrained prompt.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pulse_train.config.data import RecordOptions
from pulse_train.data.formats.conversation import (
    IDENTICAL_PAIR,
    LEFT_OUT,
    MODEL_ROLES,
    PREFERENCE_DATA,
    BadRecord,
    Content,
    Document,
    Preference,
    Role,
    Turn,
)
from pulse_train.data.formats.fields import FieldReader, first_of, parse_if_string
from pulse_train.data.formats.messages import make_conversation, read_turns
from pulse_train.data.formats.pre_encoded import read_pre_encoded
from pulse_train.data.formats.prompt_completion import is_json_messages, read_history, shortened
from pulse_train.data.tokenization.tokenizer import Tokenizer

#: The names of the two sides in TRL, in LLaMA-Factory v1 and at OpenAI.
SIDES = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
)
#: The first of these that a record has is its prompt.
PROMPTS = ("prompt", "conversations", "messages", "instruction", "input", "question")
#: Anthropic's HH data writes a whole dialogue as one text, with these tags.
_HH_START, _HH_TAG = re.compile(r"\s*Human: "), re.compile(r"\n\n(Human|Assistant):[ ]?")
#: ms-swift adds one of these to a supervised record, whose own reply is then the chosen one.
_REJECTED = ("rejected_response", "rejected_messages", "rejected")
_DIALOGUES, _REPLIES = ("messages", "conversations"), ("response", "output", "completion")
_PLAIN_TEXT_NOTE = "pairs without a prompt, read as plain text (--field YOURS=prompt names one)"


def as_pair(record: dict[str, Any], fields: FieldReader) -> dict[str, Any]:
    """Rewrite a supervised record that has a rejected reply to `chosen` and `rejected`."""
    rejected_key = next((key for key in _REJECTED if record.get(key) not in (None, "")), None)
    chosen_key = next((key for key in (*_DIALOGUES, *_REPLIES) if record.get(key)), None)
    is_pair = first_of(record, [chosen for chosen, _ in SIDES]) is not None
    if is_pair or not rejected_key or not chosen_key:
        return record
    chosen, rejected = record[chosen_key], record[rejected_key]
    if isinstance(rejected, list) and rejected and all(type(item) is str for item in rejected):
        if len(rejected) > 1:
            raise _several_replies(rejected_key, len(rejected))
        rejected = rejected[0]
    rest = {key: value for key, value in record.items() if key not in (chosen_key, rejected_key)}
    if chosen_key in _REPLIES:
        if "query" in rest and not _prompt_fields(rest):
            rest["prompt"] = rest.pop("query")
        return rest | {"chosen": chosen, "rejected": rejected}
    chosen = fields.objects(chosen, f'"{chosen_key}"')
    roles = [_role_of(message, fields) for message in chosen]
    if not roles or roles[-1] not in MODEL_ROLES:
        raise BadRecord(
            "bad_field", f'beside "{rejected_key}", "{chosen_key}" must end in the chosen reply'
        )
    if type(rejected) is str and not is_json_messages(rejected):
        # A text takes the place of the last message.
        rejected = [*chosen[:-1], {"role": "assistant", "content": rejected}]
    else:
        if isinstance(rejected, dict) and first_of(rejected, ("role", "from")):
            rejected = [rejected]
        rejected = fields.objects(rejected, f'"{rejected_key}"')
        if rejected and _role_of(rejected[0], fields) in MODEL_ROLES:
            # Messages take the place of everything after the user's last one.
            prompt_end = max((n for n, role in enumerate(roles, 1) if role is Role.USER), default=0)
            rejected = chosen[:prompt_end] + rejected
    return rest | {"chosen": chosen, "rejected": rejected}


def _role_of(message: dict[str, Any], fields: FieldReader) -> Role:
    return fields.role(str(first_of(message, ("role", "from"))))


class PairReader:
    """Reads a pair whose chosen and rejected reply are in the two fields `sides`."""

    def __init__(self, sides: tuple[str, str], options: RecordOptions, tokenizer: Tokenizer):
        self._sides, self._options, self._tokenizer = sides, options, tokenizer

    def __call__(self, record: dict[str, Any], fields: FieldReader) -> Preference:
        if not self._options.judgements:
            raise BadRecord(
                PREFERENCE_DATA,
                'this is preference data ("{}" and "{}"). '.format(*self._sides)
                + "Train on it with --objective dpo, or with ipo, orpo, simpo or kto",
            )
        values = [record[key] for key in self._sides]
        if all(isinstance(value, dict) and "input_ids" in value for value in values):
            return Preference(*(read_pre_encoded(value, self._tokenizer.size) for value in values))
        request = record.get("input")
        if isinstance(request, dict):
            # OpenAI keeps the messages and the tools here.
            fields.note_unread(request, {"messages", "tools", "parallel_tool_calls"}, "inputs")
            tools = request.get("tools") or record.get("tools")
            fields.note_rivals(record, ["tools"], tools, "pairs")
            record = record | {"input": request.get("messages"), "tools": tools}
        plain = self._as_plain_text(record, values, fields)
        if plain:
            return plain
        prompt = self._prompt(record, fields)
        sides = self._both_sides(record, fields)
        if _is_hh(record.get("prompt")):
            # The space after the prompt's last tag is at the start of each reply.
            sides = [[replace(t, text=t.text.removeprefix(" ")) for t in side] for side in sides]
        if any(side and side[0].role not in MODEL_ROLES for side in sides):
            # The sides are whole dialogues, and their common start is the prompt.
            given_texts = {turn.text for turn in prompt}
            prompt, sides = _split_dialogues(*sides)
            if not given_texts.issubset(turn.text for turn in prompt + sides[0]):
                fields.notes[f"{LEFT_OUT}prompts beside whole dialogues that lack them"] += 1
        elif not prompt:
            raise BadRecord("bad_field", f"the pair has no prompt in {', '.join(PROMPTS)}")
        elif prompt[-1].role in MODEL_ROLES:
            prompt = _without_the_reply(prompt, sides, fields)
        for key, side in zip(self._sides, sides, strict=True):
            _check_is_one_reply(key, side)
        context = [replace(turn, trained=False) for turn in prompt]
        return Preference(*(make_conversation(record, context + side, fields) for side in sides))

    def _as_plain_text(
        self, record: dict[str, Any], values: list[Any], fields: FieldReader
    ) -> Preference | None:
        """Read two texts without a template, if they have no prompt or are already rendered."""
        if not all(type(value) is str for value in values) or all(
            map(_looks_like_messages, values)
        ):
            return None
        given = [key for key in (*PROMPTS, "system", "history", "tools") if record.get(key)]
        texts = [fields.text(record[key], f'"{key}"') for key in self._sides]
        has_only_prompts = all(key in PROMPTS for key in given)
        if not given:
            # The prompt is the whole words with which both texts begin.
            _check_has_no_other_prompt(record, self._sides)
            common = texts[0][: _common_length(*texts)]
            last_word = common.split()[-1] if common[-1:].strip() else ""
            prompt = common.removesuffix(last_word)[:-1]
            if len(prompt.split()) == 1:
                raise BadRecord(
                    "bad_field",
                    f"the pair has no prompt in {', '.join(PROMPTS)}, and its texts share only the "
                    f'word {prompt!r:.40}, as two replies may by chance; add a "prompt"',
                )
            fields.notes[_PLAIN_TEXT_NOTE] += 1
        elif given[0] == "prompt" and has_only_prompts and self._options.parse_special_tokens:
            if type(record["prompt"]) is not str:
                return None
            for key in given[1:]:
                fields.count_unread("pairs", key)
            prompt = fields.text(record["prompt"], '"prompt"')
            texts = [prompt + text for text in texts]
        else:
            return None
        if not prompt:
            raise BadRecord(
                "bad_field",
                f"the pair has no prompt in {', '.join(PROMPTS)}, and its texts begin differently; "
                "--field YOURS=prompt names another field",
            )
        documents: list[Content] = [
            Document([text], default_bos=True, prompt=prompt) for text in texts
        ]
        return Preference(*documents)

    def _prompt(self, record: dict[str, Any], fields: FieldReader) -> list[Turn]:
        given = _prompt_fields(record)
        if given[:2] == ["instruction", "input"]:
            parts = [fields.text(record[key], f'"{key}"') for key in given[:2]]
            record, given = record | {"input": "\n".join(parts)}, given[1:]
        for key in given[1:]:
            fields.count_unread("pairs", key)
        turns = self._turns(record, given[0], Role.USER, fields) if given else []
        if turns and turns[-1].role is Role.ASSISTANT and not turns[-1].text:
            turns.pop()
        return read_history(record, fields) + turns

    def _both_sides(self, record: dict[str, Any], fields: FieldReader) -> list[list[Turn]]:
        """The turns of each side. A reply that only looks like messages stays text."""

        def read(as_text: bool) -> list[list[Turn]]:
            return [self._turns(record, k, Role.ASSISTANT, fields, as_text) for k in self._sides]

        like_messages = [_looks_like_messages(record[key]) for key in self._sides]
        prompts = [record[key] for key in _prompt_fields(record)]
        if not any(like_messages) or not prompts or (all(like_messages) and _is_json(prompts[0])):
            return read(as_text=False)
        if all(like_messages):
            with suppress(BadRecord):
                first, second = sides = read(as_text=False)
                # Two whole dialogues repeat the prompt.
                if first[:1] == second[:1] and first[0].role not in MODEL_ROLES:
                    return sides
        fields.notes["pairs with a reply that looks like messages, read as text"] += 1
        return read(as_text=True)

    def _turns(
        self,
        record: dict[str, Any],
        key: str,
        role: Role,
        fields: FieldReader,
        as_text: bool = False,
    ) -> list[Turn]:
        """Read a text of `role`, one message, a list of messages, or a dialogue in HH's form."""
        value, what, options = record[key], f'"{key}"', self._options
        if _is_json(value) and not as_text:
            value = parse_if_string(value, what)
        if isinstance(value, dict) and not all(isinstance(v, list) for v in value.values()):
            value = [value]
        if isinstance(value, dict | list):
            return read_turns(value, what, fields)
        text = fields.text(value, what)
        if _is_hh(text) and not as_text:
            _, *parts = _HH_TAG.split("\n\n" + text.lstrip())
            return [
                Turn(fields.role(tag), said, tag == "Assistant")
                for tag, said in zip(parts[::2], parts[1::2], strict=True)
            ]
        limit = options.max_context_length if role is Role.USER else options.max_target_length
        text = shortened(text, limit, key, self._tokenizer, fields)
        return [Turn(role, text, trained=role is Role.ASSISTANT)]


def _check_has_no_other_prompt(record: dict[str, Any], sides: tuple[str, str]) -> None:
    """Refuse to take the texts' common start for their prompt, if another field could be that."""
    for key, value in record.items():
        if key in PROMPTS:
            raise BadRecord(
                "bad_field",
                f'the pair\'s "{key}" is empty; if its texts begin with their prompt, '
                f"--field {key}=unused reads them without a template",
            )
        is_prose = isinstance(value, str) and len(value.split(maxsplit=1)) > 1
        if key not in (*sides, "chat_template_kwargs") and (is_prose or type(value) is list):
            raise BadRecord(
                "bad_field",
                f"the pair has no prompt in {', '.join(PROMPTS)}; if {key!r:.40} is one, give "
                "--field YOURS=prompt, and if the texts begin with it, --field YOURS=unused",
            )


def _check_is_one_reply(key: str, side: list[Turn]) -> None:
    """Refuse two answers in a row, or calls without a result between: they may be alternatives."""
    messages: list[set[Role]] = []
    for turn in side:
        if not (turn.same_message and messages):
            messages.append(set())
        messages[-1].add(turn.role)
    repeats = sum(
        Role.TOOL_CALL in first & second or (Role.ASSISTANT in first and _is_answer(first | second))
        for first, second in pairwise(messages)
    )
    if repeats:
        raise _several_replies(key, repeats + 1)


def _is_answer(roles: set[Role]) -> bool:
    return roles <= {Role.ASSISTANT, Role.REASONING}


def _several_replies(key: str, count: int) -> BadRecord:
    return BadRecord(
        "bad_field",
        f'"{key}" has {count} replies in a row, which may be alternatives or one reply; write a '
        "pair for each alternative, or join them into one message",
    )


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The number of items with which both begin."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _prompt_fields(record: dict[str, Any]) -> list[str]:
    return [key for key in PROMPTS if record.get(key) not in (None, "", [])]


def _without_the_reply(
    prompt: list[Turn], sides: list[list[Turn]], fields: FieldReader
) -> list[Turn]:
    """Cut a side off the end of the prompt. Some sets keep the supervised dialogue there."""
    for side in filter(None, sides):
        if len(prompt) > len(side) and _spoken(prompt[-len(side) :]) == _spoken(side):
            fields.notes["prompts that end in one of the two replies, read without it"] += 1
            return prompt[: -len(side)]
    fields.notes["prompts that end in a message of the model, after which a new one begins"] += 1
    return prompt


def _looks_like_messages(value: Any) -> bool:
    """Whether `value` is a string that holds a dialogue, in HH's form or as JSON."""
    return _is_hh(value) or _is_json(value)


def _is_json(value: Any) -> bool:
    """Whether it is a string that starts like one message, or a list of them, in JSON."""
    if type(value) is not str:
        return False
    as_list = "[" + value if value.startswith("{") else value
    return bool(is_json_messages(as_list))


def _is_hh(value: Any) -> bool:
    """Whether `value` is a dialogue in the form of Anthropic's HH data."""
    return type(value) is str and bool(_HH_START.match(value)) and "\n\nAssistant:" in value


def _split_dialogues(
    chosen: list[Turn], rejected: list[Turn]
) -> tuple[list[Turn], list[list[Turn]]]:
    """Return the messages with which two whole dialogues begin, and the rest of each."""
    if _spoken(chosen) == _spoken(rejected):
        raise BadRecord(IDENTICAL_PAIR, "the chosen and the rejected reply are the same")
    fork = _common_length(_spoken(chosen), _spoken(rejected))
    while any(fork < len(side) and side[fork].same_message for side in (chosen, rejected)):
        fork -= 1
    rests = [chosen[fork:], rejected[fork:]]
    if not all(rest and rest[0].role in MODEL_ROLES for rest in rests):
        raise BadRecord(
            "bad_field", "the two dialogues must be the same up to a reply in which they differ"
        )
    return chosen[:fork], rests


def _spoken(turns: list[Turn]) -> list[tuple[Role, str]]:
    """Who says what, which is all that counts when two lists of turns are compared."""
    return [(turn.role, turn.text) for turn in turns]
