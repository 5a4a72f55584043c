"""`pulse-train chat`: talk to a model or a run in the terminal.

transformers generates the replies, from the merged weights. The prompts are written by the same
template code as in training.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging

from pulse_train.checkpoint.export import published_entries
from pulse_train.checkpoint.portable import stop_ids_of
from pulse_train.config.commands import ChatConfig
from pulse_train.config.data import RecordOptions
from pulse_train.config.runs import RunOptions
from pulse_train.data.formats.conversation import BadRecord
from pulse_train.data.formats.tools import read_tools
from pulse_train.data.readers.json_text import parse
from pulse_train.data.templates.choice import choose_template
from pulse_train.data.templates.dialogue import Dialogue, reply_text
from pulse_train.data.tokenization.tokenizer import Tokenizer
from pulse_train.distributed.device import claim_device, has_bf16
from pulse_train.errors import UserError
from pulse_train.launch.environment import ProcessInfo
from pulse_train.limits import read_bytes
from pulse_train.printing import show, visible
from pulse_train.run.newest_state import newest_model
from pulse_train.weights.model_source import ModelSource


def chat(config: ChatConfig) -> None:
    options = RecordOptions(template="chat", chat_template_kwargs=config.chat_template_kwargs)
    tools = _read_tools(config.tools) if config.tools else None
    with newest_model(RunOptions(model=config.model, revision=config.revision)) as source:
        if not source.tokenizer.pretrained.chat_template:
            raise UserError(
                f"{config.model} has no chat template. Give a model trained on dialogues."
            )
        template = choose_template(options, source.tokenizer, lambda: False)
        model = _load(source)
    torch.manual_seed(config.seed)
    dialogue = opening = Dialogue(template, config.instruction, tools)
    results: list[str] = []
    for line in [config.prompt] if config.prompt else _lines(bool(tools)):
        command, _, result = line.partition(" ")
        if tools and command == "/tool+":
            results.append(result)
            continue
        try:
            if line == "/reset":
                dialogue = opening
            elif line == "/help" and not config.prompt:
                show(_commands(bool(tools)), file=sys.stderr)
            elif tools and command == "/tool":
                dialogue = _answer(dialogue.with_results([*results, result]), model, source, config)
            else:
                dialogue = _answer(dialogue.with_question(line), model, source, config)
        except BadRecord as error:
            if config.prompt:
                raise UserError(f"--prompt: {error}.") from None
            show(f"That turn is left out: {error}. /reset starts again.", file=sys.stderr)
        results = []


def _read_tools(name: str) -> list[dict[str, Any]]:
    """Read a list in any form that a record's `tools` may have, or a record that has one."""
    try:
        value = parse(read_bytes(Path(name).expanduser()).decode("utf-8-sig"))
        tools = read_tools(value.get("tools", value) if isinstance(value, dict) else value)
    except OSError as error:
        raise UserError(f"--tools {name}: {error.strerror}. Give a JSON file.") from None
    except (BadRecord, UnicodeError) as error:
        raise UserError(f"--tools {name}: {error}. Give a JSON list of tools.") from None
    functions = [tool["function"] for tool in tools or []]
    if not tools or not all(isinstance(each, dict) and each.get("name") for each in functions):
        raise UserError(
            f"--tools {name} must list tools that each have a name, as in "
            '[{"name": "weather", "description": "...", "parameters": {...}}].'
        )
    return tools


def _commands(has_tools: bool) -> str:
    answers = "/tool RESULT answers a call; " if has_tools else ""
    return f"{answers}/reset starts again; /exit or Ctrl-D ends."


def _lines(has_tools: bool) -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` line editing.)
        print(_commands(has_tools))
    with suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            if line == "/exit":
                return
            if line.strip():
                yield line


def _load(source: ModelSource) -> Any:
    """Build transformers' language model, without a vision encoder, from the merged weights."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    device, spec = claim_device(ProcessInfo()), source.spec
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    state = {}
    for entry in published_entries(spec, source.merged, lambda _: dtype):
        if entry.name == spec.head_weight:
            name = "lm_head.weight"
        else:
            name = f"model.{entry.name.removeprefix(spec.prefix)}"
        state[name] = entry.whole()
    config = deepcopy(spec.hf_config)
    config.tie_word_embeddings = spec.tied
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # transformers' usual product for experts fails unless each row is a multiple of 16 bytes.
    ragged = spec.num_experts and (spec.expert_size % 8 or spec.hidden_size % 8)
    experts = {"experts_implementation": "eager"} if ragged else {}
    model = kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype, **experts)
    return model.to(device)


class _Printer:
    """A streamer for `generate`. It prints each character as soon as all its bytes are there."""

    def __init__(self, tokenizer: Tokenizer, stops: list[int], specials: bool) -> None:
        self._tokenizer, self._stops, self._specials = tokenizer, stops, specials
        #: The reply, without the token that ends it.
        self.ids: list[int] = []
        self._printed = 0

    def put(self, ids: Tensor) -> None:
        # The prompt comes first, and is the only one with two dimensions.
        if ids.ndim == 1 and int(ids) not in self._stops:
            self.ids.append(int(ids))
            self._print(self._text().rstrip("\ufffd"))

    def end(self) -> None:
        self._print(self._text())
        print(flush=True)

    def _text(self) -> str:
        return reply_text(self._tokenizer, self.ids, self._specials)

    def _print(self, text: str) -> None:
        print(visible(text[self._printed :]), end="", flush=True)
        self._printed = max(self._printed, len(text))


def _answer(dialogue: Dialogue, model: Any, source: ModelSource, config: ChatConfig) -> Dialogue:
    """Print the model's turns, until it is the user's or a tool's turn. Raises `BadRecord`."""
    tokenizer, left = source.tokenizer, config.max_new_tokens
    stops = [*stop_ids_of(source.generation), *dialogue.template.stop_ids, tokenizer.eos_id]
    sampling = {"temperature": config.temperature, "top_p": config.top_p, "top_k": 0}
    while dialogue.awaits_reply and left > 0:
        prompt = dialogue.prompt()
        most = min(source.spec.max_length - len(prompt), left)
        if most < 1:
            raise BadRecord("too_long", "that is more than the model has positions for")
        # A call may consist of special tokens.
        printer = _Printer(tokenizer, stops, specials=bool(dialogue.tools))
        inputs = torch.tensor([prompt], device=model.device)
        output = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=most,
            eos_token_id=stops,
            pad_token_id=stops[0],
            streamer=printer,
            do_sample=config.temperature > 0,
            **(sampling if config.temperature else {}),
        )
        dialogue = dialogue.with_reply(prompt, printer.ids)
        left -= len(printer.ids) + 1
        if int(output[0, -1]) not in stops:
            print(f"(cut off after {most} tokens; see --max-new-tokens)", file=sys.stderr)
            break
    return dialogue
