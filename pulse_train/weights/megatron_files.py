"""Finding the files of a Megatron-DeepSpeed checkpoint, and reading them without running code.

With the pipeline engine, each layer has one file for each tensor-parallel rank, and the
`mp_rank_NN` files hold only the arguments. Without it, those files hold the weights too.
"""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from pulse_train.errors import UserError

_LAYER_FILE = re.compile(r"layer_(\d+)-model_(\d+)-model_states\.pt")
_RANK_FILE = re.compile(r"mp_rank_(\d+)_model_states\.pt")
_OF_DEEPSPEED, _OF_MEGATRON = "*_model_states.pt", "mp_rank_*/model_optim_rng.pt"


def is_megatron(path: Path) -> bool:
    """Whether `path` is one checkpoint of Megatron's in any format, or the folder of all."""
    patterns = (_OF_DEEPSPEED, "layer_*-model_states.pt", _OF_MEGATRON)
    return any(any(path.glob(above + pattern)) for above in ("", "*/") for pattern in patterns)


def step_folder(path: Path) -> Path:
    """The folder of one step: `path` itself, or the one that its file `latest` names."""
    latest = path / "latest"
    if latest.is_file():
        path /= latest.read_text(errors="replace").strip()
        if not path.is_dir():
            raise UserError(f"{latest} names {path}, which is missing. Give another step's folder.")
    names = [file.name for file in path.iterdir()]
    if any(_LAYER_FILE.fullmatch(name) or _RANK_FILE.fullmatch(name) for name in names):
        return path
    inner = max(path.glob("*/*model_states.pt"), default=None)
    if inner:
        raise UserError(f"{path} has no file `latest`. Give one step, such as {inner.parent}.")
    under_zero_3 = any(name.startswith("zero_pp_rank") for name in names)
    raise UserError(
        f"{path} was saved {'under ZeRO 3' if under_zero_3 else 'without --deepspeed'}, and "
        "pulse-train cannot read that format. Convert it to a Hugging Face folder for --model."
    )


def rank_files(folder: Path) -> list[Path]:
    """The `mp_rank_NN` files, by their numbers."""
    matches = filter(None, (_RANK_FILE.fullmatch(file.name) for file in folder.iterdir()))
    return [folder / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def weight_files(folder: Path, least_ranks: int) -> dict[int | None, list[Path]]:
    """For each layer of the pipeline, the files of its ranks. The key None is for a whole model."""
    matches = list(filter(None, (_LAYER_FILE.fullmatch(file.name) for file in folder.iterdir())))
    if not matches:
        ranks = range(max(len(rank_files(folder)), least_ranks))
        return {None: [folder / f"mp_rank_{rank:02d}_model_states.pt" for rank in ranks]}
    ranks = range(max(least_ranks, *(int(match[2]) + 1 for match in matches)))
    return {
        layer: [folder / f"layer_{layer:02d}-model_{rank:02d}-model_states.pt" for rank in ranks]
        for layer in sorted({int(match[1]) for match in matches})
    }


class _Inert:
    """Stands in for every class and function in a pickle that torch does not know to be safe."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def load_state(file: Path) -> dict[str, Any]:
    """Map the file into memory. A tensor's values are read from the disk when they are used."""
    try:
        # Megatron pickles its arguments, enums and NumPy's random state beside the tensors.
        with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(file)]):
            state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{file} is damaged, or holds objects that are not safe to load. Copy it again, or "
            "save it anew with only its tensors."
        ) from None
    except (OSError, RuntimeError, ValueError, EOFError, LookupError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise UserError(f"{file} is missing or damaged ({cause}). Copy it again.") from None
    if not isinstance(state, dict):
        raise UserError(f"{file} is not a file of Megatron-DeepSpeed: it holds no dictionary.")
    return state


def arguments_in(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of the pickled `args`. Those that are None are left out."""
    # This is a real `Namespace` once megatron-core has told torch that the class is safe.
    attributes = getattr(state.get("args"), "__dict__", {})
    return {name: value for name, value in attributes.items() if value is not None}


def tensors_in(file: Path) -> dict[str, Tensor]:
    """The model's tensors. The keys of nested dictionaries are joined with dots."""
    state = load_state(file)
    return dict(_flatten(state.get("module") if _RANK_FILE.fullmatch(file.name) else state, ""))


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name.removeprefix("."), value.detach()
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(inner, f"{name}.{key}")
