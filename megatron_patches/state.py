"""What Megatron keeps in globals. The driver sets it."""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pulse_train.data.dataset.batch_sizes import BatchSizes
from pulse_train.errors import UserError
from pulse_train.launch.environment import process_info

if TYPE_CHECKING:
    from pulse_train.distributed.mesh import Mesh
    from pulse_train.trainer.setup import RunSetup


class ScriptTokenizer:
    """What `get_tokenizer` returns: a Hugging Face tokenizer behind Megatron's interface."""

    def __init__(self, pretrained: Any) -> None:
        # Scripts discard the padding mask, so padding must come after the text.
        pretrained.padding_side = "right"
        if pretrained.pad_token is None:
            pretrained.pad_token = pretrained.eos_token
        self.tokenizer = pretrained

    @property
    def eod(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def vocab_size(self) -> int:
        return len(self.tokenizer)

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)


class Timer:
    """A stopwatch on the host. `barrier` is accepted, and no rank waits."""

    def __init__(self) -> None:
        self._started, self._seconds = 0.0, 0.0

    def start(self, barrier: bool = False) -> None:
        self._started = time.perf_counter()

    def stop(self, barrier: bool = False) -> None:
        self._seconds += time.perf_counter() - self._started

    def elapsed(self, reset: bool = True) -> float:
        seconds = self._seconds
        if reset:
            self._seconds = 0.0
        return seconds


class Timers(defaultdict[str, Timer]):
    """What `get_timers` returns. Calling it with a name gives that timer."""

    def __call__(self, name: str, log_level: int | None = None) -> Timer:
        return self[name]


@dataclass
class Globals:
    """The state of the run that `pretrain` has started."""

    setup: "RunSetup"
    args: Namespace
    tokenizer: ScriptTokenizer


current: Globals | None = None
_timers = Timers(Timer)


def started() -> Globals:
    if current is None:
        raise UserError(
            "The script asks for Megatron's state before pretrain() has parsed the flags. "
            "Move that call into one of its providers."
        )
    return current


def mesh() -> "Mesh":
    return started().setup.mesh


def get_args() -> Namespace:
    return started().args


def get_tokenizer() -> ScriptTokenizer:
    return started().tokenizer


def get_timers() -> Timers:
    return _timers


def get_num_microbatches() -> int:
    """The micro-batches that each rank runs in the current step."""
    config = started().setup.config
    sizes = BatchSizes.of(config.data)
    return sizes.of_step(get_args().iteration + 1) // (
        config.parallel.micro_batch_size * mesh().layout.data
    )


def print_rank_0(text: object) -> None:
    if process_info().rank == 0:
        print(text, flush=True)
