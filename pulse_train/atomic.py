"""Files and folders that appear whole or not at all: written under another name, then renamed."""

import os
import secrets
import sys
from pathlib import Path

from pulse_train.printing import show


def write_atomically(path: Path, content: bytes, durable: bool = False) -> None:
    """Replace `path` with `content` in one step. If several processes do so, the last one wins."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_bytes(content)
        publish(draft, path, durable)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, final: Path, durable: bool = True) -> None:
    """Rename a finished file or folder. If `durable`, the result also survives a power cut."""
    if durable:
        _sync(draft)
    draft.replace(final)
    if durable:
        _sync(final.parent)


def keep_as_orig(path: Path, folder: Path) -> None:
    """Move a user's file out of our way, to a free name in `folder`, and tell the user."""
    kept = folder / f"{path.name}.orig"
    number = 0
    while os.path.lexists(kept):
        number += 1
        kept = folder / f"{path.name}.orig{number}"
    path.rename(kept)
    show(f"The earlier {path.name} is kept as {kept}", file=sys.stderr)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
