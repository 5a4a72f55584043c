"""The options of `pulse-train data inspect` and `pulse-train data prepare`."""

import re
from dataclasses import dataclass

from pulse_train.config.data import DataOptions, SourceOptions
from pulse_train.config.options import REQUIRED, flag, option
from pulse_train.errors import UserError


@dataclass(kw_only=True)
class InspectConfig(SourceOptions, DataOptions):
    """Show what a run would train on, token by token.

    It takes the data flags of `train`, and reads the model's tokenizer but not its weights.
    """

    json: bool = option(False, "print the report as JSON")
    show: int | None = option(
        None, "print N samples of each source, with the trained tokens marked", minimum=0
    )
    html: str | None = option(None, "write the report as one self-contained page", "FILE")
    micro_batch_size: int = option(1, "predict what shared prefixes save at this size", minimum=1)
    share_prefixes: bool = option(True, "predict a run with prefix sharing")
    # A run's config may set these. Dropout and noise turn prefix sharing off.
    attention_dropout: float = option(0.0, "", minimum=0, hidden=True)
    hidden_dropout: float = option(0.0, "", minimum=0, hidden=True)
    lora_dropout: float = option(0.0, "", minimum=0, hidden=True)
    neftune_noise_alpha: float = option(0.0, "", minimum=0, hidden=True)
    train_iters: int | None = option(
        None, "count the passes for this many steps", minimum=0, one_of="duration"
    )
    epochs: float | None = option(
        None, "count the passes for this many epochs (default: 1)", above=0, one_of="duration"
    )

    @property
    def shares(self) -> bool:
        rates = (self.attention_dropout, self.hidden_dropout, self.lora_dropout)
        return self.share_prefixes and not any(rates) and not self.neftune_noise_alpha


@dataclass(kw_only=True)
class PrepareConfig(SourceOptions, DataOptions):
    """Tokenize data ahead of training, into a folder that serves as a data path.

    The same command continues after an interruption. The result does not depend on the
    sequence length, the batch size or the seed.
    """

    output: str = option(REQUIRED, "the folder to write", "DIR")
    shard: str = option("0/1", "do part I of N, counted from 0, as in a SLURM array", "I/N")

    def check(self) -> None:
        super().check()
        self.shard_of_shards()
        for name in ("valid_data_path", "test_data_path", "valid_datasets"):
            if getattr(self, name):
                raise UserError(
                    f"{flag(name)}: a prepared folder holds one set. Prepare this one by itself, "
                    "with --data-path and another --output."
                )
        for name in ("split", "bpe_dropout"):
            if getattr(self, name):
                raise UserError(f"{flag(name)} applies when data is loaded. Give it to `train`.")

    def shard_of_shards(self) -> tuple[int, int]:
        match = re.fullmatch(r"(\d+)/(\d+)", self.shard)
        if not match or int(match[1]) >= int(match[2]):
            raise UserError(
                f"--shard takes I/N with I from 0 to N - 1, as in 0/4, not {self.shard!r}."
            )
        return int(match[1]), int(match[2])
