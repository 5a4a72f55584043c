"""Converts tool lists and tool calls to OpenAI's form, however a record writes them.

Chat templates expect that form. Anthropic, Bedrock and Gemini each have their own.
"""

import json
from contextlib import suppress
from typing import Any

from pulse_train.data.formats.conversation import BadRecord
from pulse_train.data.formats.fields import check_unicode, first_of, parse_if_string
from pulse_train.data.readers.json_text import parse

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_DECLARATIONS = ("functionDeclarations", "function_declarations")
#: The names under which the services keep the schema of a tool's arguments.
_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Read a record's `tools`: one tool or a list, as objects or as JSON text."""
    tools = parse_if_string(value, '"tools"')
    if not tools:
        return None
    tools = tools if isinstance(tools, list) else [tools]
    tools = [parse_if_string(tool, "a tool") for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("bad_field", f'"tools" must be a list of objects, not {value!r:.40}')
    to_json(tools, '"tools"')
    return [each for tool in tools for each in _openai_tools(tool)] or None


def _openai_tools(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the tools in one entry of a tool list. An entry of Gemini's holds several."""
    if "function" in tool:
        return [tool]
    filled = {key: value for key, value in tool.items() if value is not None}
    declarations = first_of(tool, _DECLARATIONS)
    if declarations is not None:
        functions = [_function(each) for each in _objects(declarations)]
        # Gemini's built-in tools, such as its search, may stand beside the functions.
        functions += [{key: value} for key, value in filled.items() if key not in _DECLARATIONS]
    elif "toolSpec" in filled:
        functions = [_function(each) for each in _objects(filled["toolSpec"])]
    elif "input_schema" in filled:
        functions = [_function(filled)]
    else:
        functions = [] if filled.keys() == {"cachePoint"} else [tool]
    return [{"type": "function", "function": function} for function in functions]


def _objects(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord("bad_field", f"a tool must be an object, not {value!r:.40}")
    return items


def _function(definition: dict[str, Any]) -> dict[str, Any]:
    """One function's definition, with its keys named and ordered as at OpenAI."""
    schema = first_of(definition, ("parameters", *_SCHEMAS))
    if isinstance(schema, dict) and schema.keys() == {"json"}:
        schema = schema["json"]
    # The order of the keys shows in the tokens, and this is OpenAI's.
    function = dict.fromkeys(("name", "description")) | {"parameters": None} | definition
    function["parameters"] = _lower_case_types(schema)
    dropped = (*_SCHEMAS, "type", "cache_control")
    return {key: v for key, v in function.items() if v is not None and key not in dropped}


def _lower_case_types(schema: Any) -> Any:
    """Write a schema's types in lower case. Gemini has `OBJECT` where templates expect `object`."""
    if isinstance(schema, list):
        return [_lower_case_types(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            result[key] = value.lower()
        elif key in ("items", "anyOf", "any_of", "additionalProperties"):
            result[key] = _lower_case_types(value)
        elif key in ("properties", "defs", "$defs") and isinstance(value, dict):
            result[key] = {name: _lower_case_types(each) for name, each in value.items()}
    return result


def with_tool_list(instruction: str | None, tools: list[dict[str, Any]] | None) -> str:
    """Append the tool list to the instruction, for a template that does not render tools."""
    if not tools:
        return instruction or ""
    tool_list = "You can call these tools: " + to_json([t["function"] for t in tools], '"tools"')
    return f"{instruction}\n\n{tool_list}" if instruction else tool_list


def call_text(call: Any) -> str:
    """Write a call as `{"name": …, "arguments": …}`. Arguments in a JSON string are parsed."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("bad_field", f"a tool call needs a name, and {call!r:.60} has none")
    plain = {"name": function["name"], "arguments": _arguments(function, call)}
    return to_json(plain, "a tool call")


def _arguments(function: dict[str, Any], call: dict[str, Any]) -> Any:
    """A call's arguments, which may be in its `function` or beside it."""
    what = f"the arguments field of {function['name']!r:.40}"
    value = first_of(function, _ARGUMENTS)
    if value is None:
        value = first_of(call, _ARGUMENTS)
    if value is None:
        for key, other in function.items():
            if isinstance(other, dict | str) and str(other).startswith(("{'", '{"')):
                raise BadRecord("bad_field", f'{what} is missing; name {key!r:.40} "arguments"')
    arguments = parse_if_string(value, what)
    # Some exports encode an object as JSON text, and then encode that text again.
    decoded = arguments
    with suppress(BadRecord):
        while isinstance(decoded, str):
            decoded = parse(decoded)
    if isinstance(decoded, dict):
        return decoded
    return {} if arguments is None else arguments


def parse_calls(text: str) -> list[dict[str, Any]] | None:
    """Parse the text of a tool-call turn as JSON calls. Return None if it is other text."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value = parse(text)
        calls = value if isinstance(value, list) else [value]
        if all(map(_is_call, calls)):
            return [json.loads(call_text(call)) for call in calls] or None
    except BadRecord:
        pass
    return None


def _is_call(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    # A list under "args" is rather the words of a shell command.
    arguments = "args" if isinstance(value.get("args"), dict) else "arguments"
    return value.keys() <= {"name", arguments}


def to_json(value: Any, what: str) -> str:
    """Write JSON as the `tojson` filter of a chat template does."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise BadRecord("bad_field", f"{what} is not JSON: {error}") from None
    check_unicode(text, what)
    return text
