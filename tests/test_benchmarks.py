"""The benchmarks that reach into the package still run. Nothing here is timed."""

import json
import math
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def run(script, *words):
    command = [sys.executable, BENCHMARKS / script, *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_our_side_of_the_gpu_benchmark_in_miniature(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from gpu_cases import cases

    (case,) = (each for each in cases(None) if each.name == "lora")
    (tmp_path / "job.json").write_text(json.dumps({"side": "pulse-train", "case": asdict(case)}))
    run("gpu_sides.py", tmp_path / "job.json")
    result = json.loads((tmp_path / "result.json").read_text())
    # Small random weights give each token about the same chance.
    assert result["loss"] == pytest.approx(math.log(case.config["vocab_size"]), abs=0.1)
    assert result["planned_memory"] and result["kernels"]


def test_the_gpu_benchmarks_sampling_in_miniature(tmp_path):
    run("gpu_sampling.py", tmp_path / "result.json")
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["tokens"] == 64 * 8 and result["kernels"] and not result["replaced"]


def test_a_step_of_llama_3_8b_never_waits_for_its_gpu():
    assert "no wait before the update: met" in run("step_counts.py", "full")
