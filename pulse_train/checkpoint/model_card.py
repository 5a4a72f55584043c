"""The model card. It is meant to be published, so it has only chosen settings and no full paths."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from pulse_train.checkpoint.format import Checkpoint
from pulse_train.config.objective import ObjectiveOptions
from pulse_train.config.options import flag
from pulse_train.config.rope import ROPE_FIELDS
from pulse_train.hub import ModelFolder

CARD = "README.md"
#: The part of a card from this heading on describes the run. A merged model keeps that part.
_TRAINING = "\n## Training with pulse-train\n"
#: These settings are shown where they are on.
_SETTINGS = (
    *("data_path", "train_datasets", "split", "tokenizer", "adapter", "load", "template"),
    *("train_on", "add_bos", "seq_length", "overlong", "global_batch_size", "rampup_batch_size"),
    *("epochs", "train_iters", "train_samples", "train_tokens", "seed", "fp32", "bf16", "fp16"),
    *("optimizer", "lr", "min_lr", "lr_decay_style", "lr_decay_iters", "lr_warmup_iters"),
    *("lr_warmup_fraction", "adam_beta1", "adam_beta2", "adam_eps", "weight_decay", "clip_grad"),
    *("attention_dropout", "hidden_dropout", "bpe_dropout", "neftune_noise_alpha"),
    *("router_aux_loss_coef", "router_aux_loss_scope", *ROPE_FIELDS),
    *("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules"),
    *("modules_to_save", "quantize", "objective", "reference_model", *ObjectiveOptions.LOSS_FIELDS),
)
_PEFT_USAGE = """
## Use

peft stops at the end tokens of the base model, so give it this adapter's generation config.

```python
{}
model.generation_config = GenerationConfig.from_pretrained(folder)
```
"""
_LOADING = """\
from peft import AutoPeftModelForCausalLM
from transformers import GenerationConfig

model = AutoPeftModelForCausalLM.from_pretrained(folder)"""
#: peft's own choice of a class may leave the towers out, and its modules then have other names.
_LOADING_WITH_TOWERS = """\
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, GenerationConfig

config = PeftConfig.from_pretrained(folder)
base = AutoModelForImageTextToText.from_pretrained(
    config.base_model_name_or_path, revision=config.revision
)
model = PeftModel.from_pretrained(base, folder)"""
_LOADING_WITH_ROPE = """\
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, {auto}, GenerationConfig

config = PeftConfig.from_pretrained(folder)
# The adapter was trained with other RoPE settings than the base's own, which peft would use.
extended = AutoConfig.from_pretrained(folder, subfolder="base")
base = {auto}.from_pretrained(
    config.base_model_name_or_path, revision=config.revision, config=extended
)
model = PeftModel.from_pretrained(base, folder)"""


def card_head(
    base: ModelFolder | None,
    adapter: bool,
    load: str | None = None,
    towers: bool = False,
    own_rope: bool = False,
) -> bytes:
    """Return the card's metadata and its first lines. `load` is the value of `--load`."""
    metadata: dict[str, Any] = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["pulse-train", *["lora"] * adapter],
    }
    origin = f"the checkpoint {_code(load)}" if load else "random weights"
    if base:
        origin = _code(base.name)
        if base.commit:
            metadata["base_model"] = base.name
            origin += f" at commit {_code(base.commit)}"
    kind = "LoRA adapter" if adapter else "model"
    text = f"---\n{yaml.safe_dump(metadata)}---\n\n# Model card\n\n"
    loading = _LOADING_WITH_TOWERS if towers else _LOADING
    if own_rope:
        auto = "AutoModelForImageTextToText" if towers else "AutoModelForCausalLM"
        loading = _LOADING_WITH_ROPE.format(auto=auto)
    usage = _PEFT_USAGE.format(loading)
    return f"{text}This {kind} was trained from {origin}.\n{usage * adapter}".encode()


def card_of(checkpoint: Checkpoint, head: bytes | None, adapter: bool) -> bytes:
    """Return the whole card. A checkpoint of the first release has stored no `head`."""
    config, progress = checkpoint.manifest["config"], checkpoint.manifest["progress"]
    if head is None:
        name = None if config["from_scratch"] else config["model"]
        base = ModelFolder(name, "--model", Path(name)) if name else None
        head = card_head(base, adapter, config["load"])
    data = [
        (
            _code(name),
            _code(source),
            *(f"{own[key]:,}" for key in ("records", "accepted", "tokens")),
        )
        for name, facts in data_sets(checkpoint).items()
        for source, own in facts["sources"].items()
    ]
    lines, shown = _scores(checkpoint), ["loss", "perplexity"]
    if any("examples" in line for line in lines):
        shown[1:] = [key for key in ["reward_accuracy"] if key in lines[-1]]
    scores = [
        (_code(line["name"]), line["iteration"], *(_number(line.get(key)) for key in shown))
        for line in lines
    ]
    if config.get("objective", "sft") != "sft":
        config = config | {"overlong": "drop"}
    if not config.get("router_aux_loss_coef"):
        config = config | {"router_aux_loss_scope": None}
    settings = [(_code(flag(key)), _value(config[key])) for key in _SETTINGS if config.get(key)]
    own_loss = checkpoint.manifest["identity"].get("objective") != config.get("objective")
    text = (
        f"{_TRAINING}\nThese are the weights after step {progress['iteration']:,}. The run had "
        f"then seen {progress['samples']:,} samples with {progress['tokens']:,} tokens.\n"
        + f"It began with the weights of {_code(config['load'])}.\n"
        * bool(config["load"] and config["finetune"])
        + "A Python function took the place of the objective's loss.\n" * own_loss
        + _table(
            "Data at the run's last start", ["set", "source", "read", "accepted", "tokens"], data
        )
        + _table("Scores", ["set", "step", *shown], scores)
        + _table("Settings", ["flag", "value"], settings)
    )
    return head + text.encode()


def training_part(card: Path) -> bytes:
    """Return what a card of ours says about its run. Any other file gives nothing."""
    content = card.read_bytes() if card.is_file() else b""
    return b"".join(content.partition(_TRAINING.encode())[1:])


def data_sets(checkpoint: Checkpoint) -> dict[str, Any]:
    """The account of each data set, or nothing if the checkpoint has left its run directory."""
    with suppress(ValueError, KeyError, TypeError):
        return json.loads(_run_file(checkpoint, "data.json"))["sets"]
    return {}


def _scores(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Each set's score before training, and its newest score up to this checkpoint."""
    found = {}
    for text in _run_file(checkpoint, "eval.jsonl").splitlines():
        with suppress(ValueError):  # A run that is still going may have written half a line.
            line = json.loads(text)
            if line["iteration"] <= checkpoint.iteration:
                found[line["name"], line["iteration"] > 0] = line
    return list(found.values())


def _run_file(checkpoint: Checkpoint, name: str) -> bytes:
    parent = checkpoint.folder.parent
    path = parent.parent / name
    return path.read_bytes() if parent.name == "checkpoints" and path.is_file() else b""


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows)]
    return f"\n### {title}\n\n{''.join(lines)}" if len(lines) > 2 else ""


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4f}"


def _value(value: object) -> str:
    return " ".join(map(_code, value)) if isinstance(value, list) else _code(value)


def _code(value: object) -> str:
    """Show a user's text as Markdown code. Of a full path or a URL, only the last part is shown."""
    text = str(value)
    if "://" in text:
        text = text.partition("?")[0].rpartition("@")[2].rstrip("/").rpartition("/")[2]
    elif re.search(r"(^|[\s=:])[/~]|\.\./", text):
        text = text.rstrip("/").rpartition("/")[2]
    # A backtick would end the code, a bar the table's cell, and a line break the table.
    shown = (c if c.isprintable() and c not in "`|" else f"\\u{ord(c):04x}" for c in text)
    return f"`{''.join(shown) or ' '}`"
