"""KTO's label, which calls a record's reply good or bad."""

from typing import Any

from pulse_train.data.formats.conversation import (
    REJECTED_LABEL,
    BadRecord,
    Content,
    Conversation,
    Preference,
    Role,
)
from pulse_train.data.formats.fields import as_bool, unused_hint

KTO_FIELDS = ("label", "kto_tag")
_KTO_WORDS = {
    **dict.fromkeys(("chosen", "desirable", "good"), True),
    **dict.fromkeys(("rejected", "undesirable", "bad"), False),
}


def kto_label(key: str, value: Any) -> bool | None:
    """Whether this field of a dialogue calls its reply good. None if it is no such label."""
    if key not in KTO_FIELDS:
        return None
    return _KTO_WORDS.get(str(value).strip().lower(), as_bool(value))


def check_kto_label(key: str, value: Any) -> None:
    """For supervised training: raise `BadRecord` if this field calls the reply bad."""
    if kto_label(key, value) is False:
        problem = f'"{key}" is {value!r:.20}, which marks a bad reply for --objective kto'
        raise BadRecord(REJECTED_LABEL, problem + unused_hint(key))


def labelled(content: Content, key: str, value: Any) -> Preference:
    """Apply the label to what the model says after the user's last turn."""
    good = kto_label(key, value)
    if good is None:
        raise BadRecord("bad_field", f'"{key}" must be true or false, not {value!r:.20}')
    if isinstance(content, Conversation):
        turns = content.turns
        last_question = max(
            (n for n, turn in enumerate(turns) if turn.role is Role.USER), default=0
        )
        for turn in turns[:last_question]:
            turn.trained = False
    return Preference(content, None) if good else Preference(None, content)
