"""What a record means, whatever its file looked like."""

from dataclasses import dataclass
from enum import Enum


class Role(Enum):
    """Who speaks a turn. The values are the speakers of the speaker-tagged format."""

    USER = "from user"
    HELPER = "to user"
    RECORD = "to note"
    COMMAND = "to terminal"
    TERMINAL = "from terminal"

    @property
    def trained(self) -> bool:
        """Whether the model is the one who speaks."""
        return self not in (Role.USER, Role.TERMINAL)


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    text: str


@dataclass(frozen=True, slots=True)
class Dialogue:
    instruction: str
    turns: list[Turn]


@dataclass(frozen=True, slots=True)
class Document:
    """Text that is trained throughout. Its parts are tokenized one by one and joined."""

    parts: list[str]
    #: Plain `text` records start as the tokenizer usually starts; `pretrain` turns do not.
    usual_bos: bool


class BadRecord(Exception):
    """A record that cannot be read. `reason` is its key in the account."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
