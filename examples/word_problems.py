"""A small task to try rejection sampling on: word problems with two steps of arithmetic.

    python examples/word_problems.py problems

writes three files into the folder `problems`. No question is in more than one of them.

- `worked.jsonl` has a few questions with worked solutions, such as `7 + 5 = 12, 12 - 3 = 9`.
- `questions.jsonl` has more questions, with only the final `answer`.
- `test.jsonl` is like it, and is held out.

The task's reward is here too: `--reward examples/word_problems.py:last_number`.
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any

SIZES = {"worked": 16, "questions": 160, "test": 200}
THINGS = ("pens", "eggs", "coins", "books", "cards", "shells")
VERBS = {"+": ("buy", "find", "get", "win"), "-": ("lose", "sell", "drop", "give away")}


def last_number(completions: list[str], answer: list[int], **_: Any) -> list[float]:
    """1 for a reply whose last number is the answer, and 0 for any other."""
    numbers = [re.findall(r"\d+", completion) for completion in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def problem(chance: random.Random) -> tuple[str, str, int]:
    """A question, its worked solution and its answer."""
    start = total = chance.randint(5, 19)
    events, steps = [], []
    for _ in range(2):
        change = chance.randint(2, 9)
        sign = chance.choice("+-") if change < total else "+"
        result = total + change if sign == "+" else total - change
        events.append(f"{chance.choice(VERBS[sign])} {change}")
        steps.append(f"{total} {sign} {change} = {result}")
        total = result
    question = f"I have {start} {chance.choice(THINGS)}, {' and '.join(events)}. How many now?"
    return question, ", ".join(steps), total


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the data of the word problems.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    chance, used = random.Random(0), set[str]()
    for name, size in SIZES.items():
        lines: list[str] = []
        while len(lines) < size:
            question, solution, answer = problem(chance)
            # Other words for the same sums would be no new question.
            if solution not in used:
                used.add(solution)
                gold = {"completion": solution} if name == "worked" else {"answer": answer}
                lines.append(json.dumps({"prompt": question, **gold}))
        (folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
