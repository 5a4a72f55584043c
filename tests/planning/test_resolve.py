"""The flat config becomes the resolved one: no synonyms, no open values, and read-only."""

import json
import pickle
from dataclasses import FrozenInstanceError, fields

import pytest
import torch
import yaml

from pulse_train import TrainConfig
from pulse_train.config.megatron import IdleOptions, ShapeOptions, SynonymOptions
from pulse_train.config.model import PrecisionOptions
from pulse_train.interop.parsing import parse
from pulse_train.planning.hardware import Processes
from pulse_train.planning.resolve import resolve
from pulse_train.weights.folders import find_folders


def resolved(tiny, ranks=1, **options):
    config = TrainConfig(model=tiny["model"], **options)
    return resolve(config, find_folders(config), Processes(ranks, torch.device("cpu"))).config


def parts_of(config):
    return [getattr(config, field.name) for field in fields(config) if field.name != "_stored"]


def names_in(*groups):
    return {field.name for group in groups for field in fields(group)}


def test_each_option_reaches_a_part_unless_it_is_a_synonym_or_idle(tiny):
    left_behind = names_in(SynonymOptions, IdleOptions, ShapeOptions, PrecisionOptions)
    expected = names_in(TrainConfig) - left_behind | {"precision"}
    assert names_in(*parts_of(resolved(tiny))) == expected


def test_open_values_are_filled_in_without_data_or_a_run_directory(tiny):
    config = resolved(tiny)
    assert config.optimizer.lr > 0 and config.data.seq_length > 0
    assert (config.model.precision, config.parallel.zero_stage) == ("fp32", 0)
    assert config.parallel.tile_size == 1024
    assert resolved(tiny, ranks=2).parallel.zero_stage == 1


@pytest.mark.parametrize(
    "synonym",
    [
        {"recompute_granularity": "full"},
        {"deepspeed_activation_checkpointing": True},
        {"recompute_method": "uniform", "recompute_num_layers": 1},
    ],
    ids=str,
)
def test_megatrons_names_for_activation_checkpointing_give_the_same_parts(tiny, synonym):
    ours = resolved(tiny, checkpoint_activations=True)
    assert parts_of(resolved(tiny, **synonym)) == parts_of(ours) != parts_of(resolved(tiny))


def test_a_deepspeed_config_gives_the_same_parts_as_the_flags(tiny, tmp_path):
    content = {"bf16": {"enabled": True}, "optimizer": {"params": {"lr": 0.25}}}
    (tmp_path / "ds.json").write_text(json.dumps(content))
    config = resolved(tiny, deepspeed_config=tmp_path / "ds.json", remote_device="cpu")
    assert (config.model.precision, config.optimizer.lr) == ("bf16", 0.25)
    assert (config.parallel.offload_param, config.parallel.zero_stage) == (True, 3)


def test_a_resolved_config_cannot_be_changed_in_this_process_or_another(tiny):
    config = resolved(tiny, lr=0.5)
    config.stored()["lr"] = 1.0
    assert config.stored()["lr"] == 0.5
    for each in (config, pickle.loads(pickle.dumps(config))):
        with pytest.raises(FrozenInstanceError):
            each.optimizer.lr = 1.0
        with pytest.raises(FrozenInstanceError):
            each.optimizer = None


def test_the_stored_form_resolves_to_the_same_parts(tiny, tmp_path):
    config = resolved(tiny, bf16=True, lora_rank=4, offload_activations=True, epochs=2)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.stored()))
    again = parse(TrainConfig, ["--config", str(tmp_path / "config.yaml")], "train")
    result = resolve(again, find_folders(again), Processes(1, torch.device("cpu")))
    assert parts_of(result.config) == parts_of(config)
