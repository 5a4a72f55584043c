"""How long training pauses for a checkpoint in the background, and for one that it waits for.

python -m benchmarks.save_pause                  SmolLM2-135M, whose checkpoint has 1.6 GB
python -m benchmarks.save_pause --model DIR --folder /mnt/disk

One run saves in the two ways by turns. Its first save is in the background, so the figures include
whatever that has to set up. The interval must be long enough for a write to end.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

from benchmarks.data_workloads import MODEL
from pulse_train import TrainConfig, train
from pulse_train.checkpoint.background import BackgroundWriter
from pulse_train.checkpoint.snapshot import Snapshot
from pulse_train.engine.engine import Engine
from pulse_train.run.checkpoints import CheckpointContents
from pulse_train.run.run import Run
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.runs import column

TARGET = 0.2
#: The parts of a pause.
PARTS = {
    "listing the tensors": (CheckpointContents, "engine_pieces"),
    "copying them": (Snapshot, "take"),
    "waiting for the last write": (BackgroundWriter, "wait"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--folder", help="where to save (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--interval", type=int, default=4)
    parser.add_argument("--seq-length", type=int, default=256)
    options = parser.parse_args()
    clock = Clock(options.interval)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        config = TrainConfig(
            model=options.model,
            data_path=[str(write_jsonl(Path(name, "train.jsonl"), random_dialogues(400)))],
            data_cache_path=f"{name}/cache",
            save=f"{name}/run",
            save_interval=options.interval,
            # The last checkpoint is a step past the last measured one, and is not counted.
            exit_interval=2 * options.rounds * options.interval + 1,
            train_iters=10**6,
            seq_length=options.seq_length,
            global_batch_size=2,
        )
        with clock.installed():
            train(config)
        steps = column(f"{name}/run", "step_time_s")
    for way, pauses in clock.pauses.items():
        print(f"{way}: {mean(pauses):.3f} s ({', '.join(f'{each:.3f}' for each in pauses)})")
    for part, seconds in clock.parts.items():
        print(f"  in a background save, {part}: {seconds / options.rounds:.3f} s")
    # On a CPU, the writer's thread takes its time from the same cores as the steps.
    spans = [sum(steps[n : n + options.interval]) for n in range(0, len(steps), options.interval)]
    beside, alone = spans[1:-1:2], spans[2:-1:2]
    if alone:
        print(f"an interval: {mean(beside):.2f} s beside a write, else {mean(alone):.2f} s")
    ratio = mean(clock.pauses["background"]) / mean(clock.pauses["synchronous"])
    print(f"ratio: {ratio:.3f} (target: at most {TARGET})")
    sys.exit(ratio > TARGET)


class Clock:
    def __init__(self, interval: int) -> None:
        self._interval, self._in_pause, self._between = interval, False, 0.0
        self.pauses: dict[str, list[float]] = defaultdict(list)
        self.parts = dict.fromkeys(PARTS, 0.0)

    def installed(self) -> ExitStack:
        save, after_step, stack = Run.save, Run.after_step, ExitStack()

        def timed_save(run: Run, engine: Engine, background: bool = False) -> None:
            if not background:
                save(run, engine)
                return
            self._in_pause = background = bool(run.progress.iteration // self._interval % 2)
            # What is left of a write counts against that write's save.
            started = time.perf_counter()
            run._saver.wait()
            if not background:
                waited = time.perf_counter() - started
                self.pauses["background"][-1] += waited + self._between
                self.parts["waiting for the last write"] += waited
                self._between, started = 0.0, time.perf_counter()
            save(run, engine, background)
            way = "background" if background else "synchronous"
            self.pauses[way].append(time.perf_counter() - started)
            self._in_pause = False

        def timed_after_step(run: Run, engine: Engine) -> None:
            started = time.perf_counter()
            after_step(run, engine)
            self._between += time.perf_counter() - started

        stack.enter_context(patch.multiple(Run, save=timed_save, after_step=timed_after_step))
        for part, (owner, name) in PARTS.items():
            stack.enter_context(patch.object(owner, name, self._timed(part, getattr(owner, name))))
        return stack

    def _timed(self, part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments)
            self.parts[part] += (time.perf_counter() - started) * self._in_pause
            return result

        return timed


if __name__ == "__main__":
    main()
