"""The config of `pulse-train convert-config`."""

from dataclasses import dataclass
from typing import Literal

from pulse_train.config.options import REQUIRED, Options, option


@dataclass(kw_only=True)
class ConvertConfig(Options):
    """Turn a config of Axolotl, LLaMA-Factory or TRL into one of ours.

    It lists what it could not carry over. Run it in the folder where you ran the other tool.

    example:
      pulse-train convert-config lora.yml --output train.yaml
    """

    file: str = option(REQUIRED, "the other tool's YAML file", "FILE", positional=True)
    output: str | None = option(None, "a new file to write (default: print the config)", "FILE")
    gpus: int = option(1, "the GPUs that it ran on, which multiply its batch size", minimum=1)
    objective: Literal["sft", "dpo", "kto"] | None = option(
        None, "for TRL: the command that it was for, which its files do not say (default: sft)"
    )
    measure: bool = option(
        True, "read the data, whose lengths turn a batch of samples into packed sequences"
    )
