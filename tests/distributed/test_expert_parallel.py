"""Expert parallelism on real processes. All runs on four ranks share one start-up."""

import gc
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from pulse_train import EvalConfig, TrainConfig, TrainingError, UserError, evaluate
from pulse_train.config.parallel import ProcessOptions
from pulse_train.distributed.layout import Layout, ModelShape
from pulse_train.distributed.world import join_world
from pulse_train.engine.engine import Engine
from pulse_train.engine.settings import choose_zero_stage
from pulse_train.engine.user_config import adopt
from tests.support.dialogues import write_jsonl
from tests.support.models import as_in_files, make_model, reference_loss, reference_model
from tests.support.ranks import on_ranks
from tests.support.runs import (
    assert_same_run,
    column,
    exported,
    planned_steps,
    state,
    train_on_rank,
    train_reference,
)

EP, EXPERTS = "expert_model_parallel_size", 8
#: The first layer sends tokens to these experts alone.
BUSY = {0, 1, 2}
#: For each way to train, the layouts on four ranks that must equal one process.
LAYOUTS = {
    "full": {
        "2": {EP: 2},
        "4": {EP: 4, "zero": 0},
        "tensor": {EP: 2, "tp": 2, "sequence_parallel": True, "checkpoint_activations": True},
        "pipeline": {EP: 2, "pp": 2},
    },
    "odd sizes": {"2": {EP: 2}},
    "lora on experts alone": {"2": {EP: 2, "checkpoint_activations": True}},
    "qlora": {"tensor": {EP: 2, "tp": 2}},
    "dpo": {"pipeline": {EP: 2, "pp": 2}},
    "balanced": {
        "4": {EP: 4},
        "model": {"tp": 2, "pp": 2, "sequence_parallel": True},
        "zero 3": {"zero": 3},
    },
}


def lopsided_model(folder):
    """The first coordinate of every embedding is large, and decides the first layer's experts."""
    make_model(folder, "mixtral", num_local_experts=EXPERTS, num_hidden_layers=2)
    weights = {name: tensor.clone() for name, tensor in exported(folder).items()}
    weights["model.embed_tokens.weight"][:, 0] = 20
    first, second = (f"model.layers.{n}.block_sparse_moe.gate.weight" for n in range(2))
    weights[first][:, 0] = torch.tensor([0.0 if n in BUSY else -4.0 for n in range(EXPERTS)])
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
    before, after, step = live_bytes(), [], Engine.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "step", lambda *all: (step(*all), after.append(live_bytes()))[0])
        train_on_rank(settings)
    return after[0] - before


def scores_of(settings):
    keys = ("model", "data_path", "seq_length", EP)
    return [asdict(score) for score in evaluate(EvalConfig(**{k: settings[k] for k in keys}))]


def failure_of(settings):
    """Train with a gradient that is infinite in the last rank's experts alone."""
    step = Engine.step

    def spoilt(engine, *arguments):
        if torch.distributed.get_rank() == 3:
            next(iter(engine._experts._buffers)).main_grad[0, 0] = torch.inf
        return step(engine, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(TrainingError) as raised:
        patch.setattr(Engine, "step", spoilt)
        train_on_rank(settings)
    return str(raised.value)


def in_turn(jobs):
    with join_world(ProcessOptions()):
        return {name: function(settings) for name, function, settings in jobs}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def alone(methods, folder):
    def job(name, function=train_on_rank, **changes):
        return name, function, methods[name] | {"save": folder / name} | changes

    jobs = [job("wide", memory_of), *map(job, LAYOUTS)]
    noisy = methods["balanced"] | {"hidden_dropout": 0.3, "micro_batch_size": 8}
    for scope in ("step", "micro-batch"):
        changes = {"save": folder / f"noisy, {scope}", "router_aux_loss_scope": scope}
        jobs.append((scope, train_on_rank, noisy | changes))
    jobs.append(("eval", scores_of, methods["full"] | {EP: 1}))
    return on_ranks(1, in_turn, jobs)[0]


@pytest.fixture(scope="module")
def divided(methods, folder):
    """What each of four ranks returns for each run."""

    def job(method, name, changes, function=train_on_rank):
        name = f"{method}, {name}"
        return name, function, methods[method] | {"save": folder / name} | changes

    jobs = [job("wide", size, {EP: size}, memory_of) for size in (1, 2, 4)]
    jobs += [job(method, *each) for method in LAYOUTS for each in LAYOUTS[method].items()]
    jobs += [job("full", "resumed", {EP: size, "exit_interval": 1}) for size in (4, 1, 2)]
    jobs.append(job("full", "eval", {EP: 4}, scores_of))
    jobs.append(job("full", "spoilt", {EP: 4}, failure_of))
    return on_ranks(4, in_turn, jobs)


def routed_by_transformers(model, samples):
    """Each layer's router logits for all the tokens that a step computes."""
    inputs = [torch.from_numpy(s.ids[: np.flatnonzero(s.trained)[-1]]) for s in samples]
    routed = [model(ids[None], output_router_logits=True).router_logits for ids in inputs]
    return [torch.cat(each) for each in zip(*routed, strict=True)]


@pytest.mark.parametrize(("method", "layout"), [(m, n) for m in LAYOUTS for n in LAYOUTS[m]])
def test_a_layout_equals_one_process(alone, divided, folder, method, layout):
    ours, expected = folder / f"{method}, {layout}", folder / method
    assert_same_run(ours, expected)
    assert column(ours, "expert_imbalance") == column(expected, "expert_imbalance")


def test_four_ranks_clip_as_transformers_and_torch_do(methods, divided, folder):
    settings, ours = methods["full"], folder / "full, 4"
    model = reference_model(settings["model"])
    losses, norms = train_reference(model, settings, column(ours, "lr"))
    assert min(norms) > settings["clip_grad"]
    assert column(ours, "loss") == pytest.approx(losses, abs=1e-5)
    assert column(ours, "grad_norm") == pytest.approx(norms, rel=1e-5)
    weights, expected = exported(ours / "model"), as_in_files(model.state_dict())
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=1e-5, check_dtype=False)


@pytest.mark.parametrize("size", [2, 4])
def test_those_runs_have_an_idle_expert_and_a_rank_without_tokens(divided, folder, size):
    """Expert 3 shares a rank with expert 2. The ranks that hold experts 4 to 7 have no other."""
    moments = state(folder / f"full, {size}")

    def used(layer):
        name = f"model.layers.{layer}.block_sparse_moe.experts.{{}}.w2.weight"
        return {n for n in range(EXPERTS) if moments["exp_avg_sq", name.format(n)].any()}

    assert used(0) == BUSY
    assert {n // 2 for n in used(1)} == {0, 1, 2, 3}


def test_a_checkpoint_resumes_at_other_sizes(alone, divided, folder):
    assert_same_run(folder / "full, resumed", folder / "full")


def test_eval_divides_the_experts_too(alone, divided):
    (expected,) = alone["eval"]
    for rank in divided:
        assert rank["full, eval"][0]["loss"] == pytest.approx(expected["loss"], abs=1e-5)


def test_one_ranks_infinite_expert_gradient_stops_all_ranks(divided):
    assert all("gradient of step 1 is not finite" in rank["full, spoilt"] for rank in divided)


@pytest.mark.parametrize("size", [2, 4])
def test_bf16_agrees_within_its_rounding(divided, folder, size):
    """The same ranks compute the same micro-batches, so the same experts are chosen."""
    ours, expected = folder / f"wide, {size}", folder / "wide, 1"
    for key in ("loss", "grad_norm"):
        assert column(ours, key) == pytest.approx(column(expected, key), rel=2e-3)
    ours, expected = state(ours), state(expected)
    for key, tensor in expected.items():
        assert (ours[key] - tensor).norm() <= (2e-3 if key[0] == "weight" else 2e-2) * tensor.norm()


def test_a_ranks_memory_for_experts_falls_in_proportion(methods, alone, divided):
    """In bf16, a weight takes 2 bytes, its gradient 4, and the optimizer's state 12."""
    sizes = {name: t.numel() for name, t in exported(methods["wide"]["model"]).items()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    dense = sum(sizes.values()) - experts
    assert alone["wide"] == pytest.approx(18 * (experts + dense), rel=0.02)
    for size in (1, 2, 4):
        expected = experts / size * (6 + 12 / (4 / size)) + dense * (6 + 12 / 4)
        assert [rank[f"wide, {size}"] for rank in divided] == [
            pytest.approx(expected, rel=0.02)
        ] * 4


def test_the_imbalance_is_the_largest_load_over_the_mean(methods, divided, folder):
    settings = methods["full"]
    routed = routed_by_transformers(
        reference_model(settings["model"]), planned_steps(settings)[0][0]
    )
    loads = [logits.topk(2).indices.flatten().bincount(minlength=EXPERTS) for logits in routed]
    expected = {str(n): (load.max() / load.double().mean()).item() for n, load in enumerate(loads)}
    assert column(folder / "full, pipeline", "expert_imbalance")[0] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["balanced", "balanced, 4", "balanced, model", "balanced, zero 3"])
def test_the_steps_balancing_loss_is_transformers_over_all_its_tokens(
    methods, alone, divided, folder, name
):
    settings = methods["balanced"]
    model, ((samples,), _) = reference_model(settings["model"]), planned_steps(settings)
    layers = [load_balancing_loss_func((x,), 4, 2) for x in routed_by_transformers(model, samples)]
    balance = sum(layers) / len(layers)
    (reference_loss(model, samples) + 0.5 * balance).backward()
    assert column(folder / name, "aux_loss") == pytest.approx([balance.item()], abs=1e-5)
    # After one step, Adam's first moment is a tenth of the gradient.
    ours = {name: 10 * t for (kind, name), t in state(folder / name).items() if kind == "exp_avg"}
    expected = as_in_files({name: parameter.grad for name, parameter in model.named_parameters()})
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4, check_dtype=False)


def test_the_loads_are_counted_under_the_steps_own_dropout(alone, folder):
    """With one micro-batch in a step, both scopes have the same tokens."""
    ours, expected = folder / "noisy, step", folder / "noisy, micro-batch"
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
    config = adopt(TrainConfig(**tiny, deepspeed_config="ds.json", **{EP: 2}), content, 2)
    with pytest.raises(UserError, match=f"does not work with {named}, or the same in ds.json"):
        choose_zero_stage(config, 2)


def test_the_scope_of_a_balancing_loss_that_is_off_is_refused(tiny):
    with pytest.raises(UserError, match="Add --router-aux-loss-coef"):
        TrainConfig(**tiny, router_aux_loss_scope="step")
