"""The time from the start of `pulse-train train` to its first step, at step 10 and 1,000,000.

python -m benchmarks.resume_time

The late run is the early one with its counters moved on: the checkpoint has the data position of
step 1,000,000, and metrics.jsonl has that many lines.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from pulse_train.checkpoint.format import MANIFEST, Checkpoint, _crc
from pulse_train.checkpoint.manager import folder_for
from pulse_train.config.data import DataOptions
from pulse_train.data.dataset.loading import load_data
from pulse_train.data.dataset.sampler import StepSampler
from pulse_train.data.tokenization.tokenizer import load_tokenizer
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.models import make_model
from tests.support.runs import flags, lines

EARLY, LATE = 10, 1_000_000
DIALOGUES, SEQ_LENGTH, BATCH, SEED = 50_000, 96, 4, 1234
ROUNDS = 3


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data: dict[str, Any] = {
            "data_path": [str(write_jsonl(folder / "train.jsonl", random_dialogues(DIALOGUES)))],
            "data_cache_path": str(folder / "cache"),
        }
        model = str(make_model(folder / "model"))
        settings = data | {"model": model, "seq_length": SEQ_LENGTH, "seed": SEED}
        settings |= {"global_batch_size": BATCH, "train_iters": 2 * LATE}
        command = [sys.executable, "-m", "pulse_train", "train", *flags(settings), "--save"]
        runs = {EARLY: folder / "early", LATE: folder / "late"}
        first = [*command, str(runs[EARLY]), "--exit-interval", str(EARLY)]
        subprocess.run(first, check=True, stdout=subprocess.DEVNULL)
        corpus = load_data(DataOptions(**data), load_tokenizer(model), SEQ_LENGTH).train
        move_on(runs[EARLY], runs[LATE], StepSampler(corpus, SEQ_LENGTH, BATCH, SEED).steps_in(1))

        seconds: dict[int, list[float]] = {EARLY: [], LATE: []}
        for _ in range(ROUNDS):
            for step, run in runs.items():
                seconds[step].append(time_to_step([*command, str(run)], step + 1))
    for step, times in seconds.items():
        each = ", ".join(f"{took:.2f}" for took in times)
        print(f"after step {step:>9,}: {median(times):.2f} s ({each})")
    ratio = median(seconds[LATE]) / median(seconds[EARLY])
    print(f"ratio: {ratio:.2f} (target: at most 2)")
    sys.exit(ratio > 2)


def move_on(early: Path, late: Path, steps_in_epoch: int) -> None:
    shutil.copytree(early, late)
    checkpoint = folder_for(late, EARLY).rename(folder_for(late, LATE))
    manifest = Checkpoint(checkpoint).manifest.as_stored()
    epoch, steps = divmod(LATE, steps_in_epoch)
    manifest["progress"] |= {"iteration": LATE, "epoch": epoch, "offset": steps * BATCH}
    (checkpoint / MANIFEST).write_text(json.dumps({**manifest, "crc32": _crc(manifest)}))
    rest = json.dumps(lines(early)[-1]).partition(",")[2]
    with (late / "metrics.jsonl").open("w") as file:
        file.writelines(f'{{"iteration": {step},{rest}\n' for step in range(1, LATE + 1))


def time_to_step(command: list[str], step: int) -> float:
    """The run is killed once it has reported `step`, so the next finds the same checkpoint."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        line = next((line for line in process.stdout or () if line.startswith("iteration")), "")
        seconds = time.perf_counter() - started
        process.kill()
    assert line.startswith(f"iteration {step}/"), line
    return seconds


if __name__ == "__main__":
    main()
