"""From a parsed record to a dialogue or a document."""

from typing import Any

from pulse_train.data.dialogue import BadRecord, Dialogue, Document, Role, Turn

_PRETRAIN = "pretrain"


def interpret(record: Any) -> Dialogue | Document:
    """What `record` says. Raises `BadRecord`."""
    if isinstance(record, BadRecord):
        raise record
    if isinstance(record, dict) and "digs" in record:
        return _speaker_tagged(record)
    if isinstance(record, dict) and "text" in record:
        return Document([_text(record["text"], "text")], usual_bos=True)
    raise BadRecord("unknown_shape", 'expected an object with "digs" or "text"')


def _speaker_tagged(record: dict[str, Any]) -> Dialogue | Document:
    digs = record["digs"]
    if isinstance(digs, dict):
        speakers, texts = digs.get("speaker"), digs.get("text")
        if not (isinstance(speakers, list) and isinstance(texts, list)):
            raise BadRecord("bad_field", '"digs" needs the lists "speaker" and "text"')
        if len(speakers) != len(texts):
            raise BadRecord("bad_field", f"{len(speakers)} speakers for {len(texts)} texts")
    elif isinstance(digs, list) and all(isinstance(dig, dict) for dig in digs):
        speakers, texts = [dig.get("speaker") for dig in digs], [dig.get("text") for dig in digs]
    else:
        raise BadRecord("bad_field", '"digs" must be a list of {"speaker", "text"} objects')
    texts = [_text(text, f"the text of turn {n}") for n, text in enumerate(texts, 1)]
    speakers = [_text(name, f"the speaker of turn {n}") for n, name in enumerate(speakers, 1)]
    if speakers and _PRETRAIN in speakers[0].lower():
        return Document(texts, usual_bos=False)
    instruction = record.get("instruction")
    return Dialogue(
        "" if instruction is None else _text(instruction, "instruction"),
        [Turn(_role(speaker), text) for speaker, text in zip(speakers, texts, strict=True)],
    )


def _role(speaker: str) -> Role:
    matches = [role for role in Role if role.value in speaker.lower()]
    if not matches:
        known = ", ".join(repr(role.value) for role in Role)
        raise BadRecord(
            "unknown_speaker",
            f"unknown speaker {speaker!r}; a speaker must contain {known}, "
            f"or in the first turn {_PRETRAIN!r}",
        )
    return matches[-1]


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadRecord("bad_field", f"{what} must be a string, not {value!r:.40}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadRecord("bad_encoding", f"{what} holds half a surrogate pair") from None
    return value
