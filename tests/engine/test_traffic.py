"""What the ranks send in a step, and whether the host waits within one."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pulse_train.engine.engine import Engine
from tests.support.models import SIZES, reference_model
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_run, column, run, train_on_rank

ROOT = Path(__file__).parents[2]


class Collectives(TorchDispatchMode):
    """The elements of the largest tensor in each collective, summed for each kind."""

    def __init__(self):
        super().__init__()
        self.elements = Counter()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "c10d":
            sizes = [each.numel() for each in tree_leaves(arguments) if torch.is_tensor(each)]
            self.elements[op.overloadpacket.__name__] += max(sizes)
        return op(*arguments, **options or {})


def traffic_of_a_step(settings):
    collectives, counts = Collectives(), []
    accumulate, update = Engine.accumulate, Engine.update

    def in_two_calls(self, forward_steps, **options):
        counts.append(len(forward_steps))
        with collectives:
            accumulate(self, forward_steps[:1])
            accumulate(self, forward_steps[1:], **options)

    def watched_update(*arguments, **options):
        with collectives:
            return update(*arguments, **options)

    Engine.accumulate, Engine.update = in_two_calls, watched_update
    train_on_rank(settings)
    return collectives.elements, *counts


@pytest.mark.parametrize(
    ("flags", "once"),
    [
        ({"zero": 1, "bf16": True}, True),
        ({"zero": 1}, True),
        ({"zero": 1, "bf16": True, "offload_optimizer": True}, True),
        ({"zero": 2, "bf16": True}, False),
        ({"zero": 3, "bf16": True}, False),
    ],
)
def test_a_gradient_goes_to_its_owner_alone(tiny, tmp_path, flags, once):
    settings = tiny | flags | {"save": tmp_path, "train_iters": 1}
    weights = reference_model(tiny["model"]).num_parameters()
    for elements, micro_batches in on_ranks(2, traffic_of_a_step, settings):
        assert micro_batches > 1
        sent = elements["reduce_"] + elements["_reduce_scatter_base_"]
        assert sent == pytest.approx(weights * (1 if once else micro_batches), rel=0.001)
        assert elements["allreduce_"] < 20, "only norms and flags are for all ranks"


def test_our_sharded_step_clips_and_updates_as_deepspeeds_zero_2_does(tiny, tmp_path):
    """With one micro-batch a rank, the two differ by one rounding of each gradient to bf16."""
    settings = tiny | {"bf16": True, "ranks": 4, "tp": 2, "micro_batch_size": 8, "train_iters": 1}
    ours, theirs = (run(tmp_path / str(stage), settings, zero=stage) for stage in (1, 2))
    assert column(ours, "grad_norm")[0] > tiny["clip_grad"]
    assert column(ours, "grad_norm") == pytest.approx(column(theirs, "grad_norm"), rel=1e-3)
    assert_same_run(ours, theirs, 1e-3)


def test_gradients_travel_in_the_type_that_a_deepspeed_config_names(tiny, tmp_path):
    (config := tmp_path / "narrow.json").write_text('{"communication_data_type": "bf16"}')
    settings = tiny | {"bf16": True, "ranks": 2, "train_iters": 1}
    narrow = column(run(tmp_path / "narrow", settings, deepspeed_config=config), "grad_norm")
    wide = column(run(tmp_path / "wide", settings), "grad_norm")
    assert narrow != wide and narrow == pytest.approx(wide, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "flags"), [("llama", {}), ("mixtral", {"lora_rank": 4, "quantize": "nf4"})]
)
def test_on_the_gpus_path_the_host_waits_only_for_the_finished_step(family, flags):
    pytest.importorskip("triton")
    case = {"model": SIZES | {"model_type": family}, "ranks": 2, "micro_batches": 2}
    case |= {"tokens": 512, "prefix": 128, "flags": flags | {"zero_stage": 1}}
    command = [sys.executable, ROOT / "benchmarks" / "meta_step.py", json.dumps(case)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    counts = json.loads(output.splitlines()[-1])
    assert (counts.get("waits", 0), counts["waits after"]) == (0, 1)
