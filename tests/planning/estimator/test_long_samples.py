"""`pulse-train plan` for long samples, and for the user's own data."""

import gzip
import json
import random
import shlex

import pytest

from benchmarks.plan_accuracy import SIZES, TOLERANCE, compare
from pulse_train import UserError
from pulse_train.cli import dispatch
from pulse_train.config.commands import PlanConfig
from pulse_train.config.data import DataOptions
from pulse_train.data.tokenization.tokenizer import load_tokenizer
from pulse_train.planning.estimator import data_sample
from pulse_train.planning.estimator.search import job_of
from tests.planning.estimator.conftest import LLAMA_2_7B
from tests.planning.estimator.test_plan import GIB, ONE_COPY
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.runs import column, flags

LONG = 1 << 17
#: Four of Llama 3 8B's layers: 32 query heads and 8 KV heads of 128.
CUT = LLAMA_2_7B | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "max_position_embeddings": LONG,
}
FIXED = f"--gpu-memory 9999 {ONE_COPY} --zero-stage 1 --micro-batch-size 1 --seq-length {LONG}"
#: The bytes of a block's input.
INPUT = LONG * 4096 * 2


@pytest.mark.parametrize(("ranks", "kv_heads"), [(4, 8), (16, 16)])
def test_each_pass_exchanges_q_k_v_and_the_result(plan, ranks, kv_heads):
    words = f"{FIXED} --gpus {ranks} --context-parallel-size {ranks} --global-batch-size 1"
    (best,) = plan(words, CUT)
    one_way = LONG / ranks * (2 * 32 + 2 * kv_heads) * 128 * 2 * (ranks - 1) / ranks
    assert best["traffic"]["context"] == 4 * 2 * one_way


def test_offloaded_inputs_are_on_the_host_and_cost_no_time_if_attention_hides_them(plan):
    words = f"{FIXED} --gpus 1 --global-batch-size 1"
    (kept,), (moved,) = (
        plan(f"{words} --{way}-activations", CUT) for way in ("checkpoint", "offload")
    )
    assert (moved["memory"]["host"], moved["traffic"]["host"]) == (4 * INPUT, 2 * 4 * INPUT)
    assert kept["memory"]["total"] - moved["memory"]["total"] == 2 * INPUT
    assert moved["step_time_s"] == kept["step_time_s"]
    (fast,) = plan(f"{words} --offload-activations --gpu-tflops 1e9", CUT)
    assert fast["step_time_s"] > 4 * INPUT / 20e9


def test_tiles_lower_the_peak_of_a_recomputed_block(plan):
    words = f"{FIXED} --gpus 1 --checkpoint-activations"
    (tiled,), (whole,) = plan(words, CUT), plan(f"{words} --tile-size 0", CUT)
    # At least the gate and up projections of all rows.
    assert whole["memory"]["total"] - tiled["memory"]["total"] > 2 * 2 * 14336 * LONG


def test_a_window_makes_attention_linear(plan):
    words = f"{FIXED} --gpus 1 --global-batch-size 1 --gpu-tflops 1"
    mistral = CUT | {"model_type": "mistral"}
    (full,), (near,) = (plan(words, mistral | {"sliding_window": n}) for n in (None, 1024))
    spared = 3 * 4 * (4 * 4096) * LONG * (LONG / 2 - 1024)
    assert full["step_time_s"] - near["step_time_s"] == pytest.approx(spared / 1e12)


def test_it_names_the_fewest_recomputed_blocks_that_fit(plan):
    words = f"--gpus 1 --gpu-memory 80 --zero-stage 1 --seq-length {LONG} --no-offload-optimizer"
    (best,) = plan(words, CUT)
    fewer = best["fewer_recomputed"]
    assert fewer["step_time_s"] < best["step_time_s"]
    layers = int(fewer["flags"].partition("--recompute-num-layers ")[2].split()[0])
    (given,) = plan(f"{words} --recompute-num-layers {layers}", CUT)
    assert given == fewer
    with pytest.raises(UserError, match="No layout fits"):
        plan(f"{words} --recompute-num-layers {layers - 1} --no-offload-activations", CUT)


def test_the_longest_sample_fits_with_its_flags_and_a_longer_one_does_not(plan, printed, tmp_path):
    cluster, short = (
        "--gpus 2 --gpu-memory 24 --host-memory 64",
        CUT | {"max_position_embeddings": 8192},
    )
    best = plan(f"{cluster} --longest", short)[0]
    length = best["seq_length"]
    assert f"--seq-length {length} --rope-scaling yarn" in best["flags"] and length > 8192
    (again,) = plan(f"{cluster} {best['flags']}", short)
    assert again["memory"] == best["memory"]
    with pytest.raises(UserError, match="No layout fits"):
        plan(f"{cluster} --seq-length {int(length * 1.02)} --rope-scaling yarn", short)
    assert f"about {length:,} tokens. Without offload: " in printed(f"{cluster} --longest", short)
    with pytest.raises(UserError, match="No layout fits"):
        plan("--gpus 1 --gpu-memory 1.2 --longest", short)


def test_the_rope_flags_extend_the_model_as_in_training(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B))
    options = {"rope_scaling": "linear", "rope_scaling_factor": 4, "seq_length": 16384}
    config = PlanConfig(model=tmp_path, gpus=1, gpu_memory=80, **options)
    assert job_of(config).model.spec.max_length == 16384


def test_a_background_save_needs_room_on_the_host(plan, printed):
    words = f"--gpus 8 --gpu-memory 80 {ONE_COPY} --zero-stage 2"
    (best,) = plan(words)
    assert best["save_copy"] == 12 * 6_738_415_616 / 8
    assert f"{8 * best['save_copy'] / GIB:.1f} GiB" in printed(words)
    assert "so training waits" in printed(f"{words} --host-memory 128")
    assert "has room" in printed(f"{words} --host-memory 256")
    assert "A save" not in printed(f"{words} --no-async-save")


def test_the_estimate_is_near_the_tensors_of_a_real_long_run(tmp_path):
    # Each rank repeats the one KV head.
    sizes = SIZES | {"vocab_size": 384, "hidden_size": 48, "intermediate_size": 160}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": 4}
    layout = {"ranks": 2, "zero": 0, "context_parallel_size": 2, "recompute_num_layers": 3}
    layout |= {"checkpoint_activations": True}
    layout |= {"offload_activations": True, "seq_length": 2048, "global_batch_size": 1}
    planned, measured = compare(tmp_path, layout | {"tile_size": 512}, sizes)
    assert planned == pytest.approx(measured, rel=TOLERANCE)


@pytest.fixture
def with_data(plan, tiny, tmp_path):
    """Plans for samples of `shared` common tokens, each followed by one of `lengths`."""

    def with_data(words, lengths, shared=0):
        draw = random.Random(0).choices
        records = [{"input_ids": [7] * shared + draw(range(9, 99), k=n)} for n in lengths]
        data = write_jsonl(tmp_path / "ids.jsonl", records)
        return plan(f"{words} --tokenizer {tiny['model']} --data-path {data}", CUT)

    return with_data


def test_short_samples_spare_the_attention_of_full_sequences(plan, with_data):
    words = f"{FIXED} --gpus 1 --global-batch-size 1 --gpu-tflops 1 --seq-length 8192"
    (full,), (short,) = plan(words, CUT), with_data(words, [64] * 128 * 3)
    per_token = 3 * (4 * (4 * 4096 * 128 * 40 + 6 * 4096 * 14336) + 2 * 4096 * 32000)
    flops = 128 * 63 * (per_token + 3 * 4 * (4 * 4096) * 63 / 2)
    assert short["step_time_s"] == pytest.approx(flops / 1e12, rel=0.005)
    assert short["step_time_s"] < 0.9 * full["step_time_s"] and short["memory"] == full["memory"]
    assert (short["steps"], short["run_time_s"]) == (3, 3 * short["step_time_s"])


def test_a_shared_prefix_counts_once(with_data):
    words = f"{FIXED} --gpus 1 --global-batch-size 1 --gpu-tflops 1 --seq-length 8192"
    (shared,), (apart,) = (
        with_data(f"{words} {switch}", [24] * 16, shared=1000)
        for switch in ("", "--no-share-prefixes")
    )
    # Each sample still has its own labels, and so the head costs the same.
    assert shared["step_time_s"] < 0.3 * apart["step_time_s"]


def test_uneven_samples_put_context_parallelism_first(plan, with_data):
    words = f"--gpus 4 --gpu-memory 80 {ONE_COPY} --zero-stage 1 --global-batch-size 4"
    words += " --seq-length 32768"
    assert "--context" not in plan(words, CUT)[0]["flags"]
    first, *_, last = with_data(words, [32768] + [1024] * 96)
    assert "--context-parallel-size" in first["flags"] and "--context" not in last["flags"]
    assert first["waiting"] < 0.1 < 0.2 < last["waiting"]


def test_the_steps_and_their_tokens_are_those_of_the_run(tiny, tmp_path, capsys):
    settings = tiny | {"train_iters": None, "valid_data_path": None}
    dispatch(["train", *flags(settings | {"save": tmp_path})])
    capsys.readouterr()
    cluster = "--gpus 1 --gpu-memory 8 --device cpu --json --offload-activations"
    dispatch(["plan", *flags(settings), *shlex.split(cluster)])
    best = json.loads(capsys.readouterr().out.splitlines()[0])
    tokens, config = (
        column(tmp_path, "computed_tokens"),
        json.loads((tmp_path / "model/config.json").read_text()),
    )
    assert best["steps"] == len(tokens)
    # Each computed token's input to each block leaves and returns, in fp32.
    each = 2 * config["num_hidden_layers"] * config["hidden_size"] * 4
    assert best["traffic"]["host"] == pytest.approx(each * sum(tokens) / len(tokens), abs=1)


def test_large_data_is_judged_by_a_sample(tiny, tmp_path, capsys, monkeypatch):
    for number in range(3):
        lines = "".join(json.dumps(record) + "\n" for record in random_dialogues(1000, number))
        (tmp_path / f"{number}.jsonl").write_text(lines)
    (tmp_path / "2.jsonl").write_bytes(gzip.compress(lines.encode(), 0))
    settings = {"model": tiny["model"], "data_path": tmp_path / "*.jsonl", "seq_length": 96}
    settings |= {"gpus": 2, "gpu_memory": 8, "top": 1, "json": True, "gpu_tflops": 1e-4}

    def run_time(cache):
        dispatch(["plan", *flags(settings | {"data_cache_path": tmp_path / cache})])
        return json.loads(capsys.readouterr().out)["run_time_s"]

    exact = run_time("whole")
    monkeypatch.setattr(data_sample, "_TOKENIZED", 100_000)
    monkeypatch.setattr(data_sample, "_READ", 500_000)
    assert run_time("sampled") == pytest.approx(exact, rel=0.15)
    assert (tmp_path / "whole").exists() and not (tmp_path / "sampled").exists()


def test_a_sample_of_a_sorted_file_has_its_short_and_its_long_records(tiny, tmp_path, monkeypatch):
    lengths = range(2, 2002)
    data = write_jsonl(tmp_path / "sorted.jsonl", [{"input_ids": [7] * n} for n in lengths])
    monkeypatch.setattr(data_sample, "_TOKENIZED", 1_000_000)
    monkeypatch.setattr(data_sample, "_HELD", 1e-3)
    options = DataOptions(data_path=[str(data)])
    with data_sample.data_sample(options, load_tokenizer(tiny["model"])) as sample:
        found = data_sample.whole_lengths(sample.load(options, 2048).train)
    assert len(found) < 500 and len(found) * sample.scale == pytest.approx(2000, rel=0.01)
    assert found.mean() == pytest.approx(1000, rel=0.1)


def test_a_config_whose_data_is_elsewhere_is_planned_for_full_sequences(tiny, capsys):
    dispatch(["plan", *flags(tiny | {"data_path": "./absent.jsonl", "gpus": 1, "gpu_memory": 8})])
    output = capsys.readouterr()
    assert "recommended" in output.out and "absent.jsonl: no such file" in output.err


@pytest.mark.parametrize(
    ("flags", "length"),
    [("--rope-scaling linear --rope-scaling-factor 2", 16384), ("--rotary-base 5000", 8192)],
)
def test_the_longest_sample_stays_within_the_rope_flags_given(plan, flags, length):
    short = CUT | {"max_position_embeddings": 8192}
    best = plan(f"--gpus 2 --gpu-memory 24 --longest {flags}", short)[0]
    assert f"--seq-length {length} {flags}" in best["flags"]
