"""What `eval` says about single records, and about two models. These are plain dicts."""

from typing import TypedDict


class RecordScore(TypedDict):
    """A model's mean loss on one record."""

    file: str
    #: The line in a text file, or else the row.
    line: int
    #: Its number in the file, from 1. A JSON array may have all its records on one line.
    record: int
    loss: float
    supervised_tokens: int
    #: How its supervised tokens begin.
    text: str


class RecordChange(RecordScore):
    """One record's loss under two models."""

    other_loss: float
    #: `loss - other_loss`.
    difference: float


class Comparison(TypedDict):
    """Two models on the records that both have scored."""

    other_model: str
    #: What the losses are means over: `token`, `example`, or `record` if the tokens differ.
    per: str
    #: Why the tokens differ, `tokenizer` or `template`, or None if they are the same.
    differs: str | None
    loss: float
    other_loss: float
    difference: float
    records: int
    #: The records on which `loss` is the lower one, and those on which it is the higher one.
    lower: int
    higher: int
    #: The records that only one of the models has scored, as when they fit only its length.
    left_out: int
    most_changed: list[RecordChange]
