"""`pulse-train chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, TextStreamer
from transformers.utils import logging

from pulse_train.checkpoint.export import published_entries
from pulse_train.config.data import template_arguments
from pulse_train.config.runs import RunOptions
from pulse_train.config.tools import ChatConfig
from pulse_train.data.templates.prompt import prompt_ids
from pulse_train.distributed.device import claim_device, has_bf16
from pulse_train.errors import UserError
from pulse_train.launch.environment import ProcessInfo
from pulse_train.printing import visible
from pulse_train.training.newest_state import newest_model
from pulse_train.weights.model_source import ModelSource


def chat(config: ChatConfig) -> None:
    arguments = template_arguments(config.chat_template_kwargs)
    with newest_model(RunOptions(model=config.model, revision=config.revision)) as source:
        tokenizer = source.tokenizer
        if not tokenizer.pretrained.chat_template:
            raise UserError(
                f"{config.model} has no chat template. Give a model trained on dialogues."
            )
        model = _load(source)
    torch.manual_seed(config.seed)
    opening = [{"role": "system", "content": config.instruction}] if config.instruction else []
    messages = list(opening)
    for line in [config.prompt] if config.prompt else _lines():
        if line == "/reset":
            messages = list(opening)
            continue
        ids = prompt_ids(tokenizer, [*messages, {"role": "user", "content": line}], arguments)
        room = source.spec.max_length - len(ids)
        if room < 1:
            print(
                "That is more than the model has positions for. /reset starts again.",
                file=sys.stderr,
            )
            continue
        reply = _reply(model, source, ids, config, min(room, config.max_new_tokens))
        messages += [{"role": "user", "content": line}, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` line editing.)
        print("/reset starts again; /exit or Ctrl-D ends.")
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "")) != "/exit":
            if line.strip():
                yield line


def _load(source: ModelSource) -> Any:
    """Build transformers' language model, without any tower, from the merged weights."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    device, spec = claim_device(ProcessInfo()), source.spec
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    state = {}
    for entry in published_entries(spec, source.merged, lambda _: dtype):
        inner = entry.name.removeprefix(spec.prefix)
        state["lm_head.weight" if entry.name == spec.head_weight else f"model.{inner}"] = (
            entry.whole()
        )
    config = deepcopy(spec.hf_config)
    config.tie_word_embeddings = spec.tied
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # transformers' usual product for experts fails unless each row is a multiple of 16 bytes.
    ragged = spec.num_experts and (spec.expert_size % 8 or spec.hidden_size % 8)
    experts = {"experts_implementation": "eager"} if ragged else {}
    model = kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype, **experts)
    return model.to(device)


class _Printer(TextStreamer):
    """Prints a reply while it is generated, without the space that follows a role's tag."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.reply, self._opened = "", False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text and not self._opened:
            text, self._opened = text.removeprefix(" "), True
        self.reply += text
        print(visible(text), end="\n" if stream_end else "", flush=True)


def _reply(model: Any, source: ModelSource, ids: list[int], config: ChatConfig, most: int) -> str:
    stops = source.generation.get("eos_token_id") or []
    stops = [*(stops if isinstance(stops, list) else [stops]), source.tokenizer.eos_id]
    sampling = {"temperature": config.temperature, "top_p": config.top_p, "top_k": 0}
    printer = _Printer(source.tokenizer.pretrained)
    inputs = torch.tensor([ids], device=model.device)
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
    if int(output[0, -1]) not in stops:
        print(f"(cut off after {most} tokens; see --max-new-tokens)", file=sys.stderr)
    return printer.reply
