"""Count one rank's training step on tensors that have shapes and no values: `meta_step.py CASE`.

`step_counts.py` runs this program for each case. The model, the arrangement and DeepSpeed's engine
are the real ones, and they take the paths of an H100.
"""

import json
import sys
from datetime import timedelta
from importlib import import_module
from typing import Any
from unittest.mock import Mock

import numpy as np
import torch
import torch.distributed as dist
import triton
from op_counter import OpCounter, size_of
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import pulse_train
from pulse_train.config.resolved import ResolvedConfig, ResolvedParallel
from pulse_train.data.dataset.example import Example, Sample
from pulse_train.distributed.layout import Layout
from pulse_train.distributed.mesh import Mesh
from pulse_train.distributed.world import World
from pulse_train.engine import internals
from pulse_train.engine.engine import Engine
from pulse_train.engine.settings import deepspeed_settings
from pulse_train.kernels import choice, cross_entropy, offers
from pulse_train.losses.cross_entropy import CrossEntropy
from pulse_train.model.config import ModelConfig
from pulse_train.model.registry import spec_of
from pulse_train.model.transformer import Transformer
from pulse_train.peft.lora import new_lora
from pulse_train.peft.quantization import Quantization
from pulse_train.trainer.batch_builder import BatchBuilder

META = torch.device("meta")


def pretend_to_be_a_gpu(counter: OpCounter) -> None:
    accelerator = internals.deepspeed.get_accelerator()
    accelerator.device_name = accelerator.current_device_name = lambda *_: "meta"
    accelerator.synchronize = lambda *_: counter.wait()
    accelerator.resolves_data_dependency = accelerator.is_synchronized_device = lambda: False
    type(accelerator).Stream = type(accelerator).Event = accelerator.current_stream = Mock()

    Tensor.record_stream = lambda *_: None

    def run_triton(kernel: Any, *arguments: Any, **_: Any) -> None:
        counter.launch(kernel.fn.__name__, size_of(arguments))

    triton.JITFunction.run = run_triton
    new_tensor = torch.tensor

    def blocking_copy(*arguments: Any, **options: Any) -> Tensor:
        if (made := new_tensor(*arguments, **options)).is_meta:
            counter.wait()
        return made

    torch.tensor = blocking_copy
    offers.gpu_capability = lambda _: (9, 0)
    offers.for_attention = lambda *_: []
    choice.faults_of = lambda *_: {}
    for sizes in (cross_entropy.CHUNK, cross_entropy.TILE):
        sizes["meta"] = sizes["cuda"]


def unconnected_mesh(ranks: int, zero_stage: int) -> Mesh:
    """Rank 0 of a world whose other ranks do not exist."""
    import_module("torch.distributed._tools.fake_collectives")
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=ranks)
    world = object.__new__(World)
    vars(world).update(rank=0, size=ranks, device=META, timeout=timedelta(minutes=1))
    return Mesh(world, Layout(ranks, zero=zero_stage), sequence_parallel=False)


def model_of(shape: dict[str, Any], config: Any, mesh: Mesh) -> Transformer:
    spec = spec_of(shape, "the shape")
    lora = new_lora(config, spec) if config.lora_rank else None
    quantization = Quantization(config.quantize) if config.quantize else None
    return Transformer(
        ModelConfig(spec, mesh.tp, torch.bfloat16, META, lora=lora, quantization=quantization)
    )


def samples_of(case: dict[str, Any], vocabulary: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Full micro-batches on all ranks: samples of 512 tokens, or branches of a prefix."""
    random, samples, prefix = np.random.default_rng(0), [], case.get("prefix", 0)
    length = 128 if prefix else 512
    for _ in range(case["ranks"] * case["micro_batches"]):
        stem = random.integers(vocabulary, size=prefix)
        for _ in range((case["tokens"] - prefix) // length):
            ids = np.concatenate([stem, random.integers(vocabulary, size=length + 1)])
            samples.append((ids, np.arange(len(ids)) > prefix))
    return samples


def count(case: dict[str, Any]) -> OpCounter:
    config = pulse_train.TrainConfig(
        model="shape",
        data_path=["none"],
        bf16=True,
        lr=1e-5,
        seq_length=case["tokens"],
        **case["flags"],
    )
    ranks, counter = case["ranks"], OpCounter()
    mesh = unconnected_mesh(ranks, config.zero_stage)
    with internals.attached(torch.device("cpu"), mesh.world.timeout):
        pretend_to_be_a_gpu(counter)
        model = model_of(case["model"], config, mesh)
        builder = BatchBuilder(model, ResolvedConfig.of(config), mesh)
        samples = samples_of(case, case["model"]["vocab_size"])
        examples = [Example((Sample(*sample),)) for sample in samples]
        batches = builder.arrange(examples, training=True)

        def forward_steps() -> Any:
            return builder.build(examples, batches, CrossEntropy(), ["data"]).forward_steps

        assert len(forward_steps()) == case["micro_batches"]
        parallel = ResolvedParallel.of(config, "cuda")
        settings = deepspeed_settings(
            parallel, config.precision, config.clip_grad, {}, ranks, torch.device("cuda")
        )
        with counter:
            engine = Engine(model, config, settings, mesh)
            for _ in ("warm-up", "counted"):
                counter.reset()
                engine.accumulate(forward_steps(), last=True)
                engine.update(1e-5)
    return counter


if __name__ == "__main__":
    counted = count(json.loads(sys.argv[1]))
    print(json.dumps(dict(counted.totals) | {"by op": counted.bytes_by_op.most_common(8)}))
