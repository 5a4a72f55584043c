"""bf16 on a CPU: when `init` chooses it, and the update of a rank that has no peers."""

import json

import pytest
import torch

from pulse_train import EvalConfig, evaluate
from pulse_train.kernels.cpu import processor
from tests.planning.test_first_run import init
from tests.support.cpu_kernels import cpu_kernels
from tests.support.models import make_model, reference_model
from tests.support.runs import column, run, state, train_reference

ZEN_5, SAPPHIRE_RAPIDS = "AuthenticAMD avx512_bf16", "GenuineIntel avx512_bf16 amx_bf16"


@pytest.mark.parametrize(
    ("described", "kernels", "given", "chosen"),
    [
        (ZEN_5, "AVX512-BF16", {}, True),
        (ZEN_5, "AVX2", {}, False),
        (SAPPHIRE_RAPIDS, "AVX2", {}, True),
        ("GenuineIntel avx512_bf16", "AVX512-BF16", {}, False),
        ("AuthenticAMD avx2", "AVX2", {}, False),
        (SAPPHIRE_RAPIDS, "torch", {}, False),
        (SAPPHIRE_RAPIDS, "AVX2", {"fp32": True}, False),
    ],
)
def test_init_chooses_bf16_where_it_is_faster(
    tiny, tmp_path, monkeypatch, described, kernels, given, chosen
):
    monkeypatch.chdir(tmp_path)
    with cpu_kernels(kernels):
        monkeypatch.setattr(processor, "_description", lambda: frozenset(described.split()))
        assert init(tiny, **given).get("bf16", False) == chosen


def test_a_lone_rank_updates_as_adamw_does_and_keeps_steps_too_small_for_bf16(tiny, tmp_path):
    settings = tiny | {"bf16": True, "lr": 1e-5, "lr_decay_style": "constant"}
    folder, model = run(tmp_path / "run", settings), reference_model(tiny["model"])
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    _, norms = train_reference(model, settings, column(folder, "lr"))
    # A gradient that was not cleared would add to the next step's norm.
    assert column(folder, "grad_norm") == pytest.approx(norms, rel=0.05)
    saved = state(folder)
    ours = torch.cat([(saved["weight", name] - start).flatten() for name, start in before.items()])
    theirs = torch.cat([(p - before[name]).flatten() for name, p in model.named_parameters()])
    assert torch.dist(ours, theirs) < 0.1 * theirs.norm()


def test_the_export_and_the_checkpoint_score_as_the_run_validated(tiny, tmp_path):
    model = make_model(tmp_path / "model", dtype=torch.bfloat16)
    folder = run(tmp_path / "run", tiny, model=model, bf16=True, lr=1e-4)
    validated = json.loads((folder / "eval.jsonl").read_text().splitlines()[-1])["loss"]
    flags = {"data_path": tiny["valid_data_path"], "seq_length": tiny["seq_length"], "bf16": True}
    for scored in (folder / "model", folder / "checkpoints" / "iter_0000004"):
        (score,) = evaluate(EvalConfig(model=scored, **flags))
        assert score.loss == pytest.approx(validated, rel=1e-6)
