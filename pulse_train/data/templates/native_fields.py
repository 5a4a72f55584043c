"""Handles the fields that only the template of one model family reads.

Olmo keeps its tools in a message's `functions` and its calls in `function_calls`, and Phi-4 keeps
its tools in a message's `tools`. Under another template they become ordinary tools and calls.
"""

import ast
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pulse_train.data.formats.conversation import (
    LOST_PIECE,
    MODEL_ROLES,
    BadRecord,
    Conversation,
    Notes,
    Role,
    Turn,
    unread_note,
)
from pulse_train.data.formats.documents import read_documents
from pulse_train.data.formats.fields import unused_hint
from pulse_train.data.formats.tools import call_text, parse_calls, read_tools, to_json

UNREAD_ARGUMENTS_NOTE = "left out: template arguments that the template does not take"
_TOOL_FIELDS = ("functions", "tools", "additional_tools")
CONVERTIBLE_FIELDS = (*_TOOL_FIELDS, "function_calls")
#: The arguments of a template that hold tools or an instruction, as in SmolLM3's data.
_ESSENTIAL_ARGUMENTS = ("tools", "xml_tools", "python_tools", "custom_instructions")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
#: Python's parser needs a hundred times the memory of its input.
_MAX_CALL_CHARACTERS = 1_000_000

#: Says whether the template writes a field, given a turn, the field's name and its value.
Writes = Callable[[Turn, str, Any], bool]


def for_template(conversation: Conversation, writes: Writes, notes: Notes) -> Conversation:
    """Convert the fields that the template does not write, or else count them."""
    documents = (conversation.template_arguments or {}).get("documents")
    if documents:
        documents = conversation.documents or read_documents(documents)
        conversation = replace(conversation, documents=documents)
    opening = conversation.instruction_turn
    if not opening and not any(turn.native for turn in conversation.turns):
        return conversation
    tools = list(conversation.tools or [])
    turns: list[Turn] = []
    for turn in filter(None, [opening, *conversation.turns]):
        if not turn.native:
            turns.append(turn)
            continue
        kept, calls = {}, []
        for key, value in turn.native.fields.items():
            if writes(turn, key, value):
                to_json(value, f'"{key}"')
                kept[key] = value
            elif key in _TOOL_FIELDS:
                tools += [tool for tool in _tools(key, value) if tool not in tools]
            elif key == "function_calls" and turn.role in MODEL_ROLES:
                calls = _calls(value)
            else:
                notes[unread_note("messages", key)] += 1
        turn = replace(turn, native=replace(turn.native, fields=kept))
        call_turns = [
            Turn(Role.TOOL_CALL, call_text(call), turn.trained, True, weight=turn.weight)
            for call in calls
        ]
        if call_turns and not turn.text:
            call_turns[0].same_message, call_turns[0].native = turn.same_message, turn.native
            turns += call_turns
        else:
            turns += [turn, *call_turns]
    opening = turns.pop(0) if opening else None
    return replace(conversation, turns=turns, tools=tools or None, instruction_turn=opening)


def count_unread_arguments(
    conversation: Conversation, taken: Collection[str], notes: Notes
) -> None:
    """Count the record's arguments that the template does not take. Raises `BadRecord`."""
    for name, value in (conversation.template_arguments or {}).items():
        if name in taken or name == "documents":
            continue
        if name not in _ESSENTIAL_ARGUMENTS:
            notes[UNREAD_ARGUMENTS_NOTE] += 1
        elif value:
            raise BadRecord(
                LOST_PIECE,
                f'the template does not take the argument "{name}", which the replies rest on; '
                'move it to the record\'s "tools" or "system"',
            )


def _tools(key: str, value: Any) -> list[dict[str, Any]]:
    try:
        return read_tools(value) or []
    except BadRecord:
        raise BadRecord(
            LOST_PIECE,
            f'the template does not write a message\'s "{key}", and it is no JSON list of tools; '
            'give the record "tools"' + unused_hint(key),
        ) from None


def _calls(value: Any) -> list[dict[str, Any]]:
    """Read calls in JSON, or in Python's form, such as `tide(port="Hull")`, with one a line."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    calls = parse_calls(value)
    if calls:
        return calls
    if len(value) <= _MAX_CALL_CHARACTERS:
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return [_python_call(line) for line in ast.parse(value.strip()).body]
    raise BadRecord(
        LOST_PIECE,
        'the template does not write "function_calls", and they are no calls with named '
        'arguments; give the message "tool_calls"',
    )


def _python_call(line: ast.stmt) -> dict[str, Any]:
    call = line.value if isinstance(line, ast.Expr) else None
    if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
        raise ValueError("no call with named arguments")
    values = {k.arg: ast.literal_eval(_JsonConstants().visit(k.value)) for k in call.keywords}
    return {"name": ast.unparse(call.func), "arguments": values}


class _JsonConstants(ast.NodeTransformer):
    """Reads `true`, `false` and `null` in a Python call, since Olmo writes its values as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
