"""Each objective on real ranks, against its definition on transformers, and that against TRL."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from pulse_train import EvalConfig, TrainConfig, evaluate, train
from pulse_train.config.data import DataOptions
from pulse_train.data.dataset.loading import load_data
from pulse_train.data.dataset.preference_example import is_rejected
from pulse_train.data.dataset.sampler import DataPosition, StepSampler
from pulse_train.data.tokenization.tokenizer import load_tokenizer
from pulse_train.distributed.world import join_world
from tests.support.dialogues import write_jsonl
from tests.support.models import as_in_files, make_model, reference_model
from tests.support.preferences import by_definition, log_probs_of, make_other_model, reference_point
from tests.support.ranks import on_ranks
from tests.support.runs import lines, spelt_out, state

OBJECTIVES = {
    "dpo": {"beta": 0.2, "label_smoothing": 0.1, "sft_weight": 0.3},
    "ipo": {"beta": 0.4},
    "orpo": {"beta": 0.5},
    "simpo": {"beta": 1.5, "simpo_gamma": 0.7, "label_smoothing": 0.05},
    "kto": {"beta": 0.3, "desirable_weight": 1.4, "undesirable_weight": 0.6, "sft_weight": 0.1},
}


def examples_of(settings, objective):
    """Those of the first step, and those of the validation set."""
    paths = {key: settings[key] for key in ("data_path", "valid_data_path")}
    options, length = DataOptions(**paths, objective=objective), settings["seq_length"]
    data = load_data(options, load_tokenizer(settings["model"]), length)
    step = StepSampler(data.train, length, settings["global_batch_size"], 1234).step(DataPosition())
    valid = data.valid["validation"]
    return step.examples, [valid.example(n) for n in range(valid.example_bounds[-1])]


def gradients_of(model):
    return as_in_files({name: parameter.grad for name, parameter in model.named_parameters()})


def defined(settings, other, objective, numbers):
    model, reference = reference_model(settings["model"]), reference_model(other)
    step, valid = examples_of(settings, objective)
    loss, margins = by_definition(model, reference, step, objective, **numbers)
    loss.backward()
    line = {"loss": loss.item(), "examples": len(step), "reward_margin": margins.mean().item()}
    line["reward_accuracy"] = (margins > 0).double().mean().item()
    with torch.no_grad():
        for side, rejected in (("chosen", False), ("rejected", True)):
            samples = [s for each in step for s in each.samples if is_rejected(s) == rejected]
            sums = [log_probs_of(model, sample).sum().item() for sample in samples]
            line[f"{side}_log_prob"] = sum(sums) / len(sums)
        loss, margins = by_definition(model, reference, valid, objective, **numbers)
        if objective == "kto":
            assert reference_point(model, reference, step) > 0.1
    score = {"loss": loss.item(), "examples": len(valid), "reward_margin": margins.mean().item()}
    return line, score, gradients_of(model)


@pytest.fixture(scope="module")
def expected(pairs, other_model):
    return cache(lambda objective: defined(pairs, other_model, objective, OBJECTIVES[objective]))


def dpo_by_hand(chosen, rejected):
    ratios = [reply.log_probs.sum() - reply.reference_log_prob for reply in (chosen, rejected)]
    margin = 0.2 * (ratios[0] - ratios[1])
    return 0.9 * F.softplus(-margin) + 0.1 * F.softplus(margin) - 0.3 * chosen.log_probs.mean()


def train_each(folder, settings, other, objectives):
    settings = spelt_out(settings) | {"train_iters": 1, "clip_grad": 0}
    with join_world(TrainConfig(**settings)):
        for name in objectives:
            own = {"objective": "dpo"} if name == "own" else {"objective": name, **OBJECTIVES[name]}
            own["reference_model"] = None if name in ("orpo", "simpo") else other
            config = TrainConfig(**settings | own, save=folder / name)
            train(config, loss=dpo_by_hand if name == "own" else None)


def assert_step(folder, line, score, gradients):
    for found, wanted in ((lines(folder)[0], line), (lines(folder, "eval.jsonl")[0], score)):
        assert {key: found[key] for key in wanted} == pytest.approx(wanted, abs=1e-5, rel=1e-5)
    # After one step, Adam's first moment is a tenth of the gradient.
    ours = {n: 10 * t for (kind, n), t in state(folder).items() if kind == "exp_avg"}
    # A loss on whole replies has gradients above 1, so the bound follows the largest.
    bound = 1e-5 * max(1, *(each.abs().max().item() for each in gradients.values()))
    torch.testing.assert_close(ours, gradients, atol=bound, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, {"micro_batch_size": 2}), (4, {"tp": 2, "pp": 2}), (2, {"zero": 3})],
    ids=["one-process", "tp2-pp2", "zero3"],
)
def test_each_objective_has_the_loss_and_gradient_of_its_definition(
    pairs, other_model, expected, tmp_path, ranks, layout
):
    on_ranks(ranks, train_each, tmp_path, pairs | layout, other_model, [*OBJECTIVES, "own"])
    for objective in OBJECTIVES:
        assert_step(tmp_path / objective, *expected(objective))
    *counts, gradients = expected("dpo")
    common = ({key: each[key] for key in ("loss", "examples")} for each in counts)
    assert_step(tmp_path / "own", *common, gradients)
    (step,) = lines(tmp_path / "dpo")
    assert step["computed_tokens"] < step["tokens"] - step["samples"]


def test_experts_and_a_rank_without_an_example(pairs, tmp_path):
    settings = pairs | {
        "model": str(make_model(tmp_path / "in", "mixtral")),
        "global_batch_size": 1,
    }
    other = str(make_other_model(tmp_path / "other", "mixtral"))
    assert len(examples_of(settings, "dpo")[0]) < 3
    on_ranks(3, train_each, tmp_path, settings, other, ["dpo"])
    assert_step(tmp_path / "dpo", *defined(settings, other, "dpo", OBJECTIVES["dpo"]))


@pytest.mark.parametrize("objective", ["dpo", "ipo", "kto"])
def test_eval_gives_the_score_of_the_definition(pairs, other_model, expected, objective):
    settings = {"model": pairs["model"], "data_path": pairs["valid_data_path"], "seq_length": 72}
    settings |= {"objective": objective, "reference_model": other_model} | OBJECTIVES[objective]
    (score,) = evaluate(EvalConfig(**settings))
    found, wanted = score.as_line(), expected(objective)[1]
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, abs=1e-5)
    assert found["perplexity"] is None


def padded(samples, prefix=""):
    def column(values):
        return pad_sequence([torch.from_numpy(each).long() for each in values], batch_first=True)

    return {
        f"{prefix}input_ids": column(sample.ids for sample in samples),
        f"{prefix}attention_mask": column(sample.ids >= 0 for sample in samples),
        f"{prefix}completion_mask": column(sample.trained for sample in samples),
    }


@pytest.mark.parametrize("objective", ["dpo", "ipo", "kto"])
def test_the_definition_is_that_of_trls_trainer(pairs, other_model, tmp_path, objective):
    import trl

    numbers = {"beta": 0.2}
    step, record = examples_of(pairs, objective)[0], {"prompt": "a", "chosen": "b", "rejected": "c"}
    if objective != "kto":
        batch = padded([each.samples[side] for side in (0, 1) for each in step])
    else:
        numbers |= {"desirable_weight": 1.4, "undesirable_weight": 0.6}
        batch = padded([each.samples[0] for each in step])
        batch |= padded([each.mismatched.samples[0] for each in step], "KL_")
        batch["label"] = torch.tensor([not is_rejected(each.samples[0]) for each in step])
    model, reference = map(AutoModelForCausalLM.from_pretrained, (pairs["model"], other_model))
    name, plain = objective.upper(), {"bf16": False, "use_cpu": True, "report_to": "none"}
    if objective == "ipo":
        name, plain["loss_type"] = "DPO", ["ipo"]
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        reference,
        getattr(trl, f"{name}Config")(tmp_path, gradient_checkpointing=False, **plain, **numbers),
        train_dataset=Dataset.from_list([record] * 2),
        processing_class=AutoTokenizer.from_pretrained(pairs["model"]),
    )
    loss = trainer.compute_loss(model.train(), batch)
    loss.backward()
    line, _, gradients = defined(pairs, other_model, objective, numbers)
    assert loss.item() == pytest.approx(line["loss"], abs=1e-5, rel=1e-6)
    torch.testing.assert_close(gradients_of(model), gradients, atol=1e-5, rtol=0, check_dtype=False)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("objective", ["simpo", "orpo"])
def test_the_definition_is_that_of_trls_formula(pairs, objective):
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    model, step = reference_model(pairs["model"]), examples_of(pairs, objective)[0]
    means = [
        torch.stack([log_probs_of(model, each.samples[side]).mean() for each in step])
        for side in (0, 1)
    ]
    # TRL's supervised term in ORPO also covers the prompt, so it is left out here.
    numbers = OBJECTIVES[objective] | {"sft_weight": 0}
    cpu = SimpleNamespace(device="cpu")
    trainer = SimpleNamespace(**numbers, accelerator=cpu, alpha=0.0, loss_type="simpo")
    if objective == "simpo":
        theirs = CPOTrainer.cpo_loss(trainer, *means)[0].mean()
    else:
        theirs = -ORPOTrainer.odds_ratio_loss(trainer, *means)[0].mean()
    ours = by_definition(model, None, step, objective, **numbers)[0]
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-6)


def test_a_weighted_mean_has_no_perplexity(pairs, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [3, 4, 5], "weights": [0, 2, 500]}])
    flags = {
        "data_path": [data],
        "valid_data_path": [write_jsonl(tmp_path / "v.jsonl", [{"text": "plain"}])],
    }
    weighted, plain = evaluate(EvalConfig(model=pairs["model"], **flags))
    assert weighted.as_line()["perplexity"] is None and plain.as_line()["perplexity"] > 1
