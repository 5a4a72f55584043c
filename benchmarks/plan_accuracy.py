"""The memory that `pulse-train plan` estimates, against the peak tensor memory of real runs.

python -m benchmarks.plan_accuracy [LAYOUT ...]
"""

import argparse
import io
import random
import sys
import tempfile
import weakref
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pulse_train.config.commands import PlanConfig
from pulse_train.planning.estimator.job import SWITCHES
from pulse_train.planning.estimator.search import estimates, job_of
from tests.support.dialogues import write_jsonl
from tests.support.models import make_model
from tests.support.ranks import on_ranks
from tests.support.runs import spelt_out, train_on_rank
from tests.support.tokenizers import WORDS

TOLERANCE = 0.15
SIZES = {
    "vocab_size": 8192,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
#: One sequence in a step, and so long that the activations are most of the memory.
LONG = {"zero": 0, "seq_length": 8192, "global_batch_size": 1}
TILED = LONG | {"checkpoint_activations": True}
#: bf16 is slow on most CPUs, and so gets short sequences.
LAYOUTS: dict[str, dict[str, Any]] = {
    "one-process": {"zero": 0, "global_batch_size": 2},
    "zero1": {"ranks": 2, "zero": 1},
    "zero2": {"ranks": 2, "zero": 2},
    "zero3-recomputed": {"ranks": 2, "zero": 3, "checkpoint_activations": True},
    "tp2-sequence": {"ranks": 2, "tp": 2, "zero": 0, "sequence_parallel": True},
    "pp2": {"ranks": 2, "pp": 2, "zero": 0},
    "tp2-pp2": {"ranks": 4, "tp": 2, "pp": 2, "zero": 1},
    "bf16-zero1": {"ranks": 2, "zero": 1, "bf16": True, "seq_length": 64},
    "bf16-zero2": {"ranks": 2, "zero": 2, "bf16": True, "seq_length": 64},
    "bf16-zero3": {"ranks": 2, "zero": 3, "bf16": True, "seq_length": 64},
    "qlora": {"zero": 0, "lora_rank": 16, "quantize": "nf4", "global_batch_size": 2},
    "mixtral-tp2": {"ranks": 2, "tp": 2, "zero": 0, "variant": "mixtral", "global_batch_size": 2},
    "long-tiled": TILED,
    "long-untiled": TILED | {"tile_size": 0},
    "long-some-layers": TILED | {"recompute_num_layers": 4},
    "long-offloaded": TILED | {"offload_activations": True},
    "long-cp2": LONG | {"ranks": 2, "context_parallel_size": 2},
    "long-cp4-tiled": TILED | {"ranks": 4, "context_parallel_size": 4},
}


class TensorMemory(TorchDispatchMode):
    """Follows the storage of every tensor that an operator returns, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.held = 0
        self._alive: set[int] = set()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not (tensor.is_meta or tensor.is_sparse):
                storage = tensor.untyped_storage()
                # What cannot be resized is a mapped file, or NumPy's.
                if id(storage) not in self._alive and storage.resizable():
                    self._alive.add(id(storage))
                    self.held += storage.nbytes()
                    weakref.finalize(storage, self._forget, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def _forget(self, key: int, size: int) -> None:
        self._alive.remove(key)
        self.held -= size


def peak_of_rank(settings: dict[str, Any]) -> int:
    with TensorMemory() as memory, redirect_stdout(io.StringIO()):
        train_on_rank(settings)
    return memory.peak


def compare(folder: Path, layout: dict[str, Any], sizes: dict[str, int]) -> tuple[float, int]:
    """The estimate, and the busiest rank's peak over loading, two steps and a checkpoint."""
    settings = {"tp": 1, "pp": 1, "context_parallel_size": 1, "seq_length": 512}
    settings |= {"global_batch_size": 4, **dict.fromkeys(SWITCHES, False)} | layout
    ranks, variant = settings.pop("ranks", 1), settings.pop("variant", "llama2")
    model = {"model": str(make_model(folder / "model", variant, **sizes))}
    config = PlanConfig(**spelt_out(settings | model), gpus=ranks, gpu_memory=1, device="cpu")
    (estimate,) = estimates(job_of(config), config)
    # One long document: full packs with a label on every token, as the plan assumes.
    text = " ".join(random.Random(0).choices(WORDS, k=50_000))
    paths = {
        "data_path": [str(write_jsonl(folder / "text.jsonl", [{"text": text}]))],
        "data_cache_path": str(folder / "cache"),
        "save": str(folder / "run"),
    }
    steps = {"train_iters": 3, "exit_interval": 2}
    return estimate.memory.total, max(
        on_ranks(ranks, peak_of_rank, settings | model | paths | steps)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=", ".join(LAYOUTS))
    worst = 0.0
    for name in parser.parse_args().layouts or LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            planned, measured = compare(Path(folder), LAYOUTS[name], SIZES)
        error = planned / measured - 1
        worst = max(worst, abs(error))
        sizes = f"planned {planned / 2**20:6.1f} MiB, measured {measured / 2**20:6.1f} MiB"
        print(f"{name:<18}{sizes}: {error:+.1%}", flush=True)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    # Under its own name, so that the ranks can import `peak_of_rank`.
    from benchmarks import plan_accuracy

    plan_accuracy.main()
