"""Seeded nonsense dialogues, and the real data where it is at hand."""

import json
import random
from pathlib import Path

import pytest

from tests.support.tokenizers import WORDS

REAL_DATA = Path(__file__).parents[3] / "shared" / "data"


def real_file(name):
    if not (REAL_DATA / name).exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return REAL_DATA / name


def dialogue(*turns, instruction="Be brief."):
    """A speaker-tagged record of `(speaker, text)` pairs."""
    return {"instruction": instruction, "digs": [{"speaker": s, "text": t} for s, t in turns]}


def random_dialogues(count, seed=0):
    """Dialogues whose lengths and label counts differ widely."""
    chance = random.Random(seed)

    def words():
        return " ".join(chance.choices(WORDS, k=chance.choice([1, 2, 5, 14])))

    records = []
    for _ in range(count):
        speakers = ["from user", "to user"] * chance.randint(1, 2)
        records.append(dialogue(*((speaker, words()) for speaker in speakers), instruction=words()))
    return records


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def random_trees(seed):
    """Dialogues that repeat, cut short or fork from one of three stems."""
    stems = [record["digs"] for record in random_dialogues(3, seed)]
    records = []
    for number, other in enumerate(random_dialogues(18, seed + 10)):
        turns = [(dig["speaker"], dig["text"]) for dig in stems[number % 3]]
        fork = (turns[-1][0], turns[-1][1] + " " + other["instruction"])
        turns = [turns, turns[:2], [*turns[:-1], fork]][number // 3 % 3]
        records.append(dialogue(*turns, instruction="the word of the time is hot " * 3))
    return records
