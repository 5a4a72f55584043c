"""What one rank's GPU has to do in a step. It needs no GPU.

    python benchmarks/step_counts.py             # all cases
    python benchmarks/step_counts.py full --ops  # one case, with the ops that move the most

These are counts and no timings; `op_counter.py` has the rules. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LLAMA = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096}
LLAMA |= {"intermediate_size": 14336, "num_hidden_layers": 32, "max_position_embeddings": 8192}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
MIXTRAL = LLAMA | {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8}
#: Llama 3 8B in bf16 on 8 GPUs, each with 4 micro-batches of 2,048 tokens.
FULL = {"model": LLAMA, "ranks": 8, "micro_batches": 4, "tokens": 2048, "flags": {"zero_stage": 1}}
LORA = {"zero_stage": 1, "lora_rank": 16}
CASES: dict[str, dict[str, Any]] = {
    "full": FULL,
    "long": FULL | {"tokens": 8192},
    "prefix": FULL | {"tokens": 8192, "prefix": 2048},
    "zero2": FULL | {"flags": {"zero_stage": 2}},
    "lora": FULL | {"flags": LORA},
    "nf4": FULL | {"flags": LORA | {"quantize": "nf4"}},
    "experts": FULL | {"model": MIXTRAL},
}
#: The most launches of a LoRA step, as a multiple of those of full tuning.
LORA_LAUNCHES = 1.3
ROWS = {
    "bytes": ("GB moved outside products and attention", 1e9),
    "bytes in products": ("GB moved by products and attention", 1e9),
    "launches": ("launches", 1),
    "waits": ("waits of the host before the update", 1),
    "waits after": ("waits of the host after it", 1),
    "network": ("GB sent", 1e9),
}


@cache
def counts(name: str) -> dict[str, Any]:
    case = CASES[name]
    command = [sys.executable, str(ROOT / "benchmarks" / "meta_step.py"), json.dumps(case)]
    changes = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | changes)
    if done.returncode:
        raise RuntimeError(f"Counting {name} failed:\n{done.stderr[-3000:]}")
    return dict.fromkeys(ROWS, 0) | json.loads(done.stdout.splitlines()[-1])


def report(name: str, with_ops: bool) -> bool:
    """Print a case's counts, and return whether it meets its targets."""
    counted = counts(name)
    print(name)
    for key, (title, unit) in ROWS.items():
        print(f"  {title:42}{counted[key] / unit:10,.0f}")
    if with_ops:
        print("  GB:", ", ".join(f"{op} {size / 1e9:.0f}" for op, size in counted["by op"]))
    targets = {}
    if CASES[name]["flags"]["zero_stage"] == 1:
        targets["no wait before the update"] = counted["waits"] == 0
    if name == "lora":
        multiple = counted["launches"] / counts("full")["launches"]
        title = f"{multiple:.2f} times full tuning's launches, at most {LORA_LAUNCHES}"
        targets[title] = multiple <= LORA_LAUNCHES
    for title, met in targets.items():
        print(f"  {title}: {'met' if met else 'MISSED'}", flush=True)
    return all(targets.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--ops", action="store_true", help="list the ops that move the most")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    outcomes = [report(name, options.ops) for name in options.cases or CASES]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
