"""Supervised tokens a second, beside TRL's SFTTrainer on the same samples.

    python benchmarks/speed.py                      # all workloads, TRL at its best settings
    python benchmarks/speed.py short --search       # try all of TRL's settings
    python benchmarks/speed.py short --method lora  # or qlora
    python benchmarks/speed.py short --random qwen3-moe  # or qwen3.5

Exits with 1 if the two sides' losses differ or a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import random_models
import torch
from workloads import DATA, MODEL, SEQ_LENGTH, WORKLOADS, as_record, draw_step

from pulse_train.kernels.choice import choose_kernels
from pulse_train.kernels.matmul import matmul
from pulse_train.launch.openmp import limit_spinning

GPU = torch.cuda.is_available()
#: Ratios to TRL's best that the CPU must reach.
TARGETS = {
    "full": {"short": 1.8, "toolcall": 1.8, "medical": 1.8, "agent": 7.5},
    "lora": dict.fromkeys(WORKLOADS, 1.4),
    "qlora": dict.fromkeys(WORKLOADS, 1.0),
}
METHODS = {"full": {}, "lora": {"lora_rank": 16}, "qlora": {"lora_rank": 16, "quantize": "nf4"}}


def trl_settings(search: bool) -> dict[str, dict[str, Any]]:
    """TRL's settings to try. Without `search`, on a CPU, the one that a search finds best."""
    if not GPU:
        others = {
            "batch 2": {"per_device_train_batch_size": 2},
            "packed": {"packing": True},
            "batch 1, checkpointing": {"gradient_checkpointing": True},
        }
        return {"batch 1": {}} | (others if search else {})
    kernels = {"attention": "flash_attention_2"} if find_spec("flash_attn") else {}
    found = {
        f"batch {size}": {"per_device_train_batch_size": size, **kernels} for size in (8, 32)
    } | {"packed": {"packing": True, "per_device_train_batch_size": 8, **kernels}}
    if find_spec("liger_kernel"):
        found |= {f"{name}, Liger": s | {"use_liger_kernel": True} for name, s in found.items()}
    missing = [name for name in ("flash_attn", "liger_kernel") if not find_spec(name)]
    if missing:
        print(f"TRL is not at its best without {' and '.join(missing)}: install them.")
    return found


def matmul_rate() -> float:
    """This machine's best FLOP/s on a large product, by the faster of torch's and our library."""
    size, place = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if GPU else (2048, {})
    a, b, best = torch.randn(size, size, **place), torch.randn(size, size, **place), float("inf")
    for multiply in [torch.matmul, matmul] * 12:
        started = time.perf_counter()
        multiply(a, b.T)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def measure(side: str, settings: dict[str, Any], common: dict[str, Any]) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        job = Path(scratch, "job.json")
        job.write_text(
            json.dumps(common | {"side": side, "settings": settings, "scratch": scratch})
        )
        command = [sys.executable, str(Path(__file__).with_name("sides.py")), str(job)]
        environment = os.environ | {"PULSE_TRAIN_CACHE": scratch}
        if side == "pulse-train":
            # sides.py imports torch before `train` can do this.
            limit_spinning(environment)
        if GPU:
            # Seeing several, transformers' Trainer would spread each batch over all of them.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
            environment["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            sys.exit(f"{side} with {settings} failed:\n{done.stderr[-3000:]}")
        result = json.loads(Path(scratch, "result.json").read_text())
    # The first step warms up. The fastest would favour the side whose steps fit a quiet moment.
    return result | {"time": fmean(result["seconds"][1:])}


def sides_for(name: str, options: argparse.Namespace) -> list[tuple[str, str, dict[str, Any]]]:
    """The side, the title and the settings of each run. Ours comes first."""
    method = METHODS[options.method]
    size = options.micro_batch_size or (8 if GPU else 2 if name == "agent" else 1)
    sides = [("pulse-train", "", method | {"micro_batch_size": size})]
    for asked, title, environment in (
        (options.blas, "on torch's BLAS", {"PULSE_TRAIN_MATMUL": "blas"}),
        (options.uncompiled, "uncompiled", {"PULSE_TRAIN_KERNELS": "torch"}),
    ):
        if asked:
            sides.append(("pulse-train", title, sides[0][2] | {"environment": environment}))
    theirs = trl_settings(options.search)
    if options.random and not GPU:
        theirs = random_models.trl_settings(options.random)
    return sides + [("trl", title, method | settings) for title, settings in theirs.items()]


def compare(name: str, options: argparse.Namespace) -> bool:
    file = options.data / f"{name}-train.jsonl.gz"
    if not file.exists():
        print(f"{name}: skipped, as {file} is absent")
        return True
    samples = draw_step(file, options.model, WORKLOADS[name] * options.scale, options.seed)
    labels = sum(int(sample.trained.sum()) for sample in samples)
    tokens = sum(len(sample.ids) for sample in samples)
    print(f"{name}, {options.method}: {len(samples)} samples, {tokens} tokens, {labels} supervised")
    results, rate = [], matmul_rate()
    with TemporaryDirectory() as scratch:
        data = Path(scratch, "step.jsonl")
        data.write_text("".join(json.dumps(as_record(sample)) + "\n" for sample in samples))
        common = {"model": options.model, "data": str(data), "seq_length": SEQ_LENGTH}
        for side, title, settings in sides_for(name, options):
            result = measure(side, settings, common | {"steps": 1 + options.steps})
            results.append(result | {"side": side})
            # Again and again, since a shared machine's speed wanders.
            rate = max(rate, matmul_rate())
            print(
                f"  {side + ' ' + title:28} {labels / result['time']:9,.1f} supervised tokens/s, "
                f"{result['memory'] / 2**30:5.2f} GiB, losses {result['losses'][0]:.5f} "
                f"{result['losses'][1]:.5f}",
                flush=True,
            )
    if options.method == "full":
        share = results[0]["flops"] / results[0]["time"] / rate
        print(f"  our step runs at {share:.0%} of the machine's {rate / 1e9:,.0f} GFLOP/s")
    best = min((r for r in results if r["side"] == "trl"), key=lambda result: result["time"])
    return judge(results[0], best, options.method, None if GPU else TARGETS[options.method][name])


def judge(ours: dict[str, Any], theirs: dict[str, Any], method: str, target: float | None) -> bool:
    # Adapters start from different random values, so only their first loss is the same.
    gaps = [
        abs(ours["losses"][n] - theirs["losses"][n]) for n in range(2 if method == "full" else 1)
    ]
    ratio, same = theirs["time"] / ours["time"], max(gaps) < (2e-2 if GPU else 1e-3)
    verdict = f" (target {target}: {'met' if ratio >= target else 'MISSED'})" if target else ""
    print(f"  {ratio:.2f} times TRL's best{verdict}" + ("" if same else "; THE LOSSES DIFFER"))
    return same and ratio >= (target or 0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--method", choices=METHODS, default="full")
    parser.add_argument("--search", action="store_true", help="try all of TRL's settings")
    parser.add_argument("--blas", action="store_true", help="also time us without oneDNN")
    parser.add_argument(
        "--uncompiled", action="store_true", help="also time us without the compiled kernels"
    )
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one to warm up")
    parser.add_argument("--micro-batch-size", type=int)
    parser.add_argument(
        "--scale", type=int, default=8 if GPU else 1, help="multiplies a step's tokens"
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--random", choices=random_models.SHAPES, help="a random model, with --model's tokenizer"
    )
    parser.add_argument("--data", type=Path, default=DATA, help="holds NAME-train.jsonl.gz")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    if not GPU:
        print(f"kernels: {choose_kernels(torch.device('cpu'), torch.float32).remark}")
    with TemporaryDirectory() as folder:
        if options.random:
            options.model = random_models.save_random_model(
                options.random, options.model, Path(folder)
            )
        outcomes = [compare(name, options) for name in options.workloads or WORKLOADS]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
