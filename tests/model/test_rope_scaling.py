"""`--rope-scaling`, `--rope-scaling-factor` and `--rotary-base`, against transformers."""

import json
import re
import shutil
from functools import cache

import pytest
import torch

from pulse_train import TrainConfig, UserError, train
from pulse_train.checkpoint.portable import with_rope
from pulse_train.cli import dispatch
from pulse_train.config.runs import RunOptions
from pulse_train.data.batching.micro_batcher import MicroBatcher
from pulse_train.distributed.world import join_world
from pulse_train.model.placement import placement_of
from pulse_train.model.registry import spec_of
from pulse_train.model.rope_scaling import flags_to_reach, seq_length_of, with_rope_flags
from pulse_train.model.transformer import Transformer
from pulse_train.trainer.reference_model import named_reference
from pulse_train.weights.model_source import resolve_model
from tests.model.test_transformer import packed_step
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.models import (
    LLAMA3,
    SIZES,
    as_examples,
    as_in_files,
    make_model,
    random_samples,
    reference_loss,
    reference_model,
)
from tests.support.runs import column, flags, train_reference

KINDS = ("linear", "dynamic", "yarn", "llama3")
ORIGINAL = "original_max_position_embeddings"


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    """Gives a model of a family that has 24 positions, or 256 if its row has a scaling."""

    @cache
    def make(variant):
        scaled = variant in ("llama3", "gpt-oss", "olmo3", "ministral3-vision", "phi3")
        folder = tmp_path_factory.mktemp(variant)
        return make_model(folder, variant, max_position_embeddings=256 if scaled else 24)

    return make


def scaling(kind, factor=4, **others):
    return {"rope_scaling": kind, "rope_scaling_factor": factor, **others}


def stateless(model):
    """Under dynamic scaling, transformers keeps the frequencies of the longest sample so far."""

    def reset(rotary, *_):
        for name in [name for name in vars(rotary) if name.endswith("max_seq_len_cached")]:
            setattr(rotary, name, rotary.original_max_seq_len)
        for name, original in list(rotary.named_buffers()):
            if name.endswith("original_inv_freq"):
                setattr(rotary, name.replace("original_", ""), original.clone())

    for module in model.modules():
        if hasattr(module, "original_max_seq_len"):
            module.register_forward_pre_hook(reset)
    return model


def with_config(model, config, folder):
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        *(("llama2", scaling(kind)) for kind in KINDS),
        ("llama2", {"rotary_base": 5e4, "seq_length": 64}),
        ("llama3", scaling("llama3", 16)),
        ("llama3", scaling("yarn", 16, rotary_base=300)),
        ("mixtral", scaling("yarn")),
        ("qwen3.5", scaling("dynamic")),
        ("qwen3.5-moe-vision", scaling("yarn")),
        ("gemma3-vision", scaling("dynamic", 32, rotary_base=300)),
        ("gemma4-unified", scaling("linear", rotary_base=300)),
        ("gpt-oss", {"rope_scaling_factor": 16}),
        ("olmo3", scaling("yarn", 16, rotary_base=300)),
        ("ministral3-vision", scaling("yarn", 16)),
        ("phi3", {"rotary_base": 300}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_packed_samples_train_as_in_transformers(short_model, tmp_path, variant, options):
    folder = short_model(variant)
    source = resolve_model(RunOptions(model=folder, **options))
    spec, model = source.spec, Transformer(source.model_config())
    for parameter in model.parameters():
        placement_of(parameter).fill(parameter.detach().view(-1), 0, source.weights)
    shares = options.get("rope_scaling") != "dynamic"
    assert spec.max_length >= 60 and spec.shares_prefixes(60) == shares
    samples = random_samples(1, count=6, tree=shares)
    lengths = [len(each.ids) for each in samples]
    assert max(lengths) > 32 and (shares or min(lengths) < 24)
    loss, gradients, computed = packed_step(model, samples)
    apart = MicroBatcher(128, share_prefixes=False).arrange(as_examples(samples))
    assert (computed < apart.computed_tokens) == shares

    config = with_rope(spec.config_json, spec.hf_config.rope_parameters)
    reference = stateless(reference_model(with_config(folder, config, tmp_path / "export")))
    expected = reference_loss(reference, samples)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    wanted = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    wanted = as_in_files(wanted, reference.config.model_type)
    torch.testing.assert_close(gradients, wanted, atol=1e-5, rtol=1e-5, check_dtype=False)
    with torch.no_grad():
        assert abs(reference_loss(reference_model(folder), samples) - loss) > 5e-5


def spec_with(options, model_type="llama", **config):
    spec = spec_of(SIZES | {"model_type": model_type} | config, "config.json")
    return with_rope_flags(spec, RunOptions(model="unused", **options))


LLAMA_3_1 = {"max_position_embeddings": 131072, "rope_scaling": LLAMA3 | {ORIGINAL: 8192}}


@pytest.mark.parametrize(
    ("config", "options", "rope", "positions", "limit"),
    [
        ({}, scaling("linear"), {"rope_type": "linear", "factor": 4}, 1024, 1024),
        ({}, scaling("dynamic"), {"rope_type": "dynamic", "factor": 4}, 256, 1024),
        ({}, scaling("yarn", 2.5), {"rope_type": "yarn", "factor": 2.5, ORIGINAL: 256}, 640, 640),
        ({}, scaling("llama3", None, seq_length=1793), LLAMA3 | {ORIGINAL: 256}, 2048, 2048),
        ({}, {"rotary_base": 1e5, "seq_length": 999}, {"rope_theta": 1e5}, 999, 999),
        # Megatron's scripts repeat what the model has. That extends nothing.
        ({}, {"rotary_base": 1e4, "seq_length": 999}, {}, 256, 256),
        (LLAMA_3_1, scaling("llama3", 8), LLAMA3 | {ORIGINAL: 8192}, 131072, 131072),
        (
            LLAMA_3_1,
            {"rope_scaling_factor": 16},
            LLAMA3 | {ORIGINAL: 8192, "factor": 16},
            2**18,
            2**18,
        ),
        (LLAMA_3_1, scaling("linear", 32), {"rope_type": "linear", "factor": 32}, 2**18, 2**18),
    ],
)
def test_what_the_flags_set_and_that_they_set_it_once(config, options, rope, positions, limit):
    spec = spec_with(options, **config)
    assert spec.hf_config.rope_parameters == {"rope_type": "default", "rope_theta": 1e4} | rope
    assert (spec.hf_config.max_position_embeddings, spec.max_length) == (positions, limit)
    assert with_rope_flags(spec, RunOptions(model="unused", **options)) is spec


def test_only_the_layers_without_a_window_are_scaled():
    kinds = {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    spec = spec_with(scaling("linear", rotary_base=4e6), "gemma3_text", **kinds)
    assert spec.hf_config.rope_parameters == {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 4, "rope_theta": 4e6},
    }


@pytest.mark.parametrize(
    ("config", "length", "remedy"),
    [
        ({}, 257, "--rope-scaling yarn --rope-scaling-factor 2"),
        (LLAMA_3_1, 200_000, "--rope-scaling llama3 --rope-scaling-factor 13"),
        ({"model_type": "phi3", "pad_token_id": 0}, 1000, "--rotary-base 40000"),
    ],
)
def test_a_length_beyond_the_limit_names_flags_that_reach_it(config, length, remedy):
    spec = spec_with({}, **config)
    with pytest.raises(UserError, match=f"--seq-length {length} is beyond .* with {remedy}[.,]"):
        seq_length_of(spec, length)
    options = {
        name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", remedy)
    }
    extended = spec_with(options | {"seq_length": length}, **config)
    assert seq_length_of(extended, length) == length and not flags_to_reach(extended, length)


def test_a_published_dynamic_scaling_keeps_its_default_length():
    assert (
        seq_length_of(spec_with({}, rope_scaling={"type": "dynamic", "factor": 4.0}), None) == 256
    )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"rope_scaling_factor": 2}, "--rope-scaling-factor needs --rope-scaling"),
        ("llama", {"rope_scaling": "yarn"}, "--rope-scaling yarn needs --rope-scaling-factor"),
        ("llama", scaling("yarn", 0.5), "--rope-scaling-factor must be at least 1"),
        ("phi3", scaling("yarn"), "--rope-scaling yarn .* phi3 model .* Use --rotary-base"),
        ("gemma4_text", scaling("yarn"), "Use --rope-scaling linear or --rotary-base"),
    ],
)
def test_flags_that_cannot_work_are_refused(family, options, message):
    with pytest.raises(UserError, match=message):
        spec_with(options, family, pad_token_id=0)


def test_a_run_with_dynamic_scaling_shares_no_prefix_and_resumes_only_so(
    tiny, short_model, tmp_path
):
    records = [each | {"instruction": "be brief"} for each in random_dialogues(24)]
    settings = tiny | {"model": str(short_model("llama2")), "save": tmp_path / "run"}
    settings |= {"data_path": [str(write_jsonl(tmp_path / "data.jsonl", records))]}
    settings |= {"train_iters": 2, "valid_data_path": []}
    export = train(TrainConfig(**settings, **scaling("dynamic"))).model
    config = json.loads((export / "config.json").read_text())
    start = stateless(reference_model(with_config(settings["model"], config, tmp_path / "start")))
    losses, norms = train_reference(start, settings, column(settings["save"], "lr"))
    assert column(settings["save"], "loss") == pytest.approx(losses, abs=1e-5)
    assert column(settings["save"], "grad_norm") == pytest.approx(norms, abs=1e-4)
    assert json.loads((export / "tokenizer_config.json").read_text())["model_max_length"] == 96
    was = "trained with --rope-scaling dynamic --rope-scaling-factor 4, and this run has"
    with pytest.raises(UserError, match=f"{was} --rope-scaling dynamic --rope-scaling-factor 5"):
        train(TrainConfig(**settings, **scaling("dynamic", 5)))


def test_an_adapter_brings_its_scaling_to_eval_chat_merge_and_further_training(
    tiny, short_model, tmp_path, capsys
):
    settings = tiny | {"model": str(short_model("llama2")), "train_iters": 1}
    adapter = train(
        TrainConfig(**settings, **scaling("yarn"), lora_rank=2, save=tmp_path / "first")
    ).model
    assert "96 positions (yarn x 4, base 10,000) in place of 24" in capsys.readouterr().out
    validated = pytest.approx(column(tmp_path / "first", "loss", "eval.jsonl")[-1], abs=1e-5)
    dispatch(["export", str(adapter), "--merge", "--output", str(tmp_path / "merged")])
    for model in (adapter, tmp_path / "merged"):
        capsys.readouterr()
        scored = {"model": model, "data_path": tiny["valid_data_path"], "seq_length": 96}
        dispatch(["eval", *flags(scored), "--json"])
        assert json.loads(capsys.readouterr().out)["loss"] == validated
    replies = []
    for model in (adapter, tmp_path / "merged"):
        asked = {"model": model, "prompt": "what time is it " * 6, "temperature": 0}
        dispatch(["chat", *flags(asked), "--max-new-tokens", "8"])
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] and replies[0].strip()
    further = train(TrainConfig(**settings | {"model": adapter}, save=tmp_path / "second")).model
    assert column(tmp_path / "second", "loss", "eval.jsonl")[0] == validated
    assert json.loads((further / "adapter/pulse_train.json").read_text())["version"] == 2
    assert resolve_model(RunOptions(model=further)).spec.max_length == 96


def test_a_reference_model_runs_with_the_flags_of_the_run(short_model):
    options = RunOptions(model=short_model("llama2"), rope_scaling="yarn", seq_length=96)
    with join_world(options) as world:
        reference = named_reference(options.model, resolve_model(options), world)
    assert reference.settings[2]["rope_parameters"]["factor"] == 4
