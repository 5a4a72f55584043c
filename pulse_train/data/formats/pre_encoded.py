"""Reads tokenized records: `input_ids`, with their labels, padding and packing."""

from contextlib import suppress
from typing import Any

import numpy as np

from pulse_train.data.formats.conversation import BadRecord, PreEncoded
from pulse_train.data.formats.fields import parse_if_string, unused_hint
from pulse_train.data.formats.loss_switches import LARGEST_WEIGHT

#: The label of a token that is not trained, in Hugging Face's convention.
IGNORED = -100
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
#: The fields that say where the samples of a packed record start.
PACKING = ("seq_lengths", "position_ids")


def read_pre_encoded(record: dict[str, Any], vocabulary_size: int) -> PreEncoded:
    ids = _numbers(record, "input_ids")
    trained = np.ones(len(ids), bool)
    if record.get("labels") is not None:
        labels = _numbers(record, "labels", len(ids))
        trained = labels != IGNORED
        if (labels != ids)[trained].any():
            raise BadRecord(
                "bad_field", f'each of "labels" must be its own token, unshifted, or {IGNORED}'
            )
    for key in MASKS:
        if record.get(key) is not None:
            trained &= _numbers(record, key, len(ids)) != 0
    weights = _weights(record, len(ids))
    if weights is not None:
        trained &= weights != 0
    sample_numbers = _sample_numbers(record, len(ids))
    if record.get("attention_mask") is not None:
        mask = _numbers(record, "attention_mask", len(ids))
        kept = mask != 0
        ids, trained = ids[kept], trained[kept]
        weights = None if weights is None else weights[kept]
        # LLaMA-Factory numbers the samples of a packed record in this mask: 1, 1, 2, 2, 0.
        sample_numbers = sample_numbers[kept] + _count_starts(np.diff(mask[kept]) != 0, len(ids))
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocabulary_size:
        raise BadRecord(
            "bad_token",
            f"the token id {ids.min() if ids.min() < 0 else ids.max()} is outside this "
            f"tokenizer's {vocabulary_size} ids, so the data was encoded with another",
        )
    boundaries = tuple((np.flatnonzero(np.diff(sample_numbers)) + 1).tolist())
    return PreEncoded(ids, trained, boundaries, weights)


def _weights(record: dict[str, Any], length: int) -> np.ndarray | None:
    given = parse_if_string(record.get("weights"), '"weights"')
    if given is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        weights = np.asarray(given, np.float64)
        if weights.shape == (length,) and (abs(weights) < LARGEST_WEIGHT).all():
            return weights.astype(np.float32)
    problem = f'"weights" must have a finite number for each of the {length} tokens'
    raise BadRecord("bad_field", problem + unused_hint("weights"))


def _sample_numbers(record: dict[str, Any], length: int) -> np.ndarray:
    """Return a number for each token, which grows where a new sample starts."""
    if _has(record, "seq_lengths"):
        lengths = _numbers(record, "seq_lengths")
        if (lengths < 0).any() or sum(lengths.tolist()) != length:
            raise BadRecord("bad_field", f'"seq_lengths" must add up to the {length} tokens')
        return np.repeat(np.arange(len(lengths)), lengths)
    if _has(record, "position_ids"):
        return _count_starts(np.diff(_numbers(record, "position_ids", length)) <= 0, length)
    return np.zeros(length, np.int64)


def _has(record: dict[str, Any], key: str) -> bool:
    return parse_if_string(record.get(key), f'"{key}"') is not None


def _count_starts(is_start: np.ndarray, length: int) -> np.ndarray:
    """Count the starts up to each token. `is_start` has an entry for each token but the first."""
    return np.concatenate([[0], np.cumsum(is_start)])[:length]


def _numbers(record: dict[str, Any], key: str, length: int | None = None) -> np.ndarray:
    """Read the field `key` as whole numbers `[n]`. If `length` is given, `n` must be that."""
    try:
        values = np.asarray(parse_if_string(record[key], f'"{key}"'))
    except ValueError:
        values = np.asarray(None)
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "iub"):
        raise BadRecord("bad_field", f'"{key}" must be a list of whole numbers')
    if length not in (None, len(values)):
        raise BadRecord("bad_field", f'"{key}" has {len(values)} entries for {length} tokens')
    return values.astype(np.int64)
