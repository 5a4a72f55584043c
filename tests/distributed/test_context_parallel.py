"""A micro-batch whose tokens are divided among ranks trains what one process trains."""

import json

import pytest
import torch
import torch.distributed as dist

from pulse_train import EvalConfig, TrainConfig, UserError, evaluate
from pulse_train.data.dataset.example import Sample
from pulse_train.distributed.layout import Layout, ModelShape
from pulse_train.distributed.mesh import Mesh
from pulse_train.distributed.world import join_world
from tests.model.test_every_family import train_each
from tests.model.test_transformer import load, packed_step
from tests.support.dialogues import random_trees, write_jsonl
from tests.support.models import FAMILIES, make_model, random_samples
from tests.support.preferences import random_pairs
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_run, column

CP, EP = "context_parallel_size", "expert_model_parallel_size"
TILES = {"offload_activations": True, "tile_size": 9}
#: Two families need samples that pass the length at which their positions change.
CHANGES = {"phi3": {"original_max_position_embeddings": 32}}


def gradients_over_four_ranks(folders, samples):
    results = {}
    with join_world(TrainConfig(model="unused", data_path=["unused"])) as world:
        cp = Mesh(world, Layout(4, context=4), False).cp
        for name, folder in folders.items():
            model = load(folder, cp=cp, recompute=True, recompute_layers=2, tile_size=11)
            loss, gradients, _ = packed_step(model, samples)
            flat = torch.cat([torch.tensor([loss]), *map(torch.flatten, gradients.values())])
            dist.all_reduce(flat)
            results[name] = flat
    return results if world.rank == 0 else None


def test_every_family_has_the_gradients_of_one_process(tmp_path):
    """With 3 key-value heads or fewer, and 3 recurrent heads, some of the 4 ranks share or idle."""
    folders = {f: make_model(tmp_path / f, f, **CHANGES.get(f, {})) for f in FAMILIES}
    samples = random_samples(6, count=10, tree=True)
    # This one fills a micro-batch, in which only the last rank has a label.
    ids = random_samples(7, count=9, longest=128)
    ids = max((sample.ids for sample in ids), key=len)
    samples.append(Sample(ids, ids * 0 + range(len(ids)) == len(ids) - 1, origin="long"))
    divided = on_ranks(4, gradients_over_four_ranks, folders, samples)[0]
    for name, folder in folders.items():
        loss, gradients, _ = packed_step(load(folder), samples)
        flat = torch.cat([torch.tensor([loss]), *map(torch.flatten, gradients.values())])
        torch.testing.assert_close(
            divided[name], flat, atol=1e-5, rtol=1e-5, msg=f"{name}: %s".__mod__
        )


def assert_all_equal_one_process(folder, settings, runs):
    on_ranks(1, train_each, folder, settings, [("alone", {})])
    on_ranks(4, train_each, folder, settings, runs)
    for name in dict(runs):
        assert_same_run(folder / name, folder / "alone")


@pytest.fixture
def trees(tiny, tmp_path):
    data = [str(write_jsonl(tmp_path / "trees.jsonl", random_trees(seed=5)))]
    return tiny | {"data_path": data, "seq_length": 199, "global_batch_size": 3, "train_iters": 2}


@pytest.fixture
def zero3(tmp_path):
    """Tiny weights would otherwise never be divided."""
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    (tmp_path / "zero3.json").write_text(json.dumps({"zero_optimization": zero}))
    return {"deepspeed_config": tmp_path / "zero3.json"}


def test_each_layout_equals_one_process_and_a_run_resumes_at_another_size(trees, zero3, tmp_path):
    settings = trees | {"model": make_model(tmp_path / "model", "qwen2")}
    runs = [
        ("cp4", {CP: 4}),
        ("cp2-dp2-zero0", {CP: 2, "zero": 0}),
        ("cp2-dp2-zero3", {CP: 2} | zero3 | TILES),
        ("tp2-cp2", {CP: 2, "tp": 2, "sequence_parallel": True} | TILES),
        ("pp2-cp2", {CP: 2, "pp": 2, "recompute_num_layers": 1} | TILES),
        ("resumed", {CP: 4, "zero": 2, "exit_interval": 1} | TILES),
        ("resumed", {CP: 2, "tp": 2}),
    ]
    assert_all_equal_one_process(tmp_path, settings, runs)
    alone = tmp_path / "alone"
    assert sum(column(alone, "computed_tokens")) < 0.8 * sum(column(alone, "tokens"))
    asked = {"model": str(alone / "model"), "data_path": settings["valid_data_path"], CP: 2}
    (score,) = on_ranks(2, evaluate, EvalConfig(**asked, seq_length=199))[0]
    assert score.loss == pytest.approx(column(alone, "loss", "eval.jsonl")[-1], abs=1e-5)


@pytest.mark.parametrize("scope", ["micro-batch", "step"])
def test_experts_and_their_balancing_loss_equal_one_process(trees, tmp_path, scope):
    settings = trees | {"model": make_model(tmp_path / "model", "qwen3-moe")}
    settings |= {"router_aux_loss_coef": 0.1, "router_aux_loss_scope": scope}
    runs = {
        # One stream of micro-batches, so they are those of one process.
        "micro-batch": [("tp2", {CP: 2, "tp": 2, "sequence_parallel": True} | TILES)],
        "step": [("ep4", {CP: 2, EP: 4} | TILES), ("pp2", {CP: 2, "pp": 2} | TILES)],
    }[scope]
    assert_all_equal_one_process(tmp_path, settings, runs)
    for name, _ in runs:
        for key in ("aux_loss", "expert_imbalance"):
            pairs = zip(column(tmp_path / name, key), column(tmp_path / "alone", key), strict=True)
            assert all(ours == pytest.approx(alone, abs=1e-5) for ours, alone in pairs)


def test_lora_on_preference_pairs_equals_one_process(trees, zero3, tmp_path):
    """The first block's input has no gradient here, which ZeRO 3 takes for the end of its pass."""
    pairs = [str(write_jsonl(tmp_path / "pairs.jsonl", random_pairs(12)))]
    settings = trees | {"data_path": pairs, "valid_data_path": pairs}
    settings |= {"objective": "dpo", "lora_rank": 2}
    runs = [("zero3", {CP: 2} | zero3 | TILES), ("pp2", {CP: 2, "pp": 2} | TILES)]
    assert_all_equal_one_process(tmp_path, settings, runs)


@pytest.mark.parametrize(
    ("layout", "fault", "offer"),
    [
        (Layout(1, context=4), "does not divide the number of data-parallel ranks, 1", "--nproc 4"),
        (Layout(2, context=3), "does not divide", "--context-parallel-size 1 "),
        (Layout(8, tensor=2, context=4), "exceeds the 6 attention heads", "-context-parallel-size"),
    ],
)
def test_an_impossible_size_is_refused_with_the_nearest(layout, fault, offer):
    with pytest.raises(UserError) as refusal:
        layout.check(ModelShape(3, (6, "attention heads"), 0, 6))
    assert fault in str(refusal.value).splitlines()[0]
    assert offer in str(refusal.value).partition("\n")[2]
