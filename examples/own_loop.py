"""A training loop of your own: python examples/own_loop.py train.yaml dialogues.jsonl OUTPUT

The config names the model, the layout and the optimizer, and `save` for the checkpoints. The same
script runs on one process, with `nproc` in the config, and under torchrun or deepspeed.
"""

import json
import sys
from pathlib import Path

from pulse_train import Trainer

EPOCHS, RECORDS_PER_STEP, RECORDS_PER_CALL, SAVE_INTERVAL = 3, 32, 16, 100


def main(config: str, data: str, output: str) -> None:
    with Path(data).open(encoding="utf-8-sig") as file:
        records = [json.loads(line) for line in file if line.strip()]
    starts = range(0, len(records), RECORDS_PER_STEP)
    steps = EPOCHS * [records[start : start + RECORDS_PER_STEP] for start in starts]

    with Trainer(config) as trainer:
        # After a restart, `iteration` is that of the newest checkpoint.
        for step in steps[trainer.iteration :]:
            # However a step is divided into calls, every supervised token weighs the same.
            for start in range(0, len(step), RECORDS_PER_CALL):
                trainer.forward_backward(step[start : start + RECORDS_PER_CALL])
            update = trainer.optim_step()
            print(f"step {update.iteration}: loss {update.loss:.4f}")
            if update.iteration % SAVE_INTERVAL == 0:
                trainer.save()
        trainer.save()
        trainer.export(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
