"""Every layout trains the model that one process trains."""

import pytest
import torch

from pulse_train import UserError
from tests.support.dialogues import random_dialogues, random_trees, write_jsonl
from tests.support.models import make_model
from tests.support.runs import assert_same_run, column, run, state

LAYOUTS = {
    "zero1": {"zero": 1},
    "one-micro-batch": {"micro_batch_size": 8},
    "unshared": {"share_prefixes": False},
    "recomputed": {"checkpoint_activations": True},
    "dp2-zero0": {"ranks": 2, "zero": 0},
    "dp3-zero1": {"ranks": 3, "zero": 1},
    "dp3-zero2": {"ranks": 3, "zero": 2},
    "dp3-zero3": {"ranks": 3, "zero": 3},
    "dp2-zero3-recomputed": {"ranks": 2, "zero": 3, "checkpoint_activations": True},
    "dp2-zero1-offload": {"ranks": 2, "zero": 1, "offload_optimizer": True},
    "dp2-zero2-offload": {"ranks": 2, "zero": 2, "offload_optimizer": True},
    "dp2-zero3-offload": {"ranks": 2, "offload_optimizer": True, "offload_param": True},
    "tp2": {"ranks": 2, "tp": 2},
    "tp2-sequence": {"ranks": 2, "tp": 2, "sequence_parallel": True},
    "tp2-dp2-zero2": {"ranks": 4, "tp": 2, "zero": 2},
    "tp2-dp2-zero3": {"ranks": 4, "tp": 2, "zero": 3},
    "tp2-zero2-offload": {"ranks": 2, "tp": 2, "zero": 2, "offload_optimizer": True},
    "tp2-zero3-offload": {"ranks": 2, "tp": 2, "offload_optimizer": True, "offload_param": True},
    "pp2": {"ranks": 2, "pp": 2},
    "pp2-dp2-zero0": {"ranks": 4, "pp": 2, "zero": 0},
    "pp2-offload": {"ranks": 2, "pp": 2, "offload_optimizer": True},
    "pp3-zero1-recomputed": {"ranks": 3, "pp": 3, "zero": 1, "checkpoint_activations": True},
    "tp2-pp2-dp2": {"ranks": 8, "tp": 2, "pp": 2},
}


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    folder = run(tmp_path_factory.mktemp("alone"), tiny)
    assert min(column(folder, "grad_norm")) > tiny["clip_grad"]
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_equals_one_process(tiny, alone, tmp_path, layout):
    assert_same_run(run(tmp_path, tiny, **LAYOUTS[layout]), alone)


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("qwen3", {"ranks": 4, "tp": 4, "sequence_parallel": True}),
        ("llama-biases", {"ranks": 5, "tp": 5, "zero": 1}),
        ("llama-biases", {"ranks": 4, "tp": 2, "pp": 2, "sequence_parallel": True}),
        ("llama2", {"ranks": 4, "tp": 2, "zero": 3, "sequence_parallel": True}),
    ],
)
def test_biases_head_norms_and_copied_kv_heads_survive_splitting(tiny, tmp_path, variant, layout):
    settings = tiny | {"model": make_model(tmp_path / "model", variant)}
    assert_same_run(run(tmp_path / "split", settings, **layout), run(tmp_path / "one", settings))


@pytest.fixture(scope="module")
def gentle(tiny, tmp_path_factory):
    """Steps small enough that rounding does not send a run another way, and their fp32 run."""
    settings = tiny | {"lr": 1e-3, "train_iters": 2}
    return settings, run(tmp_path_factory.mktemp("gentle"), settings)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "layout",
    [{}, {"ranks": 2, "zero": 2}, {"ranks": 4, "tp": 2, "zero": 3}, {"ranks": 4, "pp": 2}],
    ids=["one", "zero2", "tp2-zero3", "pp2-dp2"],
)
def test_half_precision_agrees_within_its_rounding(gentle, tmp_path, layout, precision):
    settings, exact = gentle
    (scale := tmp_path / "scale.json").write_text('{"fp16": {"initial_scale_power": 10}}')
    half = run(tmp_path / "run", settings, deepspeed_config=scale, **layout, **{precision: True})
    rounding = {"bf16": 2e-2, "fp16": 3e-3}[precision]
    for key in ("loss", "grad_norm"):
        assert column(half, key) == pytest.approx(column(exact, key), rel=rounding)
    expected = state(exact)
    for key, values in state(half).items():
        if key[0] == "exp_avg":
            assert torch.dist(values, expected[key]) < 4 * rounding * expected[key].norm(), key


@pytest.mark.parametrize("layout", [{"ranks": 3, "zero": 3}, {"ranks": 4, "pp": 2}])
def test_ranks_without_work_add_nothing(tiny, tmp_path, layout):
    one = [str(write_jsonl(tmp_path / "one.jsonl", random_dialogues(1, seed=3)))]
    settings = tiny | {"data_path": one, "valid_data_path": one, "train_iters": 2}
    spread = run(tmp_path / "spread", settings, **layout)
    assert_same_run(spread, run(tmp_path / "alone", settings))
    assert column(spread, "samples") == column(spread, "samples", "eval.jsonl") == [1, 1]


@pytest.mark.parametrize(("seed", "variant"), enumerate(["llama3", "mistral", "qwen3"]))
def test_a_tree_of_prefixes_at_tp2_pp2_equals_the_unshared_step(tiny, tmp_path, seed, variant):
    settings = tiny | {
        "model": make_model(tmp_path / "model", variant),
        "data_path": [str(write_jsonl(tmp_path / "tree.jsonl", random_trees(seed)))],
        "seq_length": 200,
        "train_iters": 2,
    }
    unshared = run(tmp_path / "unshared", settings, share_prefixes=False)
    shared = run(tmp_path / "shared", settings, ranks=4, tp=2, pp=2, sequence_parallel=seed == 2)
    assert_same_run(shared, unshared)
    assert sum(column(shared, "computed_tokens")) < 0.8 * sum(column(unshared, "computed_tokens"))


@pytest.mark.parametrize(
    ("layout", "fault", "offer"),
    [
        ({"ranks": 2, "pp": 2, "zero": 2}, "--zero-stage 0 or 1, not 2", "size 2 --zero-stage 1"),
        ({"ranks": 3, "tp": 2}, "does not divide the number of processes, 3", "--nproc 2"),
        ({"ranks": 4, "pp": 4}, "exceeds the 3 layers", "--pipeline-model-parallel-size 2"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest(tiny, tmp_path, layout, fault, offer):
    missing = {"data_path": [str(tmp_path / "never-read.jsonl")]}
    with pytest.raises(UserError) as refusal:
        run(tmp_path / "run", tiny | missing, **layout)
    assert fault in str(refusal.value).splitlines()[0]
    assert offer in str(refusal.value).splitlines()[1]
    assert not (tmp_path / "run").exists()
