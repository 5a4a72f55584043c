"""What the data benchmarks share: their inputs, and timing two sides in turn."""

import gzip
import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

DATA = Path(__file__).parents[2] / "shared" / "data"
MODEL = "HuggingFaceTB/SmolLM2-135M"


def real_records(name: str) -> list[dict[str, Any]]:
    path = DATA / f"{name}-train.jsonl.gz"
    if not path.exists():
        print(f"skipped: ../shared/data/{path.name} is absent")
        sys.exit(0)
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def fresh_records(count: int) -> Iterator[dict[str, Any]]:
    """Dialogues with the words and lengths of `short`, in which no text comes twice."""
    chance, records = random.Random(0), real_records("short")
    words = [
        word for record in records for dig in record["digs"] for word in dig["text"].split(" ")
    ]

    def like(text: str) -> str:
        return " ".join(chance.choices(words, k=max(text.count(" ") + 1, 5)))

    for _ in range(count):
        record = chance.choice(records)
        digs = [{"speaker": dig["speaker"], "text": like(dig["text"])} for dig in record["digs"]]
        yield {"instruction": like(record["instruction"]), "digs": digs}


def write_records(path: Path, records: Any) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return path


def in_turn(sides: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each side in each round. They take turns, so that a noisy host slows all."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            sides[name]()
            times[name].append(time.perf_counter() - start)
    return times
