"""Reads the fields with which other trainers say whether a message is trained, and how much.

A switch is a field such as `loss`, `train` or `weight`. A weight of 0 counts as off.
"""

import math
from contextlib import suppress
from typing import Any

from pulse_train.data.formats.conversation import LEFT_OUT, BadRecord
from pulse_train.data.formats.fields import FieldReader, as_bool, unused_hint

#: These switches may be any number, which then weighs the message's loss.
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
#: Each switch, with the value that means "train this".
_ON = {
    **dict.fromkeys((*_WEIGHTS, "loss_mask", "loss"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}
#: Axolotl's lists of the character ranges that are trained.
_RANGES = ("train_detail", "training_detail")
SWITCHES = {*_ON, *_RANGES}
#: The fields that weigh a whole record, and those that can turn it off.
RECORD_WEIGHTS = ("weight", "loss_weight", "sample_weight")
RECORD_SWITCHES = (*RECORD_WEIGHTS, "loss", "train", "trainable")
#: Every field that may hold a weight, of a record or of a message.
WEIGHT_FIELDS = {*_WEIGHTS, *RECORD_WEIGHTS}
#: Weights are stored in fp32.
LARGEST_WEIGHT = 1e38
PARTLY_TRAINED = "the loss is on for only a part of the message, and a message is trained whole"


def read_switch(item: dict[str, Any]) -> bool | None:
    """Whether the switches of a message or a part are all on. None if it has no switch."""
    states = []
    for key, value in item.items():
        if key in _RANGES and value:
            raise BadRecord("bad_field", PARTLY_TRAINED + unused_hint(key))
        if key in _ON and value is not None:
            state = parse_weight(key, value) != 0 if key in _WEIGHTS else as_bool(value)
            if state is None:
                problem = f"{key} must be 0 or 1, or false or true, not {value!r:.20}"
                raise BadRecord("bad_field", problem + unused_hint(key))
            states.append(state == _ON[key])
    return all(states) if states else None


def read_weight(item: dict[str, Any]) -> float:
    """The factor on the loss of a message or a part, if it is trained."""
    weights = (parse_weight(key, item[key]) for key in _WEIGHTS if item.get(key) is not None)
    return math.prod(weights) or 1.0


def parse_weight(key: str, value: Any) -> float:
    """Read a number that fits in fp32, or true or false as 1 or 0."""
    with suppress(TypeError, ValueError, OverflowError):
        state = as_bool(value)
        number = float(value if state is None else state)
        if abs(number) < LARGEST_WEIGHT:
            return number
    raise BadRecord("bad_field", f"{key} must be a number, not {value!r:.20}" + unused_hint(key))


def is_trained(switch: bool | None, by_model: bool, fields: FieldReader) -> bool:
    """Whether a message with this switch is a target. Only the model's messages can be."""
    if switch and not by_model and not fields.trains_all:
        fields.notes[f"{LEFT_OUT}loss switches that are on where the model does not speak"] += 1
    return by_model and switch is not False
