"""Count one rank's training step on tensors that have shapes and no values: `meta_step.py CASE`.

`step_counts.py` runs this program on this checkout and on an earlier commit. The model, the
arrangement and DeepSpeed's engine are the real ones, and they take the paths of an H100.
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
from meta_parts import FIRST_RELEASE, first_releases, todays
from op_counter import OpCounter, size_of
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import pulse_train
from pulse_train.engine import internals
from pulse_train.engine.engine import Engine
from pulse_train.engine.settings import deepspeed_settings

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
    if not FIRST_RELEASE:
        choice = import_module("pulse_train.kernels.choice")
        choice._offer = lambda _, dtype: choice.gpu_offer(dtype, (9, 0))
        choice.faults_of = lambda *_: {}
        loss = import_module("pulse_train.kernels.cross_entropy")
    else:
        loss = pretend_for_the_first_release(counter)
    loss.CHUNK["meta"], loss.TILE["meta"] = loss.CHUNK["cuda"], loss.TILE["cuda"]


def pretend_for_the_first_release(counter: OpCounter) -> Any:
    """It chose its kernels in other places, and used torch's norm, which CUDA alone fuses."""

    class FusedNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, hidden: Tensor, _: Any, weight: Tensor, eps: float) -> Tensor:
            ctx.shape = weight.shape
            counter.launch("rms_norm", 2 * hidden.nbytes)
            return hidden.new_empty(hidden.shape)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Any:
            counter.launch("rms_norm_backward", 3 * gradient.nbytes)
            if ctx.needs_input_grad[2]:
                counter.launch("rms_norm_backward", 2 * gradient.nbytes)
            return torch.empty_like(gradient), None, gradient.new_empty(ctx.shape), None

    torch.nn.functional.rms_norm = FusedNorm.apply
    attention = import_module("pulse_train.model.kernels.attention")
    attention.has_flash = lambda _: True
    for name in ("model.kernels.attention", "model.batch", "training.planned"):
        user = import_module(f"pulse_train.{name}")
        user.to_device = lambda values, device: values.to(device, non_blocking=True)
    return import_module("pulse_train.model.kernels.cross_entropy")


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
    import_module("torch.distributed._tools.fake_collectives")
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=ranks)
    world = {"rank": 0, "size": ranks, "device": META, "timeout": timedelta(minutes=1)}
    with internals.attached(torch.device("cpu"), world["timeout"]):
        pretend_to_be_a_gpu(counter)
        build = first_releases if FIRST_RELEASE else todays
        samples = samples_of(case, case["model"]["vocab_size"])
        model, mesh, forward_steps = build(config, case["model"], world, samples)
        assert len(forward_steps()) == case["micro_batches"]
        settings = deepspeed_settings(config, {}, ranks, torch.device("cuda"))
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
