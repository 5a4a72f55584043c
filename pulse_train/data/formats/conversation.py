"""The content of a record, in one form for all record formats.

A format's reader returns a `Conversation`, a `Document` or `PreEncoded` tokens, or a `Preference`
between two of those. It raises `BadRecord` for a record that must be set aside, and counts in
`Notes` whatever else the user should know.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: Remarks for the user about accepted records: each phrase, and how often it applied.
Notes = Counter[str]
#: A note that starts with this counts something of a record that does not reach the tokens.
LEFT_OUT = "left out: "

# Reasons for setting a record aside. Token stores and reports hold these values.
NO_LABELS = "no_labels"
REJECTED_LABEL = "rejected_label"
HAS_MEDIA = "has_media"
IDENTICAL_PAIR = "identical_pair"
#: The template would drop something that a reply depends on.
LOST_PIECE = "lost_piece"
#: These two mean that the data and `--objective` do not go together.
PREFERENCE_DATA = "preference_data"
NO_PREFERENCE = "no_preference"
#: The reasons for setting a record aside that are no mistake in it, and so never stop a run.
NOT_ERRORS = (NO_LABELS, REJECTED_LABEL, HAS_MEDIA, IDENTICAL_PAIR, LOST_PIECE)


def unread_note(plural: str, key: str) -> str:
    """The note that counts an ignored field. `plural` names what has it, such as "messages"."""
    return f"{plural} with the field {key!r:.40}, which is not read"


class Role(Enum):
    """The kind of a turn. The values are the speakers of the speaker-tagged format."""

    USER = "from user"
    ASSISTANT = "to user"
    REASONING = "to note"
    TOOL_CALL = "to terminal"
    #: The result of a tool call.
    TOOL = "from terminal"
    #: A system message after the first turn. The speaker-tagged format has no speaker for it.
    SYSTEM = "system"

    # Enum's own hash is written in Python, and every turn is looked up by its role.
    __hash__ = object.__hash__


#: The roles in which the model speaks.
MODEL_ROLES = (Role.ASSISTANT, Role.REASONING, Role.TOOL_CALL)


@dataclass(slots=True)
class NativeForm:
    """What a message holds in the form of one model family. Only some templates can write it."""

    #: A role that some templates know by this name, such as `developer` or `environment`.
    role: str | None = None
    #: The fields that no record format defines, such as Olmo's `functions`.
    fields: dict[str, Any] = field(default_factory=dict)
    #: The content, if it was a list of `text` and `thinking` parts.
    parts: list[dict[str, Any]] | None = None
    #: For a tool's result, the entry of Gemma's `tool_responses` that it came from.
    tool_response: dict[str, Any] | None = None


@dataclass(slots=True)
class Turn:
    """One text in one role. An assistant message is up to several: reasoning, text and calls."""

    role: Role
    text: str
    #: Whether its tokens are labels. False if the model does not speak, or if the weight is 0.
    trained: bool
    #: Whether it belongs to the same message as the turn before, like a reply after its reasoning.
    same_message: bool = False
    #: Keys that only a chat template reads, such as `name` and a tool call's `id`.
    details: dict[str, Any] | None = None
    #: The factor on the loss of its labels.
    weight: float = 1.0
    #: Only the first turn of a message has it.
    native: NativeForm | None = None


@dataclass(slots=True)
class Conversation:
    """A dialogue, with everything that a template may write besides its turns."""

    #: The opening system message, if there is one.
    instruction: str | None
    turns: list[Turn]
    #: In OpenAI's form: `{"type": "function", "function": {…}}`.
    tools: list[dict[str, Any]] | None = None
    #: This record's own variables for a chat template, such as `enable_thinking`.
    template_arguments: dict[str, Any] | None = None
    #: The texts that the replies draw on, as `apply_chat_template` takes them.
    documents: list[dict[str, Any]] | None = None
    #: The turn that `instruction` came from, if that had more than a text.
    instruction_turn: Turn | None = None
    #: The record's own factor on the loss of all its labels.
    weight: float = 1.0


@dataclass(slots=True)
class Document:
    """Plain text, which gets no template. Its parts are tokenized one by one and joined."""

    parts: list[str]
    #: Whether to add BOS if the model usually gets one. True for `text`, false for `pretrain`.
    default_bos: bool
    #: The start of the first part that is only context and is not trained.
    prompt: str = ""
    weight: float = 1.0


@dataclass(slots=True)
class PreEncoded:
    """Tokens that the user encoded, `[n]`, and which of them are labels, `[n]`."""

    ids: NDArray[np.int64]
    trained: NDArray[np.bool_]
    #: If the record packs several samples, the places where the second and later ones start.
    boundaries: tuple[int, ...] = ()
    #: `[n]`, the factor on each label's loss, if the record gives one.
    weights: NDArray[np.float32] | None = None
    weight: float = 1.0

    def samples(self) -> list[slice]:
        """Return the place of each of its samples."""
        return [slice(*edges) for edges in pairwise((0, *self.boundaries, len(self.ids)))]


Content = Conversation | Document | PreEncoded


class Preference(NamedTuple):
    """A preference pair, or one reply that is labelled as good or bad. Each has its prompt."""

    chosen: Content | None
    rejected: Content | None


def has_weights(content: Content) -> bool:
    """Whether some of its labels have a weight other than 1."""
    if content.weight != 1:
        return True
    if isinstance(content, Conversation):
        return any(turn.trained and turn.weight != 1 for turn in content.turns)
    return isinstance(content, PreEncoded) and content.weights is not None


class BadRecord(Exception):
    """A record that cannot be read or must not be trained. It is counted under the key `reason`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason, self.message = reason, message

    def __str__(self) -> str:
        return self.message
