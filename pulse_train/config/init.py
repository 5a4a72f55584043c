"""The config of `pulse-train init`."""

from dataclasses import dataclass

from pulse_train.config.options import option
from pulse_train.config.runs import TrainConfig
from pulse_train.errors import UserError


@dataclass(kw_only=True)
class InitConfig(TrainConfig):
    """Write a config for `train` that suits a model, your data and this machine.

    It chooses the objective, sequence length, batch size, learning rate, warm-up, epochs,
    validation split, intervals and layout, and LoRA if the whole model does not fit. Any flag of
    `train` that you give is kept, and the choices follow it. No weights are read.

    example:
      pulse-train init --model HuggingFaceTB/SmolLM2-135M --data-path dialogues.jsonl
      pulse-train train --config train.yaml
    """

    output: str = option("train.yaml", "the file to write", "FILE")
    force: bool = option(False, "replace that file if it exists")
    gpus: int | None = option(None, "write it for another machine, with this many GPUs", minimum=1)
    gpu_memory: float | None = option(None, "the memory of each, in GiB", "GIB", above=0)

    def check(self) -> None:
        super().check()
        if (self.gpus is None) != (self.gpu_memory is None):
            raise UserError(
                "--gpus and --gpu-memory describe another machine together. Give both, or neither "
                "for this machine."
            )
