"""Reads `--sample-prompts`, and writes each prompt in the run's template."""

from pathlib import Path
from typing import Any, NamedTuple

from pulse_train.config.data import RecordOptions
from pulse_train.config.resolved import ResolvedData
from pulse_train.data.dataset.loading import Datasets
from pulse_train.data.formats.conversation import (
    MODEL_ROLES,
    BadRecord,
    Conversation,
    Document,
    Role,
    Turn,
)
from pulse_train.data.formats.detection import RecordParser
from pulse_train.data.formats.extra_fields import PRE_ENCODED, TEXT
from pulse_train.data.formats.kto_labels import KTO_FIELDS
from pulse_train.data.readers.file_reader import FileReader
from pulse_train.data.readers.files import DataFile
from pulse_train.data.readers.json_text import parse
from pulse_train.distributed.world import World
from pulse_train.errors import UserError

#: Each new token costs a forward pass over all prompts, so a whole data set would stall the run.
MAX_PROMPTS = 100
#: The field of a question, and the field of its answer, which a prompt need not have.
_ANSWERS = {"prompt": "completion", "context": "target", "instruction": "output", "input": "output"}


class Prompt(NamedTuple):
    line: int
    #: Its last turn, to show beside the reply.
    text: str
    ids: list[int]


def read_prompts(
    file: str | None, config: ResolvedData, data: Datasets, world: World
) -> list[Prompt]:
    """Rank 0 reads the `file` of `--sample-prompts`, and all ranks get its prompts."""
    if file is None:
        return []
    with world.together():
        try:
            prompts = _read(file, config, data) if world.rank == 0 else []
        except UserError as error:
            raise UserError(f"--sample-prompts: {error}") from None
    return world.broadcast(prompts)


def _read(name: str, config: ResolvedData, data: Datasets) -> list[Prompt]:
    path, template = Path(name).expanduser(), data.template
    if not path.is_file():
        raise UserError(f"{name} is no file. Write one with a prompt on each line.")
    options = RecordOptions(
        field=config.field,
        speaker=config.speaker,
        max_context_length=config.max_context_length,
        parse_special_tokens=template.settings.parse_special_tokens,
        data_encoding=config.data_encoding,
        text_unit="line",
    )
    parser = RecordParser(options, template.tokenizer)

    def is_format(columns: list[str]) -> bool:
        asks = not _ANSWERS.keys().isdisjoint(parser.fields.names(tuple(columns)))
        return asks or parser.is_format(columns)

    shapes = {shape for held in data.train.stores for shape in held.part.store.meta["shapes"]}
    has_dialogues = not shapes <= {TEXT, PRE_ENCODED}
    reader, prompts = FileReader(DataFile(name, path), options, is_format), list[Prompt]()
    for line, value, _ in reader:
        if len(prompts) == MAX_PROMPTS:
            raise UserError(f"{name} has more than {MAX_PROMPTS} prompts. Keep a few of them.")
        try:
            content = _content(value, parser)
            if isinstance(content, Conversation):
                text = content.turns[-1].text
            else:
                text = "".join(content.parts)
                if has_dialogues and "files read as plain text" in reader.notes:
                    content = Conversation(None, [Turn(Role.USER, text, False)])
            ids = template.prompt(content)
        except BadRecord as error:
            raise UserError(f"{name}:{line}: {error}.") from None
        if not text.strip() or not ids:
            raise UserError(f"{name}:{line}: the prompt is empty. Fill it in, or delete it.")
        if len(ids) > config.seq_length:
            raise UserError(
                f"{name}:{line}: the prompt has {len(ids)} tokens, and --seq-length is "
                f"{config.seq_length}. Shorten it."
            )
        prompts.append(Prompt(line, text, ids))
    return prompts


def _content(value: Any, parser: RecordParser) -> Conversation | Document:
    """Read a record of any training format, with or without its last reply, which is dropped."""
    record = parse(value) if isinstance(value, str) else value
    if isinstance(record, dict):
        record = _with_an_answer(parser.fields.renamed(record))
    content = parser.parse(value if isinstance(record, str) else record)[1]
    if isinstance(content, Document):
        return Document([content.prompt], content.default_bos) if content.prompt else content
    if not isinstance(content, Conversation):
        raise BadRecord("unknown_shape", 'a prompt is a text or a dialogue, as in {"prompt": "Hi"}')
    while content.turns and content.turns[-1].role in MODEL_ROLES:
        content.turns.pop()
    if not content.turns:
        raise BadRecord("bad_field", "the dialogue has no turn to reply to; add one of the user's")
    return content


def _with_an_answer(record: dict[str, Any]) -> dict[str, Any]:
    """Make a supervised record of a question alone, of a pair, or of a labelled reply."""
    chosen = record.get("chosen")
    record = {k: v for k, v in record.items() if k not in ("chosen", "rejected", *KTO_FIELDS)}
    for question, answer in _ANSWERS.items():
        if record.get(question) is not None:
            return record | {answer: record.get(answer) or ""}
    has_dialogue = record.get("messages") or record.get("conversations")
    return record if has_dialogue or chosen is None else record | {"messages": chosen}
