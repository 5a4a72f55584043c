"""The prompts of a set that has been loaded for its loss, so that both cover the same records."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import chain

from pulse_train.data.dataset.corpus import Corpus
from pulse_train.data.dataset.selection import SourceSelection, StoreSelection
from pulse_train.data.prompts.prompt import Prompt
from pulse_train.data.prompts.reading import PromptReader
from pulse_train.data.readers.sources import AllSources
from pulse_train.errors import UserError


def prompts_of(corpus: Corpus, sources: AllSources, reader: PromptReader) -> Iterator[Prompt]:
    """Read the records of `corpus` again, with those that have no reply and so no sample."""
    every = chain(sources.training, *sources.validation.values(), *sources.test.values())
    files = {file.name: file for source in every for file in source.files}
    for selection in corpus.selections:
        for part in selection.parts:
            if part.file not in files:
                raise UserError(
                    f"--reward: {selection.source.name} is prepared data, which has tokens but "
                    "not the records that prompts are made of. Give the files themselves."
                )
            yield from reader.read(files[part.file], only=_records_of(selection, part))


@dataclass(frozen=True)
class _Records:
    """Record numbers in a file: the `chosen`, and all below `limit` that have no sample."""

    chosen: set[int]
    with_samples: set[int]
    limit: int

    def __contains__(self, number: object) -> bool:
        if number in self.with_samples:
            return number in self.chosen
        return number in range(self.limit)


def _records_of(selection: SourceSelection, part: StoreSelection) -> Container[int]:
    records = part.store.index["record"]
    chosen, with_samples = set(records[part.chosen].tolist()), set(records.tolist())
    return _Records(chosen, with_samples, limit=selection.set_aside_below - part.offset)
