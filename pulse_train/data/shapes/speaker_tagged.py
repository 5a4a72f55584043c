"""The speaker-tagged format: an `instruction` and its `digs`."""

from typing import Any

from pulse_train.data.dialogue import MODEL_ROLES, Dialogue, Document, Turn
from pulse_train.data.shapes.fields import Fields
from pulse_train.data.shapes.messages import joins


def read_speaker_tagged(record: dict[str, Any], fields: Fields) -> Dialogue | Document:
    digs = fields.objects(record["digs"], '"digs"')
    turns: list[Turn] = []
    texts = [fields.text(dig.get("text"), f"the text of turn {n}") for n, dig in enumerate(digs, 1)]
    for number, (dig, text) in enumerate(zip(digs, texts, strict=True), 1):
        speaker = fields.text(dig.get("speaker"), f"the speaker of turn {number}")
        if number == 1 and "pretrain" in speaker.lower():
            return Document(texts, usual_bos=False)
        role = fields.role(speaker)
        turns.append(Turn(role, text, role in MODEL_ROLES, joins(turns, role)))
    return Dialogue(fields.optional_text(record.get("instruction"), '"instruction"') or None, turns)
