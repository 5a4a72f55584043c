"""The `pulse` template: an instruction, then a tag, a text and EOS for each turn."""

from collections.abc import Sequence
from importlib.resources import files

import numpy as np

from pulse_train.data.dialogue import Dialogue, Document, Role
from pulse_train.data.templates.encoded import EXCHANGE, TRAINED, Encoded
from pulse_train.data.tokenizer import Ids, Tokenizer
from pulse_train.errors import UserError

INSTRUCTION_TAG = "Instructions: "
TAGS = {
    Role.USER: "User: ",
    Role.HELPER: "Helper: ",
    Role.RECORD: "Record: ",
    Role.COMMAND: "Command: ",
    Role.TERMINAL: "Terminal: ",
}


class PulseTemplate:
    name = "pulse"

    def __init__(self, tokenizer: Tokenizer, add_bos: bool = False) -> None:
        self._tokenizer = tokenizer
        self._eos = tokenizer.marker(tokenizer.eos_id)
        self._bos = []
        if add_bos:
            if tokenizer.bos_id is None:
                raise UserError("--add-bos: this tokenizer has no BOS token. Leave the flag out.")
            self._bos = [tokenizer.bos_id]
        self.stop_ids = [tokenizer.eos_id]
        self.special_ids = sorted({*self._bos, tokenizer.eos_id})
        self.fingerprint = f"pulse 1 {add_bos} {tokenizer.fingerprint}"
        body = files(__package__).joinpath("pulse.jinja").read_text()
        self.jinja = "{{- bos_token -}}\n" * add_bos + body

    def encode(self, records: Sequence[Dialogue | Document]) -> list[Encoded]:
        texts = [self._texts(record) for record in records]
        distinct = list(dict.fromkeys(text for parts in texts for text in parts))
        ids = dict(zip(distinct, self._tokenizer.encode(distinct), strict=True))
        spelt = {text: self._tokenizer.count_spelt(text) for text in distinct}
        encoded = []
        for record, parts in zip(records, texts, strict=True):
            pieces = [ids[text] for text in parts]
            if isinstance(record, Dialogue):
                sample = self._dialogue(record, *pieces)
            else:
                sample = self._document(record, pieces)
            sample.spelt_specials = sum(spelt[text] for text in parts)
            encoded.append(sample)
        return encoded

    def _texts(self, record: Dialogue | Document) -> list[str]:
        if isinstance(record, Document):
            return record.parts
        bos = "".join(map(self._tokenizer.marker, self._bos))
        turns = "".join(TAGS[turn.role] + turn.text + self._eos for turn in record.turns)
        # The turns are encoded behind an EOS, as they stand in the whole dialogue.
        return [bos + INSTRUCTION_TAG + record.instruction + self._eos, self._eos + turns]

    def _dialogue(self, dialogue: Dialogue, instruction: Ids, turns: Ids) -> Encoded:
        ids = np.concatenate([instruction, turns[1:]])
        flags = np.zeros(len(ids), np.uint8)
        edges = (np.flatnonzero(turns == self._tokenizer.eos_id) + len(instruction)).tolist()
        answered = False
        for turn, start, stop in zip(dialogue.turns, edges[:-1], edges[1:], strict=True):
            if turn.role.trained:
                flags[start:stop] = TRAINED
            if start == edges[0] or (turn.role is Role.USER and answered):
                flags[start] |= EXCHANGE
                answered = False
            answered |= turn.role.trained
        return Encoded(ids, flags)

    def _document(self, document: Document, parts: list[Ids]) -> Encoded:
        start = self._bos or (self._tokenizer.usual_start if document.usual_bos else [])
        ids = np.concatenate([np.array(start, np.int64), *parts, [self._tokenizer.eos_id]])
        return Encoded(ids, np.full(len(ids), TRAINED if any(document.parts) else 0, np.uint8))
