"""Reads the speaker-tagged format: an `instruction`, and a list of turns named `digs`."""

from typing import Any

from pulse_train.data.formats.conversation import (
    MODEL_ROLES,
    BadRecord,
    Conversation,
    Document,
    Turn,
)
from pulse_train.data.formats.fields import FieldReader
from pulse_train.data.formats.loss_switches import SWITCHES, is_trained, read_switch, read_weight
from pulse_train.data.formats.media import check_media
from pulse_train.data.formats.messages import continues_message

_KNOWN = {"speaker", "text", "choices", *SWITCHES}


def read_speaker_tagged(record: dict[str, Any], fields: FieldReader) -> Conversation | Document:
    """Read the turns. If the first speaker is `pretrain`, they are the parts of a plain text."""
    digs = fields.objects(record["digs"], '"digs"')
    turns: list[Turn] = []
    parts: list[str] = []
    for number, dig in enumerate(digs, 1):
        try:
            speaker = fields.text(dig.get("speaker"), "the speaker")
            text = fields.text(dig.get("text"), "the text")
            switch, weight = None, 1.0
            if len(dig) > 2:
                switch, weight = read_switch(dig), read_weight(dig)
                for key in sorted(dig.keys() - _KNOWN):
                    check_media(key, dig[key])
                fields.note_unread(dig, _KNOWN, "turns")
            if parts or (number == 1 and "pretrain" in speaker.lower()):
                if switch is False or weight != 1:
                    raise BadRecord(
                        "bad_field", "pretrain text is trained whole, and takes no weight"
                    )
                parts.append(text)
            else:
                role = fields.role(speaker)
                trained = is_trained(switch, role in MODEL_ROLES, fields)
                same_message = continues_message(turns, role, trained)
                turns.append(Turn(role, text, trained, same_message, weight=weight))
        except BadRecord as error:
            raise BadRecord(error.reason, f"turn {number}: {error}") from None
    if parts:
        return Document(parts, default_bos=False)
    return Conversation(
        fields.optional_text(record.get("instruction"), '"instruction"') or None, turns
    )
