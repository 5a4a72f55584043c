"""The options that decide which samples make up each step."""

from dataclasses import dataclass
from typing import Literal

from pulse_train.config.options import REQUIRED, Options, option


@dataclass(kw_only=True)
class SourceOptions(Options):
    """model"""

    model: str = option(REQUIRED, "a Hugging Face folder or hub id", "DIR_OR_HUB_ID")
    tokenizer: str | None = option(
        None, "a tokenizer other than the model's", "DIR_OR_HUB_ID", aliases=("tokenizer_model",)
    )


@dataclass(kw_only=True)
class DataOptions(Options):
    """data"""

    data_path: list[str] = option([], "the data files", "PATH")
    valid_data_path: list[str] = option(
        [], "validation sets, each with a loss of its own", "[NAME=]PATH"
    )
    template: Literal["pulse"] | None = option(None, "how a dialogue becomes tokens")
    add_bos: bool = option(False, "start each dialogue of the pulse template with BOS")
    seq_length: int | None = option(
        None, "tokens in a packed sequence (default: 2048, or the model's limit)", minimum=1
    )
    overlong: Literal["split", "truncate", "drop"] = option(
        "split", "what to do with a sample longer than --seq-length + 1"
    )
    skip_bad_records: bool = option(False, "set faulty records aside and count them")
    data_cache_path: str | None = option(
        None, "where tokenized data is kept (default: ~/.cache/pulse-train)", "DIR"
    )
    global_batch_size: int = option(8, "packed sequences in an optimizer step", minimum=1)
    seed: int = option(1234, "seeds the data order, new weights and dropout", minimum=0)
