"""Tokenizing a file once: stores are kept under a key of content, tokenizer and template."""

import hashlib
import os
from itertools import islice
from pathlib import Path

from filelock import FileLock

from pulse_train.config.data import DataOptions
from pulse_train.data.containers import read_records
from pulse_train.data.dialogue import BadRecord
from pulse_train.data.shapes import interpret
from pulse_train.data.store import VERSION, SetAside, StoreWriter, TokenStore
from pulse_train.data.templates.encoded import Template
from pulse_train.errors import UserError

_BATCH = 512


def tokenize_file(
    path: Path, template: Template, vocabulary_size: int, options: DataOptions
) -> TokenStore:
    """The store of `path`, from the cache or made now. Its folder's name is its key."""
    try:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the data paths.") from None
    key = hashlib.sha256(f"{VERSION} {content} {template.fingerprint}".encode()).hexdigest()[:32]
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pulse-train")
    root = Path(options.data_cache_path or os.environ.get("PULSE_TRAIN_CACHE") or default)
    root = root.expanduser()
    folder = root / key
    try:
        if not (folder / "store.json").exists():
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / f"{key}.lock"):
                if not (folder / "store.json").exists():
                    with StoreWriter(folder, vocabulary_size) as writer:
                        _fill(writer, path, template, options)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {root}: {error.strerror}. "
            "Name another folder with --data-cache-path."
        ) from None
    store = TokenStore(folder)
    for record in store.set_aside():
        _refuse_fault(path, record, options)
    return store


def _fill(writer: StoreWriter, path: Path, template: Template, options: DataOptions) -> None:
    records = read_records(path)
    while batch := list(islice(records, _BATCH)):
        good = {}
        for line, record in batch:
            try:
                good[line] = interpret(record)
            except BadRecord as error:
                fault = SetAside(line, error.reason, str(error))
                _refuse_fault(path, fault, options)
                writer.set_aside(fault)
        for line, encoded in zip(good, template.encode(list(good.values())), strict=True):
            writer.add(line, encoded)


def _refuse_fault(path: Path, record: SetAside, options: DataOptions) -> None:
    if record.reason != "no_labels" and not options.skip_bad_records:
        raise UserError(
            f"{path}:{record.line}: {record.message}. "
            "Fix the record, or set such records aside with --skip-bad-records."
        )
