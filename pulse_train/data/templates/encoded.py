"""What a template makes of a record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pulse_train.data.dialogue import Dialogue, Document
from pulse_train.data.tokenizer import Ids

#: Flag: the token is a label, to be predicted from the tokens before it.
TRAINED = 1
#: Flag: the token opens an exchange. All before the first such token is the instruction.
EXCHANGE = 2


@dataclass(slots=True)
class Encoded:
    """A record's tokens `[n]` and a byte of flags for each `[n]`."""

    ids: Ids
    flags: NDArray[np.uint8]
    #: How many special tokens the record's text spelt out. They were encoded as text.
    spelt_specials: int = 0


class Template(Protocol):
    name: str
    #: Differs whenever the same record could give other tokens or flags.
    fingerprint: str
    #: The Jinja chat template that gives the training tokens, for the exported tokenizer.
    jinja: str
    #: The tokens that end a trained reply.
    stop_ids: list[int]
    #: The special tokens that the template writes.
    special_ids: list[int]

    def encode(self, records: Sequence[Dialogue | Document]) -> list[Encoded]: ...
