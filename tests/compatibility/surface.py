"""The public surface of the installed pulse-train, as JSON."""

import contextlib
import dataclasses
import inspect
import json
import os
import sys
import types
import typing
from importlib import import_module

import pulse_train
from pulse_train.cli import COMMANDS
from tests.support.ranks import on_ranks

#: The names in docs/migrating.md. A release that adds to them adds them here.
MEGATRON = {
    "megatron": ["get_args", "get_num_microbatches", "get_timers", "get_tokenizer", "print_rank_0"],
    "megatron.model": ["LlamaModel", "LlamaModelPipe"],
    "megatron.training": ["pretrain", "pretrain_with_dataloader"],
    "megatron.utils": [
        "average_losses_across_data_parallel_group",
        "get_ltor_masks_and_position_ids",
    ],
    "megatron.data.hfdatasets_helper": ["mkdir_json_dataset"],
    "megatron.data.gpt_dataset": ["build_train_valid_test_datasets"],
    "megatron.mpu": ["broadcast_data"],
}
AXES = ("data_parallel", "tensor_model_parallel", "pipeline_model_parallel", "model_parallel")
#: These show no signature of their own, so they are called.
MPU_CALLS = [
    *(f"get_{axis}_{what}" for axis in AXES for what in ("group", "rank", "world_size")),
    "get_tensor_model_parallel_src_rank",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
]
SCRIPT_FLAGS = (
    "--model base --data-path data/a.jsonl --train-iters 1 --seq-length 64 "
    "--reset-position-ids --reset-attention-mask --eod-mask-loss"
)


def surface(stored):
    """`stored` is a copy of a release's folder of that name."""
    found = {
        "python": {name: _describe(getattr(pulse_train, name)) for name in pulse_train.__all__},
        "commands": {name: _options(_config_class(name)) for name in COMMANDS},
        # In a process of its own, since importing megatron_patches changes `megatron` for good.
        **on_ranks(1, _megatron, stored)[0],
    }
    return json.loads(json.dumps(found))


def _config_class(command):
    module, name = COMMANDS[command].config.split(":")
    return getattr(import_module(f"pulse_train.{module}"), name)


def _options(config_class):
    """Each field, which is a flag, a config key and a keyword argument."""
    hints = typing.get_type_hints(config_class)
    return {f.name: _option(f, hints[f.name]) for f in dataclasses.fields(config_class)}


def _option(field, kind):
    rules, found = field.metadata["option"], {}
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        found["nullable"] = True
        kind = next(each for each in typing.get_args(kind) if each is not types.NoneType)
    if typing.get_origin(kind) is list:
        found["many"] = True
        (kind,) = typing.get_args(kind)
    if typing.get_origin(kind) is typing.Literal:
        found["choices"] = typing.get_args(kind)
        kind = type(found["choices"][0])
    found["type"] = kind.__name__
    if field.default_factory is not dataclasses.MISSING:
        found["default"] = field.default_factory()
    elif field.default is not dataclasses.MISSING:
        found["default"] = field.default
    for name in ("aliases", "positional"):
        if getattr(rules, name):
            found[name] = getattr(rules, name)
    for name in ("minimum", "above", "below", "maximum"):
        if getattr(rules, name) is not None:
            found[name] = getattr(rules, name)
    return found


def _describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": _parameters(thing)}
    if issubclass(thing, BaseException):
        return {"bases": [base.__name__ for base in thing.__mro__ if base.__module__ == "builtins"]}
    if hasattr(thing, "forward"):
        methods = {"parameters": thing.__init__}
        if thing.__name__ == "LlamaModel":
            methods["forward"] = thing.forward
        return {key: _parameters(method)[1:] for key, method in methods.items()}
    if not dataclasses.is_dataclass(thing):
        return {"parameters": _parameters(thing)}
    if "option" in dataclasses.fields(thing)[0].metadata:
        return {"options": _options(thing)}
    properties = inspect.getmembers(thing, lambda member: isinstance(member, property))
    attributes = [field.name for field in dataclasses.fields(thing)] + [n for n, _ in properties]
    return {"parameters": _parameters(thing), "attributes": attributes}


def _parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": _plain(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def _plain(value):
    return value if isinstance(value, str | int | float | list | dict | None) else repr(value)


class _SeenEnough(BaseException):
    """Not an `Exception`, for which the driver would end the process."""


def _megatron(stored):
    import_module("megatron_patches")
    import megatron
    from megatron.training import pretrain_with_dataloader

    found = {
        "megatron": {
            f"{module}.{name}": _describe(getattr(import_module(module), name))
            for module, names in MEGATRON.items()
            for name in names
        }
    }

    def model_provider(*_, **__):
        args = {name: _plain(value) for name, value in vars(megatron.get_args()).items()}
        # A temporary file.
        args["deepspeed_config"] = os.path.isfile(args["deepspeed_config"])
        answers = {name: getattr(megatron.mpu, name)() for name in MPU_CALLS}
        tokenizer = megatron.get_tokenizer()
        found["script"] = {
            "args": args,
            "mpu": {name: "group" in name or value for name, value in answers.items()},
            "microbatches": megatron.get_num_microbatches(),
            "tokenizer": {
                "eod": tokenizer.eod,
                "vocab_size": tokenizer.vocab_size,
                "tokenize": tokenizer.tokenize("the word"),
                "detokenize": tokenizer.detokenize([300, 301]),
                "padding_side": tokenizer.tokenizer.padding_side,
            },
        }
        raise _SeenEnough

    os.chdir(stored)
    sys.argv = ["script.py", *SCRIPT_FLAGS.split()]
    with contextlib.suppress(_SeenEnough):
        pretrain_with_dataloader(None, model_provider, None)
    return found


def packed(stored):
    """What `packing_map` makes of the stored validation set, with its defaults."""
    from transformers import AutoTokenizer

    records = [json.loads(line) for line in (stored / "data/valid.jsonl").read_text().splitlines()]
    pack = pulse_train.packing_map(AutoTokenizer.from_pretrained(stored / "base"), 64)
    rows = pack({key: [record[key] for record in records] for key in records[0]})
    return {"rows": rows, "counts": dict(pack.counts), "chat_template": pack.chat_template}
