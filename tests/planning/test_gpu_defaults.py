"""What `train` chooses on GPUs. The decision needs only their size, so a CPU can test it."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict

import pytest
import torch
import yaml

from pulse_train import TrainConfig
from pulse_train.cli import dispatch
from pulse_train.config.commands import PlanConfig
from pulse_train.config.options import explicit
from pulse_train.distributed.host_memory import host_memory
from pulse_train.interop.deepspeed_config import adopt
from pulse_train.model.config import ModelConfig
from pulse_train.model.registry import spec_of
from pulse_train.planning import hardware
from pulse_train.planning.estimator.search import estimates, job_of
from pulse_train.planning.gpu_defaults import EarlierRun, decide, fixed_by
from pulse_train.planning.hardware import Gpu, Hardware, hardware_of
from pulse_train.trainer.setup import set_up
from tests.planning.estimator.conftest import LLAMA_2_7B
from tests.planning.estimator.test_plan import GIB, ONE_COPY
from tests.support.models import make_model
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_run, run, train_on_rank

SMALL = LLAMA_2_7B | {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}


def config_of(**options):
    usual = {"model": "any", "bf16": True, "seq_length": 2048, "global_batch_size": 64}
    return TrainConfig(**usual | options)


def decided(gpus, shape=LLAMA_2_7B, earlier=None, config=None, **options):
    model_config = ModelConfig(spec_of(shape, "config.json"), dtype=torch.bfloat16)
    return decide(config or config_of(**options), model_config, gpus, earlier)


@pytest.mark.parametrize(("gpus", "memory"), [(8, 80), (8, 24), (1, 80), (32, 40)])
def test_train_takes_what_plan_ranks_first(tmp_path, capsys, gpus, memory):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B))
    words = f"--gpus {gpus} --gpu-memory {memory} --global-batch-size 64 {ONE_COPY} --json --top 1"
    dispatch(["plan", "--model", str(tmp_path), *words.split()])
    first = json.loads(capsys.readouterr().out)
    config, note, warning = decided(Hardware(gpus, memory))
    assert first["flags"].partition(" --global")[0] == note.partition(": ")[2] and warning is None
    assert (
        f"stage {config.zero_stage} --micro-batch-size {config.micro_batch_size} " in first["flags"]
    )


@pytest.mark.parametrize(("batch", "size"), [(64, 16), (6, 3), (1, 1)])
def test_a_small_model_gets_up_to_32k_tokens_or_its_share_of_the_step(batch, size):
    config = decided(Hardware(2, 80), SMALL, global_batch_size=batch).config
    assert (config.micro_batch_size, config.zero_stage) == (size, 1)
    assert not (config.recomputes or config.offload_optimizer)


@pytest.mark.parametrize(
    "given",
    [
        {"micro_batch_size": 1},
        {"zero_stage": 3},
        {"zero_stage": 0},
        {"checkpoint_activations": False},
        {"offload_optimizer": False},
        {"tensor_model_parallel_size": 2},
        {"pipeline_model_parallel_size": 2},
    ],
    ids=str,
)
def test_what_the_user_gave_is_kept(given):
    config = decided(Hardware(4, 24), **given).config
    assert given.items() <= explicit(config).items()
    assert {"micro_batch_size", "zero_stage", "checkpoint_activations"} <= explicit(config).keys()


def test_the_experts_are_divided_as_the_user_says_and_no_other_way():
    # transformers' defaults for the family are those of Mixtral 8x7B: 87 GiB in bf16.
    mixtral, gpus = {"model_type": "mixtral"}, Hardware(128, 80)
    config, note, warning = decided(gpus, mixtral, expert_model_parallel_size=8)
    assert (config.expert_model_parallel_size, config.zero_stage) == (8, 1)
    assert "too small to keep 128 GPUs busy" in warning and "may not fit" not in warning
    assert "--expert-model-parallel-size 8" in note
    config = decided(gpus, mixtral).config
    assert (config.expert_model_parallel_size, config.zero_stage) == (1, 3)
    # Offload would fit, but divided experts cannot have it.
    config, _, warning = decided(Hardware(8, 80), mixtral, expert_model_parallel_size=8)
    assert not config.offload_optimizer and "may not fit" in warning


def test_megatrons_names_count_as_given():
    assert decided(Hardware(8, 24)).config.recomputes
    assert not decided(Hardware(8, 24), recompute_granularity="selective").config.recomputes
    assert decided(Hardware(1, 12)).config.offload_param
    assert not decided(Hardware(1, 12), remote_device="none").config.offload_param


@pytest.mark.parametrize(
    ("user", "sizes"),
    [
        ({"gradient_accumulation_steps": 8}, (1, 16)),
        ({"train_micro_batch_size_per_gpu": 2}, (2, 8)),
        ({"train_batch_size": 12}, (6, 12)),
    ],
)
def test_a_deepspeed_config_keeps_its_batch_sizes(user, sizes):
    config = fixed_by(
        user, adopt(TrainConfig(model="any", bf16=True, seq_length=2048), user, 2, 1e-5)
    )
    config = decided(Hardware(2, 80), SMALL, config=config).config
    assert (config.micro_batch_size, config.global_batch_size) == sizes


def test_offload_gets_the_stage_that_fits():
    # Under ZeRO 1 and 2 the weights and the fp32 gradients stay on the device: 37.7 GiB.
    config, _, warning = decided(Hardware(1, 40), offload_optimizer=True)
    assert (config.zero_stage, config.offload_param, warning) == (3, False, None)


def test_where_nothing_fits_the_leanest_starts_with_a_warning():
    assert decided(Hardware(1, 80, 1, 512)).config.offload_optimizer
    for config, _, warning in (
        decided(Hardware(1, 80, 1, 8)),
        decided(Hardware(1, 80, 1, 512), optimizer="apex-adam"),
    ):
        assert not config.offload_optimizer and "--lora-rank" in warning
        assert config.recomputes and config.micro_batch_size == 1
    assert "on the host" in decided(Hardware(1, 80, 1, 64), offload_optimizer=True).warning


def test_an_impossible_layout_is_left_to_its_own_check():
    config = config_of(tensor_model_parallel_size=3)
    assert decided(Hardware(8, 80), config=config) == (config, None, None)


def test_a_resume_keeps_the_choice_on_like_gpus_alone():
    before = config_of(micro_batch_size=2, zero_stage=2)
    before = asdict(before)  # A checkpoint spells out every option.

    def size(gpus, memory, recorded=80, **options):
        earlier = EarlierRun(before, 2, recorded)
        return decided(Hardware(gpus, memory), SMALL, earlier, **options).config.micro_batch_size

    assert size(2, 80) == size(2, 79.6) == size(2, 40, recorded=None) == 2
    assert size(2, 80, checkpoint_activations=True) == 2
    assert size(4, 80) == size(2, 40) == size(2, 80, recorded=0) == 16
    assert size(2, 80, global_batch_size=32) == 16
    assert size(2, 80, micro_batch_size=3) == 3


def test_ranks_divide_what_they_share_and_the_poorest_counts():
    shared, own = Gpu("a", 80 * GIB, "one", 300 * GIB), Gpu("b", 48 * GIB, "two", 100 * GIB)
    assert hardware_of([shared, shared, own]) == Hardware(3, 40, 2, 200)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_jobs_limit_counts_as_the_hosts_memory(tmp_path, line, file):
    limit = tmp_path / "sys/fs/cgroup" / file
    inner = limit.parent / "step" / limit.name
    for path, text in ((tmp_path / "proc/self/cgroup", line), (limit, "4096"), (inner, "max")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert host_memory(tmp_path) == 4096


def train_as_if_on_gpus(settings, memory):
    """Trains on the CPU. Returns what was printed."""
    hardware.gpu_of = lambda _: Gpu("shared", memory * GIB, "host", 64 * GIB)
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        train_on_rank(settings)
    return printed.getvalue()


def recorded(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_a_run_takes_the_choice_and_chooses_anew_on_other_gpus(tiny, tmp_path):
    save = tmp_path / "run"
    settings = tiny | {"save": str(save), "exit_interval": 1}
    printed, silent = on_ranks(2, train_as_if_on_gpus, settings, 80)
    assert "chosen for these GPUs" in printed and "of 40.0 GiB" in printed and not silent
    # Three of a step's five sequences.
    assert "--micro-batch-size 3" in printed and recorded(save)["micro_batch_size"] == 3
    assert "as before" in on_ranks(2, train_as_if_on_gpus, settings, 80)[0]
    assert "chosen for these GPUs" in on_ranks(2, train_as_if_on_gpus, settings, 40)[0]
    on_ranks(1, train_as_if_on_gpus, settings, 20)
    assert recorded(save)["micro_batch_size"] == 5
    assert_same_run(save, run(tmp_path / "cpu", tiny))
    assert recorded(tmp_path / "cpu")["micro_batch_size"] == 1


def test_a_run_that_recorded_no_gpu_size_resumes_bit_for_bit(tiny, tmp_path):
    save = run(tmp_path / "run", tiny, exit_interval=2)
    record = json.loads((save / "run.json").read_text())
    del record["starts"][0]["gpu_memory"]
    record.pop("crc32", None)
    (save / "run.json").write_text(json.dumps(record))
    assert "as before" in on_ranks(1, train_as_if_on_gpus, tiny | {"save": str(save)}, 80)[0]
    assert_same_run(save, run(tmp_path / "unbroken", tiny), tolerance=0)


def test_a_run_that_fits_nowhere_still_trains(tiny, tmp_path):
    settings = tiny | {"save": str(tmp_path), "lora_rank": 4}
    assert "WARNING: This run may not fit" in on_ranks(1, train_as_if_on_gpus, settings, 1)[0]
    assert recorded(tmp_path)["checkpoint_activations"] and (tmp_path / "model").exists()


def test_nothing_is_chosen_for_a_script(tiny):
    def size(choose):
        hardware.gpu_of = lambda _: Gpu("own", 80 * GIB, "host", 64 * GIB)
        with set_up(TrainConfig(**tiny), *choose) as setup:
            return setup.config.parallel.micro_batch_size

    assert on_ranks(1, size, []) == [1] and on_ranks(1, size, [True]) == [5]


def test_long_sequences_get_context_parallelism_and_then_offloaded_inputs():
    def chosen(length, **given):
        config, _, warning = decided(Hardware(8, 80), seq_length=length, **given)
        return config.context_parallel_size, config.offload_activations, bool(warning)

    assert chosen(32768) == (1, False, False)
    assert chosen(1 << 19) == (8, False, False)
    assert chosen(1 << 21) == (8, True, False)
    assert chosen(1 << 17, context_parallel_size=1) == (1, True, False)
    assert chosen(32768, context_parallel_size=2) == (2, False, False)
    assert chosen(1 << 21, offload_activations=False)[1:] == (False, True)


def test_recomputation_by_layer_is_kept_and_counted():
    config, note, warning = decided(Hardware(8, 80), recompute_num_layers=3)
    assert config.recompute_num_layers == 3 and "--recompute-num-layers 3" in note and not warning
    assert decided(Hardware(8, 80), seq_length=1 << 19, recompute_num_layers=3).warning


def test_a_resume_keeps_the_chosen_context_size():
    before = asdict(config_of(zero_stage=2, context_parallel_size=2))
    config, note, _ = decided(Hardware(2, 80), SMALL, EarlierRun(before, 2, 80))
    assert config.context_parallel_size == 2 and "as before" in note


def test_a_run_trains_with_the_context_size_that_was_chosen(tiny, tmp_path):
    model = make_model(tmp_path / "model", max_position_embeddings=8192)
    settings = tiny | {"model": str(model), "seq_length": 8192, "train_iters": 2}
    cluster = PlanConfig(**settings, gpus=2, gpu_memory=1, fp32=True, context_parallel_size=2)
    least = min(each.memory.total for each in estimates(job_of(cluster), cluster))
    # The two ranks share a GPU, of which each has just enough for that.
    memory = 2 * (1 + 1.1 * least / GIB) / 0.9
    printed, _ = on_ranks(2, train_as_if_on_gpus, settings | {"save": str(tmp_path / "a")}, memory)
    assert "tokens divided among 2" in printed and "may not fit" not in printed
    assert_same_run(tmp_path / "a", run(tmp_path / "alone", settings))
