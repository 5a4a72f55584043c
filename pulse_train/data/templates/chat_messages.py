"""Converts a conversation to the messages that a chat template takes."""

from dataclasses import dataclass
from typing import Any

from pulse_train.data.formats.conversation import MODEL_ROLES, Conversation, Notes, Role, Turn
from pulse_train.data.formats.tools import call_text, parse_calls
from pulse_train.data.templates.completeness import REASONING, left_out_note
from pulse_train.data.templates.dialect import GIVEN_PARTS
from pulse_train.data.templates.probing import TemplateBehavior
from pulse_train.data.templates.reasoning import THINK, THINK_END, set_reasoning, split_think_block
from pulse_train.data.templates.rendering import Message, Renderer

CALLS_AS_TEXT_NOTE = "commands written as replies, as the template has no place for them"
_ROLES = {Role.SYSTEM: "system", Role.USER: "user", Role.TOOL: "tool"}


@dataclass
class Chat:
    """The arguments of `apply_chat_template` for one conversation."""

    #: In OpenAI's form. A reply also has the key `trained`, which no template reads.
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    documents: list[dict[str, Any]] | None = None

    def replies(self, trained: bool) -> list[int]:
        """The indices of the replies that are trained, or of those that are not."""
        return [n for n, message in enumerate(self.messages) if message.get("trained") is trained]

    def escaped(self, renderer: Renderer) -> "Chat":
        """Keep each special token as text, except for the tags of a reply's `<think>` block."""
        chat = Chat(*renderer.escape([self.messages, self.tools, self.documents]))
        for given, message in zip(self.messages, chat.messages, strict=True):
            if given["role"] == "assistant" and split_think_block(given["content"]):
                reasoning, _, text = given["content"].partition(THINK_END)
                reasoning = THINK.join(renderer.escape(reasoning.split(THINK, 1)))
                message["content"] = reasoning + THINK_END + renderer.escape(text)
        return chat


def to_chat(conversation: Conversation, behavior: TemplateBehavior, notes: Notes) -> Chat:
    """Group the turns into messages, under the role names that this template knows."""
    messages: list[Message] = []
    if conversation.instruction is not None:
        opening = conversation.instruction_turn or Turn(Role.SYSTEM, "", False)
        messages.append(_context_message(opening, behavior) | {"content": conversation.instruction})
    for group in _group_by_message(conversation.turns):
        turn = group[0]
        response = turn.native and turn.native.tool_response
        follows_calls = bool(messages) and "tool_calls" in messages[-1]
        if response and behavior.responses_field and follows_calls:
            messages[-1].setdefault("tool_responses", []).append(response)
        elif turn.role not in MODEL_ROLES:
            messages.append(_context_message(turn, behavior))
        elif behavior.reasoning or not _is_only_reasoning(group):
            messages.append(_native_keys(group) | _reply(group, behavior, notes))
        else:
            # The message is only reasoning, so the template would write an empty reply.
            notes[left_out_note(REASONING)] += len(group)
    return Chat(messages, conversation.tools, conversation.documents)


def role_name(turn: Turn, behavior: TemplateBehavior) -> str:
    """The role under which the template gets this turn."""
    native = turn.native and turn.native.role
    if native == "developer" and turn.role is Role.SYSTEM and behavior.developer_role:
        return "developer"
    if native == "environment" and turn.role is Role.TOOL and behavior.environment_role:
        return "environment"
    return _ROLES.get(turn.role, "assistant")


def _context_message(turn: Turn, behavior: TemplateBehavior) -> Message:
    """A message in which the model does not speak."""
    message = {"role": role_name(turn, behavior), "content": turn.text, **(turn.details or {})}
    return _native_keys([turn]) | message if turn.native else message


def _is_only_reasoning(turns: list[Turn]) -> bool:
    has_calls = "function_calls" in _native_keys(turns)
    return not has_calls and all(turn.role is Role.REASONING for turn in turns)


def _native_keys(turns: list[Turn]) -> Message:
    keys: Message = {}
    for turn in turns:
        if turn.native:
            keys |= turn.native.fields
            if turn.native.parts:
                keys[GIVEN_PARTS] = turn.native.parts
    return keys


def _group_by_message(turns: list[Turn]) -> list[list[Turn]]:
    groups: list[list[Turn]] = []
    for turn in turns:
        if turn.same_message and groups:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return groups


def _reply(turns: list[Turn], behavior: TemplateBehavior, notes: Notes) -> Message:
    """The assistant's message that these turns of reasoning, text and tool calls make."""
    message: Message = {"role": "assistant", "trained": bool(turns[0].trained)}
    parsed_calls = {
        turn.text: parse_calls(turn.text) for turn in turns if turn.role is Role.TOOL_CALL
    }
    # If calls become text anyway, those that the user spelt in another way keep their spelling.
    has_form = behavior.calls or behavior.calls_field or behavior.call_tags
    as_calls = has_form or all(
        parsed and text == call_text(parsed[0]) for text, parsed in parsed_calls.items()
    )
    texts, thoughts, calls = [], [], []
    for turn in turns:
        if turn.role is Role.ASSISTANT:
            texts.append(turn.text)
            message |= turn.details or {}
        elif turn.role is Role.REASONING:
            thoughts.append(turn.text)
        elif as_calls and parsed_calls[turn.text]:
            for function in parsed_calls[turn.text] or []:
                calls.append({"type": "function", "function": function, **(turn.details or {})})
        else:
            notes[CALLS_AS_TEXT_NOTE] += 1
            texts.append(turn.text)
    set_reasoning(message, "\n".join(thoughts))
    if calls:
        message["tool_calls"] = calls
    return message | {"content": "\n".join(texts)}
