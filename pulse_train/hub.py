"""Finding the files of a model or tokenizer, in a folder or on the Hugging Face hub."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from pulse_train.errors import UserError

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken"]


def locate(name: str, flag: str, patterns: list[str] = SMALL_FILES) -> Path:
    """The folder `name`, or the hub repository's files that match `patterns`, downloaded."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{flag} {name} is a file. Give the folder that holds it.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"{flag} {name}: no such folder.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    # Only a download of weights, and only on a terminal, is worth a progress bar.
    quiet = patterns is SMALL_FILES or not sys.stderr.isatty()
    try:
        if quiet:
            disable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's client has no common base for its failures.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{flag} {name} is not a folder, and the Hugging Face hub did not give it ({cause}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from None
    finally:
        if quiet:
            enable_progress_bars()


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of the JSON files that describe a model."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content
