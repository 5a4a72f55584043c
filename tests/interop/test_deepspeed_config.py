"""A user's own DeepSpeed config."""

import json
import random
from pathlib import Path

import pytest
import torch

from pulse_train import TrainConfig, UserError, train
from pulse_train.engine.internals import deepspeed
from pulse_train.interop.deepspeed_config import adopt, read_user_config
from tests.optim.test_schedule import learning_rate
from tests.support.runs import assert_same_run, column, run

SHIPPED = sorted((Path(__file__).parents[2] / "ds_configs").glob("*.json"))


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), tiny)


def written(tmp_path, content):
    (tmp_path / "ds.json").write_text(json.dumps(content))
    return tmp_path / "ds.json"


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_each_shipped_config_runs_as_it_says(tiny, alone, tmp_path, file):
    stages = 2 if file.stem == "pipeline" else 1
    assert_same_run(run(tmp_path, tiny, ranks=2, pp=stages, deepspeed_config=file), alone)
    used = (tmp_path / "deepspeed.resolved.json").read_text()
    assert '"auto"' not in used
    zero, asked = (json.loads(text)["zero_optimization"] for text in (used, file.read_text()))
    assert zero["stage"] == asked["stage"]
    assert zero.keys() & {"offload_optimizer", "offload_param"} == {
        k for k in asked if "offload" in k
    }


def test_the_files_values_stand_in_for_flags(tiny, alone, tmp_path):
    adam = {"lr": tiny["lr"], "eps": 1e-3, "weight_decay": 0.1, "betas": "auto"}
    content = {
        "gradient_accumulation_steps": 5,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": adam},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    unsaid = dict.fromkeys(["lr", "adam_eps", "weight_decay", "clip_grad", "global_batch_size"])
    folder = run(tmp_path / "run", tiny | unsaid, deepspeed_config=written(tmp_path, content))
    assert_same_run(folder, alone)
    used = json.loads((folder / "deepspeed.resolved.json").read_text())
    assert used["zero_optimization"]["stage3_param_persistence_threshold"] == 0


@pytest.mark.parametrize(
    ("content", "layout"),
    [
        ({"zero_optimization": {"stage": 2, "round_robin_gradients": True}}, {"ranks": 2}),
        ({"zero_optimization": {"stage": 3, "sub_group_size": 3000}}, {"ranks": 2, "tp": 2}),
        (
            {"zero_optimization": {"overlap_comm": True}, "wall_clock_breakdown": True},
            {"ranks": 4, "pp": 2},
        ),
    ],
)
def test_tuning_keys_that_deepspeed_gets_wrong_do_no_harm(tiny, alone, tmp_path, content, layout):
    (file := tmp_path / "deepspeed.json").write_text(json.dumps(content))
    assert_same_run(run(tmp_path, tiny, deepspeed_config=file, **layout), alone)
    assert json.loads(file.read_text()) == content


def test_the_files_scheduler_gives_deepspeeds_rates(tiny, tmp_path):
    parameters = {"warmup_max_lr": tiny["lr"], "warmup_num_steps": 3, "total_num_steps": 6}
    file = written(tmp_path, {"scheduler": {"type": "WarmupDecayLR", "params": parameters}})
    train(TrainConfig(**tiny | {"train_iters": 6}, save=tmp_path / "run", deepspeed_config=file))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs, expected = deepspeed.runtime.lr_schedules.WarmupDecayLR(optimizer, **parameters), []
    for _ in range(6):
        theirs.step()
        expected += theirs.get_last_lr()
    assert column(tmp_path / "run", "lr") == pytest.approx(expected)


def scheduler(kind, **parameters):
    return {"scheduler": {"type": kind, "params": parameters}}


def adopted(tmp_path, content, **flags):
    file = written(tmp_path, content)
    return adopt(
        TrainConfig(model="any", deepspeed_config=file, **flags), read_user_config(file), 1, 2e-5
    )


@pytest.mark.parametrize("kind", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])
def test_any_scheduler_keys_give_the_rates_of_deepspeeds_class(tmp_path, kind):
    choices = {"warmup_num_steps": [1, 2, 7, 40], "warmup_type": ["log", "linear"]}
    if kind == "WarmupCosineLR":
        choices |= {"warmup_min_ratio": [0, 0.3], "cos_min_ratio": [0, 0.2]}
    else:
        choices |= {"warmup_min_lr": [0, 1e-5], "warmup_max_lr": [3e-4, 0.1]}
    chance = random.Random(0)
    for _ in range(40):
        keys = {key: chance.choice(each) for key, each in choices.items() if chance.random() < 0.6}
        if kind != "WarmupLR":
            keys["total_num_steps"] = chance.choice([7, 30, 1040])
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.02)
        theirs, expected = getattr(deepspeed.runtime.lr_schedules, kind)(optimizer, **keys), []
        # Older releases of DeepSpeed let the cosine rise again after its end.
        steps = keys["total_num_steps"] if kind == "WarmupCosineLR" else 1050
        for _ in range(steps):
            theirs.step()
            expected += theirs.get_last_lr()
        config = adopted(
            tmp_path, scheduler(kind, **keys) | {"optimizer": {"params": {"lr": 0.02}}}
        )
        ours = [learning_rate(config, step + 1, 5000) for step in range(steps)]
        torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-15, msg=str(keys))


def test_a_flag_wins_over_deepspeeds_default_and_auto_means_ours(tmp_path):
    config = adopted(tmp_path, scheduler("WarmupDecayLR"), lr=0.5, min_lr=0.1, lr_warmup_fraction=0)
    assert [learning_rate(config, step, 2) for step in (1, 2)] == pytest.approx([0.5, 0.3])
    auto = dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    config = adopted(tmp_path, scheduler("WarmupDecayLR", **auto))
    assert [learning_rate(config, step, 2) for step in (1, 2)] == [2e-5, 1e-5]


@pytest.mark.parametrize(
    ("content", "given", "message"),
    [
        ({"zero_optimization": {"stage": 2}}, {"zero_stage": 1}, "stage = 2 .* --zero-stage 1"),
        ({"gradient_clipping": 1.0}, {}, "gradient_clipping = 1 .* --clip-grad 0.5"),
        ({"train_micro_batch_size_per_gpu": 4}, {"micro_batch_size": 1}, "= 4 .*-batch-size 1"),
        ({"bf16": {"enabled": False}}, {"bf16": True}, "bf16.enabled = False .* --bf16"),
        ({"fp16": {"enabled": True}}, {"bf16": True}, "fp16.enabled = True .* --bf16"),
        ({"gradient_accumulation_steps": 2}, {}, "steps = 2 .* --global-batch-size 5"),
        ({"optimizer": {"type": "Lamb"}}, {}, "cannot honour optimizer.type"),
        ({"zero_optimization": {"stagee": 1}}, {}, "DeepSpeed refuses .*stagee"),
        (scheduler("WarmupLR", warmup_steps=3), {}, "Did you mean warmup_num_steps"),
        (scheduler("WarmupLR", last_batch_iteration=3), {}, "cannot honour .*last_batch"),
        (scheduler("WarmupLR"), {"lr_warmup_samples": 9}, "count steps"),
    ],
)
def test_a_contradiction_names_both_sides(tiny, tmp_path, content, given, message):
    file = written(tmp_path, content)
    with pytest.raises(UserError, match=message):
        train(TrainConfig(**tiny, **given, save=tmp_path / "run", deepspeed_config=file))
