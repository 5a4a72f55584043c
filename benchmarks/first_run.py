"""`init` and then `train`, with no flag edited, from 40, 400 and 4,000 real records.

python -m benchmarks.first_run [CASE ...] [--dry-run]

Each case must lower the validation loss, and give no warning. `--dry-run` only writes the configs.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import yaml

from benchmarks.workloads import DATA, MODEL

CASES = [f"{method}-{size}" for size in (40, 400, 4000) for method in ("full", "lora")]
#: A question and a reply are each cut to this many words, so that a CPU is done in minutes.
WORDS = 16


def exchanges() -> Iterator[tuple[str, str]]:
    """Yield each English question in the data with the reply that follows it."""
    for record in json.loads((DATA / "alpaca_en_demo.json").read_text()):
        yield f"{record['instruction']} {record['input']}", record["output"]
    for name in ("glaive_toolcall_en_demo.json", "dpo_en_demo.json"):
        for record in json.loads((DATA / name).read_text()):
            turns = [*record["conversations"], *filter(None, [record.get("chosen")])]
            for asked, answered in pairwise(turns):
                if (asked["from"], answered["from"]) == ("human", "gpt"):
                    yield asked["value"], answered["value"]


def continuations() -> Iterator[tuple[str, str]]:
    """Yield the first words of each paragraph of web text, and the rest."""
    for line in (DATA / "c4_demo.jsonl").read_text().splitlines():
        for words in map(str.split, json.loads(line)["text"].splitlines()):
            if len(words) > 8:
                yield f"Go on: {' '.join(words[:5])}", " ".join(words[5:])


def records(count: int) -> list[dict[str, str]]:
    """Different short records. The data has under 2,000 exchanges, so web text fills up."""
    pool: dict[tuple[str, ...], None] = {}
    for pairs in (list(exchanges()), list(continuations())):
        random.Random(0).shuffle(pairs)
        pool |= {tuple(" ".join(text.split()[:WORDS]) for text in pair): None for pair in pairs}
    assert len(pool) >= count, len(pool)
    return [{"instruction": asked, "output": reply} for asked, reply in list(pool)[:count]]


def pulse_train(folder: Path, *words: str) -> str:
    command = [sys.executable, "-m", "pulse_train", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout + done.stderr


def run_case(case: str, folder: Path, model: str, dry_run: bool) -> bool:
    method, size = case.split("-")
    lines = (json.dumps(record) + "\n" for record in records(int(size)))
    (folder / "data.jsonl").write_text("".join(lines))
    lora = ["--lora-rank", "16"] * (method == "lora")
    said = pulse_train(folder, "init", "--model", model, "--data-path", "data.jsonl", *lora)
    if dry_run:
        print(f"{case}\n{said}", flush=True)
        return "WARNING" not in said
    start = time.monotonic()
    said += pulse_train(folder, "train", "--config", "train.yaml")
    config = yaml.safe_load((folder / "train.yaml").read_text())
    scores = map(json.loads, (folder / config["save"] / "eval.jsonl").read_text().splitlines())
    first, *_, last = scores
    warnings = [line for line in said.splitlines() if "WARNING" in line]
    print(
        f"{case:<10} {last['iteration']:>4} steps of {config['global_batch_size']} x "
        f"{config['seq_length']} tokens at {config['lr']:g}; validation loss {first['loss']:.3f} "
        f"-> {last['loss']:.3f}; {time.monotonic() - start:.0f} s",
        *warnings,
        sep="\n",
        flush=True,
    )
    return last["loss"] < first["loss"] and not warnings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dry-run", action="store_true")
    arguments, passed = parser.parse_args(), True
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"{min(unknown)} is none of {', '.join(CASES)}")
    for case in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            passed &= run_case(case, Path(folder), arguments.model, arguments.dry_run)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
