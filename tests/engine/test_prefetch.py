"""ZeRO 3 fetches weights ahead of their use, also where one block exceeds its usual buckets."""

import json
from collections import Counter

import pytest

from pulse_train.engine import settings as engine_settings
from pulse_train.engine.engine import Engine
from tests.support.models import make_model
from tests.support.ranks import on_ranks
from tests.support.runs import train_on_rank

#: Llama 3 70B with each width divided by this, and with 10 of its 80 layers.
SHRINK = 128
SHAPE = {
    "hidden_size": 8192 // SHRINK,
    "intermediate_size": 28672 // SHRINK,
    "vocab_size": 128256 // SHRINK,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "num_hidden_layers": 10,
}
BUCKET = engine_settings.BUCKET["cuda"] // SHRINK**2
BLOCK, TABLE = 855_654_400 // SHRINK**2, 128256 * 8192 // SHRINK**2


def gathering_in_the_last_step(settings):
    """Counts of elements: all that were gathered, those that came too late, and the most held."""
    from deepspeed.runtime.zero import partitioned_param_coordinator as module

    engine_settings.BUCKET["cpu"] = BUCKET
    counts, held, absent = Counter(), set(), module.ZeroParamStatus.NOT_AVAILABLE
    coordinator, name = module.PartitionedParameterCoordinator, "__all_gather_params"
    name = f"_{coordinator.__name__}{name}"
    fetch, gather = coordinator.fetch_sub_module, getattr(coordinator, name)
    step = Engine.accumulate

    def watched_fetch(self, layer, forward):
        needed = set(module.iter_params(layer, recurse=module.z3_leaf_module(layer)))
        counts["late"] += sum(each.ds_numel for each in needed if each.ds_status == absent)
        fetch(self, layer, forward)

    def watched_gather(self, parameters, forward):
        counts["all"] += sum(each.ds_numel for each in parameters if each.ds_status == absent)
        gather(self, parameters, forward)
        held.update(parameters)
        live = sum(each.ds_numel for each in held if each.ds_status != absent)
        counts["most"] = max(counts["most"], live)

    def watched_step(*arguments, **options):
        counts.clear()
        step(*arguments, **options)
        results.append(counts.copy())

    results = []
    coordinator.fetch_sub_module, Engine.accumulate = watched_fetch, watched_step
    setattr(coordinator, name, watched_gather)
    train_on_rank(settings)
    return results[-1]


@pytest.fixture(scope="module")
def large(tiny, tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("70B"), "llama2", **SHAPE)
    # DeepSpeed keeps small weights whole. At the true size, those are the norms alone.
    zero = {"stage": 3, "stage3_param_persistence_threshold": SHAPE["hidden_size"]}
    (model / "zero.json").write_text(json.dumps({"zero_optimization": zero}))
    settings = tiny | {"model": str(model), "deepspeed_config": str(model / "zero.json")}
    # DeepSpeed learns the order of the layers in the first two micro-batches.
    return settings | {"valid_data_path": [], "global_batch_size": 2, "train_iters": 4}


@pytest.mark.parametrize(
    "flags",
    [{"checkpoint_activations": True}, {"checkpoint_activations": False, "lora_rank": 2}],
    ids=["recomputed", "lora"],
)
def test_nine_tenths_of_a_70b_models_weights_are_prefetched(large, tmp_path, flags):
    for counts in on_ranks(2, gathering_in_the_last_step, large | flags | {"save": tmp_path}):
        assert counts["late"] < 0.1 * counts["all"]
        assert counts["most"] < 2 * BLOCK + 1.2 * TABLE
