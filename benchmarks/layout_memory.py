"""Memory for each rank, and the losses, of the real model on each layout.

    python benchmarks/layout_memory.py [--method full|lora|nf4|int8] [LAYOUT ...]

Each rank reports the bytes of its weights and the growth of its resident memory: by the end of
loading, at the peak of training, and during the save and the export. Linux only. Exits with 1 if
a layout's losses are not those of one process.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from workloads import MODEL

LAYOUTS: dict[str, dict[str, int]] = {
    "one": {},
    "tp2": {"tensor_model_parallel_size": 2},
    "pp2": {"pipeline_model_parallel_size": 2},
    "zero1": {"zero_stage": 1},
    "zero3": {"zero_stage": 3},
}
METHODS: dict[str, dict[str, Any]] = {"full": {}, "lora": {"lora_rank": 16}}
METHODS |= {kind: {"lora_rank": 16, "quantize": kind} for kind in ("nf4", "int8")}
SETTINGS = {
    "model": MODEL,
    "data_path": [str(Path(__file__).resolve().parents[1] / "data" / "sample-train.jsonl")],
    "seq_length": 512,
    "global_batch_size": 2,
    "lr": 1e-4,
    "adam_eps": 1e-3,
}


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def as_rank(settings: dict[str, Any]) -> None:
    from pulse_train import TrainConfig, train
    from pulse_train.engine.internals import held_values
    from pulse_train.launch.environment import process_info
    from pulse_train.run.run import Run

    found: dict[str, int] = {}
    restore, save = Run.restore, Run.save

    def peak_since_last() -> int:
        peak = resident("VmHWM") - found["base"]
        Path("/proc/self/clear_refs").write_text("5")
        return peak

    def watched_restore(run: Run, engine: Any) -> None:
        restore(run, engine)
        found["load"] = peak_since_last()
        parameters = engine._engine.module.parameters()
        found["weights"] = sum(held_values(p)[0].nbytes for p in parameters)

    def watched_save(run: Run, engine: Any, background: bool = False) -> None:
        found["training"], found["held"] = peak_since_last(), resident("VmRSS") - found["base"]
        save(run, engine, background)

    def watched_init(run: Run, *arguments: Any, init: Any = Run.__init__, **named: Any) -> None:
        init(run, *arguments, **named)
        found["base"] = resident("VmRSS")
        peak_since_last()

    Run.__init__, Run.restore, Run.save = watched_init, watched_restore, watched_save
    train(TrainConfig(**settings))
    found["export"] = peak_since_last() - found.pop("held")
    Path(settings["save"], f"memory-{process_info().rank}.json").write_text(json.dumps(found))


def main() -> None:
    from pulse_train.launch.spawn import run_ranks

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("layouts", nargs="*", help=f"of {', '.join(LAYOUTS)}; default: all")
    parser.add_argument("--method", choices=METHODS, default="full")
    parser.add_argument("--steps", type=int, default=3, help="0 is enough for the weights' bytes")
    options, expected, agree = parser.parse_args(), None, True
    rows = []
    for name in dict.fromkeys(["one", *(options.layouts or LAYOUTS)]):
        with TemporaryDirectory() as save:
            settings = SETTINGS | METHODS[options.method] | LAYOUTS[name]
            settings |= {"save": save, "train_iters": options.steps}
            words = [__file__, "--as-rank", json.dumps(settings)]
            run_ranks(lambda _, words=words: words, 1 if name == "one" else 2)
            steps = Path(save, "metrics.jsonl").read_text().splitlines()
            losses = [json.loads(line)["loss"] for line in steps]
            ranks = [json.loads(file.read_text()) for file in sorted(Path(save).glob("memory-*"))]
        expected = expected or losses
        gap = max((abs(a - b) for a, b in zip(losses, expected, strict=True)), default=0)
        agree &= gap < 1e-5
        keys = ("weights", "load", "training", "export")
        sizes = (f"{k} {' / '.join(str(rank[k] >> 20) for rank in ranks)}" for k in keys)
        rows.append(f"{name:6} MiB: {', '.join(sizes)}; loss differs by {gap:.1e}")
    print(*rows, sep="\n")
    sys.exit(0 if agree else 1)


if __name__ == "__main__":
    as_rank(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--as-rank"] else main()
