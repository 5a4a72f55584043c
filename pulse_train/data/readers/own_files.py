"""Recognizes what pulse-train has written, so that it is not read as part of a data folder."""

import re
from contextlib import suppress
from pathlib import Path

#: What a run writes into its `--save`, and the copies that it keeps of replaced files.
_RUN_ENTRY = re.compile(
    r"((run|data|deepspeed\.resolved)\.json|(metrics|eval|samples|set_aside)\.jsonl|config\.yaml"
    r"|progress\.svg|checkpoints|reference|tensorboard|wandb|model)"
    r"(\.(orig|damaged)\d*)?"
)
#: How a run's `data.json` and `run.json` begin.
_RUN_JSON = re.compile(rb'{\s*"version": \d+,\s*("template": |"id": "[0-9a-f]{16}")')
#: One file's tokens in the cache, under its key, the release and the format's version.
_TOKEN_STORE = re.compile(r"[0-9a-f]{32}(-[\w.+-]+)?")
#: How the configs of `init` and `convert-config`, and the page of `data inspect`, begin.
_CONFIG_OR_PAGE = re.compile(
    rb"# Written by `pulse-train init`|# Converted from .* by pulse-train "
    rb"|\s*<!doctype html>(?s:.*)<title>Training data for "
)


def is_own(path: Path) -> bool:
    """Whether `path` is a file or folder that one of our commands has written."""
    if _RUN_ENTRY.fullmatch(path.name) and _is_run(path.parent):
        return True
    if path.is_dir():
        return _is_token_store(path) or _is_model(path)
    if path.suffix in (".yaml", ".yml", ".html", ".htm"):
        return _begins(path, _CONFIG_OR_PAGE)
    return path.name.startswith("events.out.tfevents.")


def _is_run(folder: Path) -> bool:
    """Whether `folder` is a run directory. One of three files is enough, as two may be missing."""
    return (folder / "deepspeed.resolved.json").exists() or any(
        _begins(folder / name, _RUN_JSON) for name in ("data.json", "run.json")
    )


def _begins(path: Path, beginning: re.Pattern[bytes]) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(beginning.match(file.read(1024)))
    return False


def _is_token_store(folder: Path) -> bool:
    return bool(_TOKEN_STORE.fullmatch(folder.name)) and (
        (folder / "store.json").exists() or folder.with_name(f".{folder.name}.lock").exists()
    )


def _is_model(folder: Path) -> bool:
    configs = ("config.json", "adapter_config.json")
    return any((folder / name).exists() for name in configs) and any(folder.glob("*.safetensors"))
