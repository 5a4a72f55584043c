"""Finds the Arrow files of a `datasets` data set, from the hub or from `save_to_disk`."""

import re
from pathlib import Path
from typing import Any

from pulse_train.errors import UserError

#: A split, or slices of splits as `datasets` writes them: `train[:100]+test[-5%:]`.
_SPLIT = r"\w[\w.+:%()\[\]-]*"
_NAME = re.compile(rf"(?P<name>[^:@]+)(:(?P<config>[^:@]+))?(@(?P<split>{_SPLIT}))?")
_FILE_SUFFIX = re.compile(r"\.(jsonl?|gz|zst|bz2|xz|parquet|arrow|[ct]sv|txt|bin|idx)$", re.I)
_SPLIT_ALIASES = {"validation": ("validation", "valid", "dev", "val", "eval", "test")}


def is_hub_name(path: str) -> bool:
    """Whether `path`, which is not a file, has the form `[hf:]OWNER/NAME[:CONFIG][@SPLIT]`."""
    if path.startswith("hf:"):
        return True
    match = re.fullmatch(rf"(\w[\w.-]*)/\w[\w.-]*(:[\w.-]+)?(@{_SPLIT})?", path)
    return bool(match and not Path(match[1]).exists() and not _FILE_SUFFIX.search(path))


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote `folder`."""
    return (folder / "dataset_dict.json").exists() or (
        (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    )


def hub_files(path: str, split: str) -> list[tuple[str, Path]]:
    """Download a data set. Return each of its Arrow files, with its name for messages."""
    import datasets

    match = _NAME.fullmatch(path.removeprefix("hf:"))
    if not match:
        raise UserError(f"{path}: write a hub data set as hf:OWNER/NAME[:CONFIG][@SPLIT].")
    try:
        loaded = datasets.load_dataset(match["name"], match["config"], split=match["split"])
        if "[" in (match["split"] or "") and len(loaded):
            # A slice still points at the files of the whole split. This gives it one of its own.
            loaded = loaded.with_format("arrow").flatten_indices()
    except Exception as error:  # The library has no common base class for its errors.
        cause = " ".join(str(error).split())[:300]
        if "is a gated dataset" in cause:
            raise UserError(
                f"{path}: {cause} With access, log in with `hf auth login` or set HF_TOKEN."
            ) from None
        if "corresponds to no data" in cause:
            raise UserError(f"{path} is empty: the slice has no rows. Widen it.") from None
        raise UserError(
            f"{path} is not a file, and the Hugging Face hub did not give it ({cause}). Check the "
            "path, or the name and the network. The form is OWNER/NAME[:CONFIG][@SPLIT]."
        ) from None
    return _files(path, loaded, split, f"{path}@SPLIT")


def saved_files(path: str, split: str) -> list[tuple[str, Path]]:
    import datasets

    try:
        loaded = datasets.load_from_disk(str(Path(path).expanduser()), keep_in_memory=False)
    except Exception as error:
        raise UserError(f"{path} is damaged ({error}). Save the data set again.") from None
    return _files(path, loaded, split, f"{path}/SPLIT")


def _files(path: str, loaded: Any, split: str, form: str) -> list[tuple[str, Path]]:
    """The files of `split`. `form` shows the user how to name another split, as in `a/b@SPLIT`."""
    if isinstance(loaded, dict):
        known = [name for name in _SPLIT_ALIASES.get(split, (split,)) if name in loaded]
        if not known:
            raise UserError(
                f"{path} has no {split} split, only {', '.join(loaded)}. Name one: {form}."
            )
        loaded, path = loaded[known[0]], form.removesuffix("SPLIT") + known[0]
    files = [Path(entry["filename"]) for entry in loaded.cache_files]
    if not (files and len(loaded)):
        raise UserError(f"{path} is empty: it holds no records. Leave it out.")
    return [(path if len(files) == 1 else f"{path}/{file.name}", file) for file in files]
