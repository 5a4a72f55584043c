"""How memory grows with a sample's length: python -m benchmarks.long_context [PART ...]

Memory is that of all tensors, which is what fills a GPU. It is counted during real steps on one
sample with a label on every token. Exits with 1 if a target is missed.
"""

import argparse
import gc
import io
import json
import os
import random
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.plan_accuracy import TensorMemory
from benchmarks.sides import pulse_train_side, trl_side
from pulse_train.engine.engine import Engine
from tests.support.dialogues import write_jsonl
from tests.support.ranks import on_ranks
from tests.support.tokenizers import make_tokenizer

MIB = 1 << 20
#: Both models have the proportions of Llama 3 8B's blocks. The vocabulary is small, so that the
#: loss, which both sides compute in chunks, decides nothing.
COMMON = {"vocab_size": 384, "max_position_embeddings": 1 << 17}
DEEP = COMMON | {"num_hidden_layers": 32, "hidden_size": 128, "intermediate_size": 448}
DEEP |= {"num_attention_heads": 4, "num_key_value_heads": 1}
#: Attention over 32,000 tokens takes a CPU long, so this one has few blocks.
SHALLOW = COMMON | {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 896}
SHALLOW |= {"num_attention_heads": 16, "num_key_value_heads": 4}
RECOMPUTED = {"checkpoint_activations": True}
CAP = 160 * MIB
#: The longest sample is searched to within this many tokens.
STEP = 64


def random_model(folder: Path, sizes: dict[str, int]) -> Path:
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**sizes)).save_pretrained(folder / "model")
    make_tokenizer("byte-level").save_pretrained(folder / "model")
    return folder / "model"


def job_for(model: Path, length: int, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    ids = random.Random(length).choices(range(3, 256), k=length)
    scratch = Path(tempfile.mkdtemp(dir=model.parent))
    data = write_jsonl(scratch / "sample.jsonl", [{"input_ids": ids, "labels": ids}])
    paths = {"model": str(model), "data": str(data), "scratch": str(scratch)}
    return paths | {"seq_length": length, "steps": steps, "settings": dict(settings)}


def measure(side: Callable[..., Any], job: dict[str, Any], threads: int) -> tuple[int, int, float]:
    """Return the peak, its rise over what was held before our last step, and the first loss."""
    torch.set_num_threads(threads)
    accumulate, update = Engine.accumulate, Engine.update
    quiet, rises = io.StringIO(), [0]
    held = earlier_peak = 0

    def watched_accumulate(*arguments: Any, **options: Any) -> None:
        nonlocal held, earlier_peak
        held, earlier_peak = memory.held, memory.peak
        memory.peak = held
        accumulate(*arguments, **options)

    def watched_update(*arguments: Any, **options: Any) -> float | None:
        norm = update(*arguments, **options)
        rises.append(memory.peak - held)
        memory.peak = max(memory.peak, earlier_peak)
        return norm

    gc.collect()
    Engine.accumulate, Engine.update = watched_accumulate, watched_update
    with TensorMemory() as memory, redirect_stdout(quiet), redirect_stderr(quiet):
        losses = side(job)["losses"]
    Engine.accumulate, Engine.update = accumulate, update
    return memory.peak, rises[-1], losses[0]


def ours(model: Path, length: int, settings: dict[str, Any], ranks: int = 1) -> Any:
    """The busiest rank's figures. One step shows them: Adam's state is there from the start."""
    settings = settings | {"data_cache_path": str(model.parent / "cache")}
    job, threads = job_for(model, length, 1, settings), max(torch.get_num_threads() // ranks, 1)
    return max(on_ranks(ranks, measure, pulse_train_side, job, threads, timeout=3600))


def trl_alone(job: dict[str, Any]) -> dict[str, Any]:
    from trl.trainer import utils

    # Its loss would otherwise take room for 32,768 logits a token, also in this small vocabulary.
    assert COMMON["vocab_size"] < utils._CHUNKED_LOGPROB_CHUNK_SIZE
    utils._CHUNKED_LOGPROB_CHUNK_SIZE = COMMON["vocab_size"]
    # With a launcher's variables, accelerate would look for other ranks.
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    model = LlamaForCausalLM.from_pretrained(job["model"], attn_implementation="sdpa")
    for parameter in model.parameters():
        # It is a mapping of the file so far, which would not be counted.
        parameter.data = parameter.data.clone()
    return trl_side(job, model)


def trl(model: Path, length: int) -> Any:
    """With SDPA and the chunked loss, its defaults. Adam's state appears in the first step."""
    job = job_for(model, length, 2, {"gradient_checkpointing": True})
    return on_ranks(1, measure, trl_alone, job, torch.get_num_threads(), timeout=3600)[0]


def context(folder: Path) -> bool:
    """A rank's activations with four ranks, against one rank's. They include the gradients."""
    met, cases = True, [("kept", SHALLOW, 8191, {}), ("recomputed", DEEP, 16_381, RECOMPUTED)]
    for name, sizes, length, flags in cases:
        # ZeRO's buckets are no activations.
        model, settings = random_model(folder / name, sizes), flags | {"zero_stage": 0}
        _, one, expected = ours(model, length, settings)
        _, four, loss = ours(model, length, settings | {"context_parallel_size": 4}, 4)
        met &= four <= 0.3 * one and abs(loss - expected) < 1e-5
        print(
            f"{length} tokens, activations {name}: {one / MIB:.1f} MiB on one rank, "
            f"{four / MIB:.1f} on each of four: {four / one:.3f} (target 0.3); "
            f"the loss differs by {abs(loss - expected):.1e}"
        )
    return met


def linear(folder: Path) -> bool:
    """Memory counts as linear if the cost of a further token varies by less than 15%."""
    model, lengths = random_model(folder, SHALLOW), [2000 << n for n in range(5)]
    sizes = [ours(model, length, RECOMPUTED)[1] for length in lengths]
    points = list(zip(lengths, sizes, strict=True))
    slopes = [(high - low) / (b - a) for (a, low), (b, high) in pairwise(points)]
    print(", ".join(f"{length} tokens: {size / MIB:.1f} MiB" for length, size in points))
    print("KiB for each further token:", ", ".join(f"{slope / 1024:.2f}" for slope in slopes))
    return max(slopes) < 1.15 * min(slopes)


def longest_within_cap(run: Callable[[int], Any]) -> tuple[int, float]:
    """Follow secants to a length that was run within the cap. Also return the loss at the first."""
    peaks: dict[int, int] = {}
    peaks[1536], _, loss = run(1536)
    length = 3072
    while length not in peaks:
        peaks[length] = run(length)[0]
        (a, low), (b, high) = sorted(peaks.items(), key=lambda item: abs(item[1] - CAP))[:2]
        fitting = a + (CAP - low) * (b - a) / (high - low) if high != low else 2 * max(peaks)
        length = int(min(fitting, 2 * max(peaks))) // STEP * STEP
        while peaks.get(length, 0) > CAP:
            length -= STEP
    print("  " + ", ".join(f"{n}: {peaks[n] / MIB:.1f} MiB" for n in sorted(peaks)))
    return max(n for n, peak in peaks.items() if peak <= CAP), loss


def longest(folder: Path) -> bool:
    model = random_model(folder, DEEP)
    theirs, expected = longest_within_cap(partial(trl, model))
    print(f"TRL with gradient checkpointing: {theirs} tokens in {CAP // MIB} MiB")
    for settings in (RECOMPUTED, {"offload_activations": True}):
        length, loss = longest_within_cap(partial(ours, model, settings=settings))
        print(f"{json.dumps(settings)}: {length} tokens, {length / theirs:.2f} times TRL's")
        if abs(loss - expected) > 1e-4:
            sys.exit(f"The losses differ: {loss} and TRL's {expected}.")
    return length >= 2 * theirs


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    parts = {part.__name__: part for part in (context, linear, longest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    missed = []
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            missed += [name] * (not parts[name](Path(folder)))
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    # The ranks can import a function only from a module with a name.
    from benchmarks import long_context

    long_context.main()
