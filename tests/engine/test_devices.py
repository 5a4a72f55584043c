"""No tensor of a step is left on the host. On a CPU that is no fault, so no other test sees it.

The model, the loss and DeepSpeed's engine are the real ones, with `meta` in the place of a GPU.
"""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from pulse_train import TrainConfig
from pulse_train.config.resolved import ResolvedConfig, ResolvedParallel
from pulse_train.data.dataset.example import WEIGHT, Example
from pulse_train.data.dataset.preference_example import REJECTED, KtoExample
from pulse_train.distributed.layout import Layout
from pulse_train.distributed.mesh import Mesh
from pulse_train.engine.engine import Engine
from pulse_train.engine.settings import deepspeed_settings
from pulse_train.kernels.triton import convolution, flash_calls
from pulse_train.losses import preference
from pulse_train.losses.objectives import PREFERENCES, choose_loss
from pulse_train.model.config import ModelConfig
from pulse_train.model.registry import spec_of
from pulse_train.model.transformer import Transformer
from pulse_train.peft.lora import new_lora
from pulse_train.peft.quantization import Quantization
from pulse_train.trainer.batch_builder import BatchBuilder
from tests.support.meta_gpu import META, WrongDevice, meta_gpu, meta_world
from tests.support.models import FAMILIES, SIZES, random_samples

pytest.importorskip("triton")


def spec_for(family, **changes):
    model_type, settings = FAMILIES[family]
    settings = deepcopy(SIZES | settings | changes)
    if vision := settings.pop("vision_config", None):
        settings = {"text_config": settings, "vision_config": vision}
    return spec_of(settings | {"model_type": model_type}, family)


def with_values(sample, name, value):
    return replace(sample, values=sample.values | {name: np.full(len(sample.ids), value)})


def examples_for(objective, weighted):
    samples = random_samples(0, count=8, longest=30, tree=True)
    if weighted:
        samples = [with_values(each, WEIGHT, 0.5) for each in samples]
    if objective not in PREFERENCES:
        return [Example((sample,)) for sample in samples]
    samples = [with_values(each, REJECTED, n % 2) for n, each in enumerate(samples)]
    if objective == "kto":
        return [
            KtoExample((each,), n, mismatched=Example((samples[n - 1],), -n))
            for n, each in enumerate(samples)
        ]
    return [Example(tuple(samples[n : n + 2]), n) for n in range(0, len(samples), 2)]


def take_step(spec, weighted=False, loss_function=None, layout=None, **options):
    """Take a step, which raises `WrongDevice` at the first call that mixes the two devices."""
    layout = layout or Layout(2)
    config = TrainConfig(model="any", bf16=True, lr=1e-3, seq_length=256, zero_stage=1, **options)
    examples = examples_for(config.objective, weighted)
    with meta_world(layout.world) as world, meta_gpu() as watcher:
        mesh = Mesh(world, layout, config.sequence_parallel)
        model_config = ModelConfig(
            *(spec, mesh.tp, torch.bfloat16, META),
            hidden_dropout=config.hidden_dropout,
            recompute=config.recomputes,
            lora=new_lora(config, spec) if config.lora_rank else None,
            quantization=Quantization(config.quantize) if config.quantize else None,
            aux_loss_coef=0.01 if spec.num_experts else 0,
            cp=mesh.cp,
        )
        model = Transformer(model_config)
        parallel = ResolvedParallel.of(config, "cuda")
        settings = deepspeed_settings(
            parallel, config.precision, config.clip_grad, {}, layout.data, torch.device("cuda")
        )
        engine = Engine(model, config, settings, mesh)
        reference = defaultdict(lambda: (-1.0, -2.0), {0: (-1.0, -2.0)})
        loss = choose_loss(config, reference, loss_function)
        builder = BatchBuilder(model, ResolvedConfig.of(config), mesh)
        with watcher:
            batch = builder.build(
                examples, builder.arrange(examples, training=True), loss, ["data"]
            )
            engine.accumulate(batch.forward_steps, last=True)
            engine.update(1e-3)
            batch.all_reduce(mesh)
    assert watcher.launches["_flash_attention_backward"] and watcher.launches["_fused_adamw_"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    take_step(spec_for(family))


@pytest.fixture
def small():
    return spec_for("llama3", num_hidden_layers=1)


@pytest.mark.parametrize("objective", PREFERENCES)
def test_each_preference_objective(small, objective):
    take_step(small, objective=objective)


def test_weighted_tokens(small):
    take_step(small, weighted=True)


def test_a_users_loss_function(small):
    def loss(reply):
        return -(reply.log_probs * reply.weights).mean()

    take_step(small, loss_function=loss)


@pytest.mark.parametrize("family", ["llama3", "mixtral"])
def test_a_recomputed_adapter_with_dropout_on_a_quantized_base(family):
    spec = spec_for(family, num_hidden_layers=1, hidden_size=192, intermediate_size=64)
    options = {"lora_rank": 16, "lora_dropout": 0.1, "hidden_dropout": 0.1, "quantize": "nf4"}
    take_step(spec, checkpoint_activations=True, **options)


def test_divided_layers_and_tokens(small):
    layout = Layout(4, tensor=2, context=2)
    take_step(small, layout=layout, sequence_parallel=True)


@pytest.mark.parametrize(
    ("module", "family", "objective", "call"),
    [
        (flash_calls, "llama3", "sft", "_flash_attention_forward"),
        (convolution, "qwen3.5", "sft", "_convolve"),
        (preference, "llama3", "dpo", "index"),
    ],
    ids=["an operator", "a Triton kernel", "a loss"],
)
def test_a_planted_fault_is_found(monkeypatch, module, family, objective, call):
    monkeypatch.setattr(module, "to_device", lambda values, device: values)
    with pytest.raises(WrongDevice, match=call):
        take_step(spec_for(family), objective=objective)
