"""Expert parallelism on real processes."""

import gc
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from pulse_train import EvalConfig, TrainConfig, TrainingError, UserError, evaluate
from pulse_train.distributed.layout import Layout, ModelShape
from pulse_train.engine.engine import Engine
from pulse_train.interop.deepspeed_config import adopt
from pulse_train.planning.zero_stage import choose_zero_stage
from tests.support.dialogues import write_jsonl
from tests.support.models import as_in_files, make_model, reference_loss, reference_model
from tests.support.ranks import on_ranks
from tests.support.runs import (
    assert_same_run,
    column,
    exported,
    planned_steps,
    run,
    state,
    train_on_rank,
    train_reference,
)

EP, EXPERTS = "expert_model_parallel_size", 8
#: The first layer sends tokens to these experts alone.
BUSY = {0, 1, 2}
#: For each way to train, the layouts that must equal one process. Four ranks are the default.
LAYOUTS = {
    "full": {
        "2": {EP: 2},
        "4": {EP: 4, "zero": 0},
        "tensor": {EP: 2, "tp": 2, "sequence_parallel": True, "checkpoint_activations": True},
        "pipeline": {EP: 2, "pp": 2},
    },
    "odd sizes": {"2": {EP: 2}},
    "lora on experts alone": {"2": {"ranks": 2, EP: 2, "checkpoint_activations": True}},
    "biases": {"2": {"ranks": 2, EP: 2}},
    "qlora": {"tensor": {EP: 2, "tp": 2}},
    "dpo": {"pipeline": {EP: 2, "pp": 2}},
    "balanced": {
        "4": {EP: 4},
        "model": {"tp": 2, "pp": 2, "sequence_parallel": True},
        "zero 3": {"zero": 3},
    },
}


def lopsided_model(folder):
    """All embeddings have the same first coordinate, which decides the first layer's experts."""
    make_model(folder, "mixtral", num_local_experts=EXPERTS, num_hidden_layers=2)
    weights = {name: tensor.clone() for name, tensor in exported(folder).items()}
    weights["model.embed_tokens.weight"][:, 0] = 3
    weights["model.layers.0.self_attn.o_proj.weight"][0] = 0
    first, second = (f"model.layers.{n}.block_sparse_moe.gate.weight" for n in range(2))
    weights[first][:, 0] = torch.tensor([0.0 if n in BUSY else -20.0 for n in range(EXPERTS)])
    weights[second][:, 0] = 0
    save_file(weights, folder / "model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def methods(tiny, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("experts"), np.random.default_rng(0)
    full = tiny | {"model": lopsided_model(folder / "lopsided"), "train_iters": 3}
    short = full | {"train_iters": 2}

    def model(name, **sizes):
        return str(make_model(folder / name, "mixtral", num_hidden_layers=2, **sizes))

    def words():
        return " ".join(map(str, random.integers(0, 99, random.integers(2, 9))))

    pairs = [{"prompt": words(), "chosen": words(), "rejected": words()} for _ in range(16)]
    pairs = [str(write_jsonl(folder / "pairs.jsonl", pairs))]
    # No stack of these experts divides evenly between two replicas.
    odd = {"hidden_size": 45, "intermediate_size": 35, "num_attention_heads": 3, "head_dim": 8}
    blocks = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64}
    blocks |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    on_experts = {"lora_rank": 2, "lora_target_modules": ["w1", "w2", "w3"]}
    balanced = {"router_aux_loss_coef": 0.5, "router_aux_loss_scope": "step", "clip_grad": 0}
    return {
        "full": full,
        "odd sizes": short | {"model": model("odd", num_local_experts=6, **odd)},
        "biases": short | {"model": str(make_model(folder / "biases", "gpt-oss"))},
        "lora on experts alone": short | on_experts,
        "qlora": short
        | {"model": model("blocks", **blocks), "quantize": "nf4", "lora_rank": 2}
        | {"lora_target_modules": ["q_proj", "w1", "w2", "w3"]},
        "dpo": short | {"objective": "dpo", "data_path": pairs, "valid_data_path": pairs},
        "balanced": full | balanced | {"model": model("plain"), "train_iters": 1},
        "wide": full
        | {"model": model("wide", num_local_experts=EXPERTS, intermediate_size=1024)}
        | {"train_iters": 1, "valid_data_path": None, "bf16": True},
    }


def live_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (each.untyped_storage() for each in tensors if not each.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def memory_of(settings):
    """The bytes in all tensors that a run holds after a step."""
    before, after, update = live_bytes(), [], Engine.update

    def watched(*arguments, **options):
        norm = update(*arguments, **options)
        after.append(live_bytes())
        return norm

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "update", watched)
        train_on_rank(settings)
    return after[0] - before


def failure_of(settings):
    """Train with a gradient that is infinite in the last rank's experts alone."""
    update = Engine.update

    def spoilt(engine, *arguments, **options):
        if torch.distributed.get_rank() == 1:
            next(iter(engine._experts._buffers)).main_grad[0, 0] = torch.inf
        return update(engine, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(TrainingError) as raised:
        patch.setattr(Engine, "update", spoilt)
        train_on_rank(settings)
    return str(raised.value)


@pytest.fixture(scope="module")
def trained(methods, tmp_path_factory):
    """Returns the folder of a run on one process, or in a layout of `LAYOUTS`. Each runs once."""

    @cache
    def folder_of(method, layout=None):
        changes = {"ranks": 4} | LAYOUTS[method][layout] if layout else {}
        return run(tmp_path_factory.mktemp("run"), methods[method], **changes)

    return folder_of


@pytest.fixture(scope="module")
def in_bf16(methods, tmp_path_factory):
    """By the expert-parallel size on four ranks: the run's folder, and each rank's bytes."""
    folders = {size: tmp_path_factory.mktemp("bf16") for size in (1, 2, 4)}
    return {
        size: (save, on_ranks(4, memory_of, methods["wide"] | {"save": save, EP: size}))
        for size, save in folders.items()
    }


def routed_by_transformers(model, samples):
    """Each layer's router logits for all the tokens that a step computes."""
    inputs = [torch.from_numpy(s.ids[: np.flatnonzero(s.trained)[-1]]) for s in samples]
    routed = [model(ids[None], output_router_logits=True).router_logits for ids in inputs]
    return [torch.cat(each) for each in zip(*routed, strict=True)]


@pytest.mark.parametrize(("method", "layout"), [(m, n) for m in LAYOUTS for n in LAYOUTS[m]])
def test_a_layout_equals_one_process(trained, method, layout):
    ours, expected = trained(method, layout), trained(method)
    assert_same_run(ours, expected)
    assert column(ours, "expert_imbalance") == column(expected, "expert_imbalance")


def test_four_ranks_clip_as_transformers_and_torch_do(methods, trained):
    settings, ours = methods["full"], trained("full", "4")
    model = reference_model(settings["model"])
    losses, norms = train_reference(model, settings, column(ours, "lr"))
    assert min(norms) > settings["clip_grad"]
    assert column(ours, "loss") == pytest.approx(losses, abs=1e-5)
    assert column(ours, "grad_norm") == pytest.approx(norms, rel=1e-5)
    weights, expected = exported(ours / "model"), as_in_files(model.state_dict())
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=1e-5, check_dtype=False)


@pytest.mark.parametrize("size", ["2", "4"])
def test_those_runs_have_an_idle_expert_and_a_rank_without_tokens(trained, size):
    """Expert 3 shares a rank with expert 2. The ranks that hold experts 4 to 7 have no other."""
    moments = state(trained("full", size))

    def used(layer):
        name = f"model.layers.{layer}.block_sparse_moe.experts.{{}}.w2.weight"
        return {n for n in range(EXPERTS) if moments["exp_avg_sq", name.format(n)].any()}

    assert used(0) == BUSY
    assert {n // 2 for n in used(1)} == {0, 1, 2, 3}


def test_a_checkpoint_resumes_at_other_sizes(methods, trained, tmp_path):
    for steps, (ranks, size) in enumerate([(4, 4), (1, 1), (4, 2)], 1):
        run(tmp_path, methods["full"], ranks=ranks, exit_interval=1, **{EP: size})
        assert len(column(tmp_path, "loss")) == steps
    assert_same_run(tmp_path, trained("full"))


def test_eval_divides_the_experts_too(methods, trained):
    settings = {key: methods["full"][key] for key in ("model", "seq_length")}
    settings |= {"data_path": methods["full"]["valid_data_path"], EP: 2}
    before = column(trained("full"), "loss", "eval.jsonl")[0]
    losses = on_ranks(2, lambda: evaluate(EvalConfig(**settings))[0].loss)
    assert losses == pytest.approx([before] * 2, abs=1e-5)


def test_one_ranks_infinite_expert_gradient_stops_all_ranks(methods, tmp_path):
    settings = methods["full"] | {"save": tmp_path, "valid_data_path": None, EP: 2}
    for message in on_ranks(2, failure_of, settings):
        assert "gradient of step 1 is not finite" in message


@pytest.mark.parametrize("size", [2, 4])
def test_bf16_agrees_within_its_rounding(in_bf16, size):
    """The same ranks compute the same micro-batches, so the same experts are chosen."""
    ours, expected = in_bf16[size][0], in_bf16[1][0]
    for key in ("loss", "grad_norm"):
        assert column(ours, key) == pytest.approx(column(expected, key), rel=2e-3)
    ours, expected = state(ours), state(expected)
    for key, tensor in expected.items():
        assert (ours[key] - tensor).norm() <= (2e-3 if key[0] == "weight" else 2e-2) * tensor.norm()


def test_a_ranks_memory_for_experts_falls_in_proportion(methods, in_bf16):
    """In bf16, a weight takes 2 bytes, its gradient 4, and the optimizer's state 12."""
    sizes = {name: t.numel() for name, t in exported(methods["wide"]["model"]).items()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    dense = sum(sizes.values()) - experts
    for size, (_, held) in in_bf16.items():
        replicas = 4 // size
        expected = experts / size * (6 + 12 / replicas) + dense * (6 + 12 / 4)
        assert held == [pytest.approx(expected, rel=0.02)] * 4


def test_the_imbalance_is_the_largest_load_over_the_mean(methods, trained):
    settings = methods["full"]
    routed = routed_by_transformers(
        reference_model(settings["model"]), planned_steps(settings)[0][0]
    )
    loads = [logits.topk(2).indices.flatten().bincount(minlength=EXPERTS) for logits in routed]
    expected = {str(n): (load.max() / load.double().mean()).item() for n, load in enumerate(loads)}
    assert column(trained("full", "pipeline"), "expert_imbalance")[0] == pytest.approx(expected)


@pytest.mark.parametrize("layout", [None, *LAYOUTS["balanced"]])
def test_the_steps_balancing_loss_is_transformers_over_all_its_tokens(methods, trained, layout):
    settings, folder = methods["balanced"], trained("balanced", layout)
    model, ((samples,), _) = reference_model(settings["model"]), planned_steps(settings)
    layers = [load_balancing_loss_func((x,), 4, 2) for x in routed_by_transformers(model, samples)]
    balance = sum(layers) / len(layers)
    (reference_loss(model, samples) + 0.5 * balance).backward()
    assert column(folder, "aux_loss") == pytest.approx([balance.item()], abs=1e-5)
    # After one step, Adam's first moment is a tenth of the gradient.
    ours = {name: 10 * t for (kind, name), t in state(folder).items() if kind == "exp_avg"}
    expected = as_in_files({name: parameter.grad for name, parameter in model.named_parameters()})
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4, check_dtype=False)


def test_the_loads_are_counted_under_the_steps_own_dropout(methods, tmp_path):
    """With one micro-batch in a step, both scopes have the same tokens."""
    noisy = methods["balanced"] | {"hidden_dropout": 0.3, "micro_batch_size": 8}
    ours = run(tmp_path / "step", noisy)
    expected = run(tmp_path / "micro-batch", noisy, router_aux_loss_scope="micro-batch")
    assert column(ours, "aux_loss") == pytest.approx(column(expected, "aux_loss"), abs=1e-6)
    assert_same_run(ours, expected)


@pytest.mark.parametrize(
    ("layout", "experts", "fault", "offer"),
    [
        (Layout(4, expert=2), 0, "this one has none", "size 1 --zero-stage 1"),
        (Layout(4, expert=4), 6, "divide the 6 experts", "size 2 --zero-stage 1"),
        (Layout(4, 2, expert=4), 8, "data-parallel ranks, 2", "size 4 --zero-stage 1 with 8 proc"),
        (Layout(4, zero=3, expert=2), 8, "--zero-stage 1, not 3", "size 2 --zero-stage 1"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_can(layout, experts, fault, offer):
    with pytest.raises(UserError, match=fault) as raised:
        layout.check(ModelShape(2, (4, "attention heads"), experts))
    assert offer in str(raised.value).splitlines()[1]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ({"fp16": {"enabled": True}}, "--fp16"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "--offload-optimizer"),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, "--offload-param"),
    ],
)
def test_fp16_and_offload_are_refused_also_from_a_deepspeed_config(tiny, content, named):
    config = adopt(TrainConfig(**tiny, deepspeed_config="ds.json", **{EP: 2}), content, 2, 1e-5)
    with pytest.raises(UserError, match=f"does not work with {named}, or the same in ds.json"):
        choose_zero_stage(config, 2)


def test_the_scope_of_a_balancing_loss_that_is_off_is_refused(tiny):
    with pytest.raises(UserError, match="Add --router-aux-loss-coef"):
        TrainConfig(**tiny, router_aux_loss_scope="step")
