"""The layout follows the speed of the GPUs, and a step that leaves them idle gets a warning."""

import re
from dataclasses import asdict

import pytest
import torch

from pulse_train import TrainConfig
from pulse_train.model.config import ModelConfig
from pulse_train.model.registry import spec_of
from pulse_train.peft.lora import new_lora
from pulse_train.planning.gpu_defaults import EarlierRun, decide
from pulse_train.planning.hardware import Gpu, hardware_of

H100 = "NVIDIA H100 80GB HBM3"
LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
LLAMA_3_8B = LLAMA_3 | {"intermediate_size": 14336}
LLAMA_3_70B = LLAMA_3 | {"hidden_size": 8192, "intermediate_size": 28672}
LLAMA_3_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64}


def host_with(*names):
    return hardware_of(
        [Gpu(str(n), 80 << 30, "host", 1 << 41, name) for n, name in enumerate(names)]
    )


def decided(hardware, shape, earlier=None, **options):
    config = TrainConfig(model="any", bf16=True, seq_length=2048, **options)
    spec = spec_of(shape, "config.json")
    lora = new_lora(config, spec) if config.lora_rank else None
    return decide(config, ModelConfig(spec, dtype=torch.bfloat16, lora=lora), hardware, earlier)


@pytest.mark.parametrize(
    ("names", "tflops", "bandwidth"),
    [
        ([H100], 989 / 2, 300),
        (["NVIDIA H100 PCIe"], 756 / 2, 20),
        (["NVIDIA A100-PCIE-40GB"], 312 / 2, 20),
        ([H100, "NVIDIA A100-SXM4-80GB"], 312 / 2, 200),
        (["NVIDIA L40S"], 362 / 2, 20),
        # Not an A100, but a card that the table lacks.
        (["NVIDIA RTX A1000"], 150, 200),
    ],
)
def test_the_slowest_card_sets_the_speed(names, tflops, bandwidth):
    hardware = host_with(*names)
    assert (hardware.gpu_tflops, hardware.node_bandwidth) == (tflops, bandwidth)


def test_a_faster_card_recomputes_to_gather_its_weights_less_often():
    a100, h100 = (
        decided(host_with(*[name] * 8), LLAMA_3_70B, lora_rank=16, global_batch_size=64).config
        for name in ("NVIDIA A100-SXM4-80GB", H100)
    )
    assert (a100.micro_batch_size, a100.recomputes) == (1, False)
    assert (h100.micro_batch_size, h100.recomputes) == (8, True)


def test_a_step_too_small_for_its_gpus_gets_a_size_that_is_not():
    eight = host_with(*[H100] * 8)
    config, _, warning = decided(eight, LLAMA_3_8B)
    assert "A step of 8 x 2048 tokens is too small to keep 8 GPUs busy" in warning
    size = int(re.search(r"--global-batch-size (\d+)", warning)[1])
    assert decided(eight, LLAMA_3_8B, global_batch_size=size).warning is None
    assert decided(eight, LLAMA_3_8B, EarlierRun(asdict(config), 8, 80)).warning is None
    # LoRA has next to nothing to exchange.
    assert decided(eight, LLAMA_3_8B, lora_rank=16, global_batch_size=16).warning is None


def test_a_step_with_fewer_sequences_than_gpus_gets_the_warning():
    warning = decided(host_with(*[H100] * 8), LLAMA_3_8B, lora_rank=16, global_batch_size=4).warning
    assert "too small" in warning
