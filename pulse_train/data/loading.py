"""From the data options to corpora: the one door through which a run gets its data."""

import json
from dataclasses import dataclass
from pathlib import Path

from pulse_train.config.data import DataOptions
from pulse_train.data.account import account, describe, set_aside
from pulse_train.data.cache import tokenize_file
from pulse_train.data.corpus import Corpus, Part
from pulse_train.data.overlong import fit
from pulse_train.data.templates.encoded import Template
from pulse_train.data.templates.pulse import PulseTemplate
from pulse_train.data.tokenizer import Tokenizer
from pulse_train.errors import UserError


@dataclass
class Data:
    template: Template
    train: Corpus
    #: Scored before, during and after training.
    valid: dict[str, Corpus]
    #: Scored at the end.
    test: dict[str, Corpus]

    def corpora(self) -> dict[str, Corpus]:
        return {"train": self.train, **self.valid, **self.test}

    def describe(self) -> list[str]:
        """The lines that a run opens with."""
        lines = [f"template: {self.template.name}"]
        for name, corpus in self.corpora().items():
            lines += describe(name, corpus)
        return lines

    def write_account(self, folder: Path) -> None:
        """Write `data.json` and `set_aside.jsonl`."""
        sets = {name: account(corpus) for name, corpus in self.corpora().items()}
        (folder / "data.json").write_text(json.dumps({"version": 1, "sets": sets}, indent=2))
        with (folder / "set_aside.jsonl").open("w") as file:
            for name, corpus in self.corpora().items():
                file.writelines(json.dumps({"set": name, **r}) + "\n" for r in set_aside(corpus))


def load_data(options: DataOptions, tokenizer: Tokenizer, seq_length: int) -> Data:
    """Read, tokenize and fit the data. Any number of processes may do so at once."""
    if not options.data_path:
        raise UserError("--data-path is required: the data files.")
    template = PulseTemplate(tokenizer, options.add_bos)

    def corpus(paths: list[str]) -> Corpus:
        parts = []
        for path in paths:
            store = tokenize_file(Path(path).expanduser(), template, tokenizer.size, options)
            parts.append(Part(path, store, fit(store, seq_length + 1, options.overlong)))
        loaded = Corpus(parts)
        if not len(loaded):
            raise UserError(
                "Nothing to train on. A dialogue needs a turn that the model speaks, within "
                "--seq-length.\n" + "\n".join(describe(", ".join(paths), loaded))
            )
        return loaded

    groups: dict[str, list[str]] = {}
    for entry in options.valid_data_path:
        name, named, path = entry.partition("=")
        if not named or Path(entry).exists():
            name, path = "validation", entry
        groups.setdefault(name, []).append(path)
    train = corpus(options.data_path)
    return Data(template, train, {name: corpus(paths) for name, paths in groups.items()}, {})
