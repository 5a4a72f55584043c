"""Packing for scripts that bring their own data loader."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from pulse_train.config.data import DataOptions
from pulse_train.data.dataset.overlong import bos_places, cut
from pulse_train.data.dataset.packing import best_fit
from pulse_train.data.formats.conversation import (
    NO_LABELS,
    NOT_ERRORS,
    BadRecord,
    Notes,
    Preference,
    has_weights,
)
from pulse_train.data.formats.detection import RecordParser
from pulse_train.data.formats.pre_encoded import IGNORED
from pulse_train.data.templates.base import TRAINED, EncodedSample
from pulse_train.data.templates.pulse import PulseTemplate
from pulse_train.data.tokenization.tokenizer import Tokenizer
from pulse_train.errors import UserError

_log = logging.getLogger(__name__)


def packing_map(
    tokenizer: Any,
    seq_length: int,
    *,
    overlong: Literal["auto", "split", "truncate", "drop"] = "auto",
    add_bos: bool = False,
    skip_bad_records: bool = False,
) -> "PackingMap":
    """A function for `dataset.map(..., batched=True, remove_columns=dataset.column_names)`.

    It takes records such as `{instruction, digs}` and a transformers `tokenizer`, applies the
    `pulse` template, and packs each batch into rows of at most `seq_length + 1` tokens:

    - `input_ids`: the samples, back to back, without padding.
    - `labels`: the same, unshifted, and -100 where not trained, as at each sample's first token.
    - `position_ids`: they start at 0 with each sample.

    A faulty record raises `UserError`, unless `skip_bad_records`. Whatever is left out is logged
    as a warning, and added up in the function's `counts`.
    """
    options = DataOptions(
        seq_length=seq_length, overlong=overlong, add_bos=add_bos, skip_bad_records=skip_bad_records
    )
    return PackingMap(tokenizer, (options.seq_length or 0) + 1, options)


class PackingMap:
    """The function that `packing_map` returns: it turns a batch of records into packed rows."""

    def __init__(self, pretrained: Any, limit: int, options: DataOptions) -> None:
        self._arguments = pretrained, limit, options
        self._limit, self._options = limit, options
        tokenizer = Tokenizer(pretrained)
        self._parser = RecordParser(options, tokenizer)
        self._template = PulseTemplate(tokenizer, add_bos=options.add_bos)
        #: For `tokenizer.chat_template`: it renders messages as this function tokenizes them.
        self.chat_template = self._template.jinja
        #: In this process: `records`, `accepted`, `samples`, and each reason for a loss.
        self.counts: Counter[str] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        # datasets pickles the function for its workers, and for its cache key.
        return PackingMap, self._arguments

    def __call__(self, batch: Mapping[str, Sequence[Any]]) -> dict[str, list[list[int]]]:
        columns = {key: batch[key] for key in batch}
        records = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        lost, contents = Notes(), {}
        for number, record in enumerate(records, self.counts["records"] + 1):
            try:
                content = self._parser.parse(record)[1]
                assert not isinstance(content, Preference), "the objective is sft"
                if has_weights(content):
                    raise BadRecord("bad_field", "a weight must be 0 or 1, as rows have no others")
                contents[number] = content
            except BadRecord as error:
                self._set_aside(number, error, lost)
        pieces, accepted = [], 0
        encoded = self._template.encode(list(contents.values()), lost)
        for number, samples in zip(contents, encoded, strict=True):
            if isinstance(samples, BadRecord):
                self._set_aside(number, samples, lost)
                continue
            own = [piece for sample in samples for piece in self._pieces(sample, lost)]
            if not samples:
                lost[NO_LABELS] += 1
            pieces += own
            accepted += bool(own)
        self.counts.update(lost, records=len(records), accepted=accepted, samples=len(pieces))
        losses = ", ".join(f"{reason}: {count}" for reason, count in lost.items() if count > 0)
        if losses:
            _log.warning("packing_map, in a batch of %d records: %s", len(records), losses)
        return self._rows(pieces)

    def _set_aside(self, number: int, error: BadRecord, lost: Notes) -> None:
        if not (self._options.skip_bad_records or error.reason in NOT_ERRORS):
            raise UserError(
                f"Record {number}: {error}. Fix it, or pass skip_bad_records=True."
            ) from None
        lost[error.reason] += 1

    def _pieces(self, sample: EncodedSample, lost: Notes) -> list[tuple[list[int], list[int]]]:
        """Fit one sample to the length. Return the ids and the labels of each of its pieces."""
        flags = np.frombuffer(sample.flags, np.uint8)
        labels = np.where(flags & TRAINED, sample.ids, IGNORED)
        total = int(np.count_nonzero(flags[1:] & TRAINED))
        if not total:
            lost[NO_LABELS] += 1
            return []
        bos = bos_places(sample.ids, next(iter(self._template.usual_start), None))
        kept, without_labels = cut(flags, self._limit, self._options.overlong, bos)
        lost.update(
            overlong=int(not kept),
            labels_cut=total - sum(piece.labels for piece in kept),
            pieces_without_labels=without_labels if kept else 0,
        )
        pieces = []
        for head_start, head_stop, start, stop, adds_bos, _ in kept:
            head = sample.ids[:adds_bos].tolist() + sample.ids[head_start:head_stop].tolist()
            targets = [IGNORED] * len(head) + labels[start:stop].tolist()
            targets[adds_bos] = IGNORED
            pieces.append((head + sample.ids[start:stop].tolist(), targets))
        return pieces

    def _rows(self, pieces: list[tuple[list[int], list[int]]]) -> dict[str, list[list[int]]]:
        packs = best_fit(np.array([len(ids) for ids, _ in pieces], np.int64), self._limit)
        # Rows come in the order of their first samples, and not longest first.
        rows: dict[int, tuple[list[int], list[int], list[int]]] = {}
        for pack, (ids, labels) in zip(packs.tolist(), pieces, strict=True):
            row = rows.setdefault(pack, ([], [], []))
            for column, values in zip(row, (ids, labels, range(len(ids))), strict=True):
                column.extend(values)
        names = ("input_ids", "labels", "position_ids")
        return {name: [row[at] for row in rows.values()] for at, name in enumerate(names)}
