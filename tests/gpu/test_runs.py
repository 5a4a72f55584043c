"""Whole runs with each feature, against transformers and peft in the same precision and in fp64."""

import json
import random

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from pulse_train import TrainConfig, train
from pulse_train.distributed.world import join_world
from pulse_train.engine.engine import Engine
from tests.gpu.device import (
    DEVICE,
    DTYPES,
    REAL,
    assert_as_exact_as_the_reference,
    gpu_kernels,
    large_tiles,
)
from tests.peft.test_lora import rounded_by_bitsandbytes
from tests.support.dialogues import dialogue, random_dialogues, write_jsonl
from tests.support.models import FAMILIES, as_in_files, make_model, reference_model
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_run, column, planned_steps, spelt_out, state
from tests.support.tokenizers import WORDS, make_tokenizer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("whole_model")]

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def one_step(tiny, tmp_path_factory):
    """A step of several micro-batches, whose samples have two instructions that begin alike."""
    records = [
        dialogue(
            *[(dig["speaker"], dig["text"]) for dig in record["digs"]],
            instruction="the word of the time is hot " * 3 + ["hot is the word", "one"][number % 2],
        )
        for number, record in enumerate(random_dialogues(10))
    ]
    folder = tmp_path_factory.mktemp("one-step")
    (folder / "scale.json").write_text('{"fp16": {"initial_scale_power": 10}}')
    return tiny | {
        "model": str(make_model(folder / "model", dtype=torch.bfloat16, **SIZES)),
        "data_path": [str(write_jsonl(folder / "train.jsonl", records))],
        "valid_data_path": None,
        "deepspeed_config": folder / "scale.json",
        "seq_length": 160,
        "micro_batch_size": 1,
        "global_batch_size": 2,
        "train_iters": 1,
        "clip_grad": 0,
    }


def model_for(folder, variant, flags):
    """Weights that every precision holds exactly."""
    changes = dict(SIZES)
    if variant in ("mixtral", "gpt-oss") and "fp32" not in flags:
        # In half precision a near tie would send a token to other experts than in fp64.
        changes["num_experts_per_tok"] = 4
    if variant in FAMILIES and (kinds := FAMILIES[variant][1].get("layer_types")):
        changes["layer_types"] = kinds[:2]
    return make_model(folder, variant, dtype=torch.bfloat16, **changes)


def run_here(folder, settings):
    train(TrainConfig(**spelt_out(settings), save=folder))
    return folder


def reference_step(settings, dtype):
    """Each label's loss, and the gradients under the names of our checkpoint."""
    model = reference_model(settings["model"], torch.promote_types(dtype, torch.float32))
    for name, parameter in model.named_parameters():
        if "quantize" in settings and "_proj" in name:
            height = SIZES["intermediate_size"] if "gate_up" in name else parameter.shape[-2]
            for matrix in parameter.data.view(-1, height, parameter.shape[-1]):
                matrix.copy_(rounded_by_bitsandbytes(matrix.float().to(DEVICE), settings))
    if "adapter" in settings:
        model = PeftModel.from_pretrained(model, settings["adapter"], is_trainable=True)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model, losses = model.to(DEVICE), []
    for sample in planned_steps(settings)[0][0]:
        ids, trained = (torch.from_numpy(each).to(DEVICE) for each in (sample.ids, sample.trained))
        log_chances = model(ids[None]).logits[0, :-1].double().log_softmax(-1)
        losses.append(-log_chances.gather(1, ids[1:, None])[trained[1:], 0])
    losses = torch.cat(losses)
    # Of the sum, so that fp16's gradients need no loss scale.
    losses.sum().backward()
    gradients = {
        name.removeprefix("base_model.model.").replace(".default", ""): p.grad.double()
        / len(losses)
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    if "adapter" not in settings:
        gradients = as_in_files(gradients, model.config.model_type)
    return losses.detach(), gradients


def assert_step_is_right(folder, settings):
    precision = next(name for name in DTYPES if settings.get(name))
    (rounded_losses, rounded), (losses, exact) = (
        reference_step(settings, dtype) for dtype in (DTYPES[precision], torch.float64)
    )
    # After one step, Adam's first moment is a tenth of the gradient.
    ours = {name: 10 * t for (kind, name), t in state(folder).items() if kind == "exp_avg"}
    assert_as_exact_as_the_reference(ours, rounded, exact)
    error = (rounded_losses - losses).abs().mean().item()
    assert column(folder, "loss") == pytest.approx([losses.mean().item()], abs=error, rel=1e-6)
    norm = torch.cat([gradient.flatten() for gradient in ours.values()]).double().norm().item()
    assert column(folder, "grad_norm") == pytest.approx([norm], rel=1e-3)
    assert column(folder, "computed_tokens")[0] < 0.8 * column(folder, "tokens")[0]
    kernels = json.loads((folder / "run.json").read_text())["starts"][0]["kernels"]
    # The emulation leaves the recurrent layers to torch. Their kernels have tests of their own.
    assert kernels.partition(" with ")[0] == "triton"


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("llama3", {"bf16": True}),
        ("llama3", {"fp16": True}),
        ("mixtral", {"fp32": True}),
        ("llama2", {"bf16": True, "offload_activations": True, "tile_size": 64}),
        ("llama-biases", {"bf16": True, "zero": 2}),
        ("mistral", {"bf16": True, "zero": 3, "checkpoint_activations": True, "tile_size": 32}),
        ("qwen3", {"bf16": True}),
        ("qwen3.5", {"bf16": True}),
        ("gemma4-unified", {"bf16": True}),
        ("gpt-oss", {"bf16": True}),
        ("mixtral", {"bf16": True}),
        ("llama3", {"bf16": True, "zero": 1, "offload_optimizer": True}),
        ("llama3", {"bf16": True, "zero": 2, "offload_optimizer": True}),
        ("llama3", {"bf16": True, "offload_optimizer": True, "offload_param": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_full_tuning(one_step, tmp_path, variant, flags):
    model = model_for(tmp_path / "model", variant, flags)
    settings = one_step | flags | {"model": str(model)}
    assert_step_is_right(run_here(tmp_path / "run", settings), settings)


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("llama3", {"bf16": True}),
        ("llama3", {"bf16": True, "quantize": "nf4"}),
        ("llama3", {"fp16": True, "quantize": "int8"}),
        ("mixtral", {"bf16": True, "quantize": "nf4"}),
    ],
    ids=["lora", "nf4", "int8", "experts-nf4"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter(one_step, tmp_path, variant, flags):
    model = model_for(tmp_path / "model", variant, flags)
    targets = {"target_modules": "all-linear"}
    if variant == "mixtral":
        targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    torch.manual_seed(0)
    config = LoraConfig(r=8, init_lora_weights=False, **targets)
    get_peft_model(reference_model(model), config).bfloat16().save_pretrained(tmp_path / "adapter")
    settings = one_step | flags | {"model": str(model), "adapter": tmp_path / "adapter"}
    assert_step_is_right(run_here(tmp_path / "run", settings), settings)


WIDE = {"hidden_size": 1024, "intermediate_size": 3584, "head_dim": 128, "num_hidden_layers": 2}
WIDE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 50257}


@pytest.mark.skipif(not REAL, reason="Triton's interpreter would take hours")
@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_wide_model_on_long_samples(one_step, tmp_path, method):
    """Each kernel runs many programs and tiles here, and the logits take several chunks."""
    torch.manual_seed(0)
    chance, folder = random.Random(0), tmp_path / "model"
    model = LlamaForCausalLM(LlamaConfig(**WIDE, max_position_embeddings=4096)).bfloat16()
    model.save_pretrained(folder)
    make_tokenizer("byte-level").save_pretrained(folder)

    def words(count):
        return " ".join(chance.choices(WORDS, k=count))

    instruction = words(700)
    records = [
        dialogue(("from user", words(9)), ("to user", words(n)), instruction=instruction)
        for n in range(10, 1100, 40)
    ]
    settings = one_step | {"bf16": True, "model": str(folder), "seq_length": 4096}
    settings |= {"micro_batch_size": 8, "global_batch_size": 28}
    settings["data_path"] = [str(write_jsonl(tmp_path / "train.jsonl", records))]
    if method == "lora":
        config = LoraConfig(r=16, init_lora_weights=False, target_modules="all-linear")
        get_peft_model(model, config).bfloat16().save_pretrained(tmp_path / "adapter")
        settings["adapter"] = tmp_path / "adapter"
    assert_step_is_right(run_here(tmp_path / "run", settings), settings)


@pytest.mark.parametrize("flags", [{"bf16": True}, {"fp16": True, "zero": 2}], ids=["bf16", "fp16"])
def test_a_deterministic_run_resumes_bit_for_bit(one_step, tmp_path, flags):
    settings = one_step | flags | {"train_iters": 2, "clip_grad": 0.5, "deterministic_mode": True}
    settings["valid_data_path"] = [write_jsonl(tmp_path / "valid.jsonl", random_dialogues(1, 1))]
    run_here(tmp_path / "broken", settings | {"exit_interval": 1})
    assert column(tmp_path / "broken", "iteration") == [1]
    resumed, unbroken = (run_here(tmp_path / name, settings) for name in ("broken", "whole"))
    assert_same_run(resumed, unbroken, 0)
    assert not torch.are_deterministic_algorithms_enabled()


LAYOUTS = {"zero1": {"zero": 1}, "zero2": {"zero": 2}, "zero3": {"zero": 3}, "tp2": {"tp": 2}}
LAYOUTS["cp2"] = {"context_parallel_size": 2}


def run_layouts(folder, settings, layouts):
    """One after the other, since a process takes long to start on a GPU."""
    with gpu_kernels(), large_tiles(), join_world(TrainConfig(**settings)) as world:
        if settings["distributed_backend"] == "nccl":
            assert dist.group.WORLD.bound_device_id == world.device
        for name, layout in layouts.items():
            run_here(folder / name, settings | layout)


@pytest.mark.parametrize("backend", ["gloo", "nccl"], ids=["on-one-device", "on-two"])
def test_two_ranks(one_step, tmp_path, backend):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    settings = one_step | {"bf16": True, "distributed_backend": backend}
    # gloo sends nothing from one GPU's memory to a single other rank.
    layouts = LAYOUTS | ({} if REAL and backend == "gloo" else {"pp2": {"pp": 2}})
    on_ranks(2, run_layouts, tmp_path, settings, layouts)
    for name in layouts:
        assert_step_is_right(tmp_path / name, settings)


@pytest.mark.skipif(not REAL, reason="only a GPU can be waited for")
@pytest.mark.parametrize("variant", ["llama3", "mixtral"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_waits_only_once_the_step_is_over(one_step, tmp_path, monkeypatch, variant):
    def forbidding(job):
        def run_job(hidden):
            torch.cuda.set_sync_debug_mode("error")
            return job(hidden)

        return run_job

    def accumulate(self, jobs, accumulate=Engine.accumulate, **options):
        # Adam's state and the kernels are made ready by the first step.
        jobs = list(map(forbidding, jobs)) if self.state()["adam_steps"] else jobs
        accumulate(self, jobs, **options)

    def last_of_step(self, take=Engine._take_own_step):
        take(self)
        torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Engine, "accumulate", accumulate)
    monkeypatch.setattr(Engine, "_take_own_step", last_of_step)
    model = make_model(tmp_path / "model", variant, **SIZES)
    try:
        run_here(tmp_path / "run", one_step | {"model": model, "bf16": True, "train_iters": 2})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert column(tmp_path / "run", "iteration") == [1, 2]
