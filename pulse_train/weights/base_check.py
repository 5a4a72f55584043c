"""Recording which base an adapter was trained on, and refusing to put it on another."""

import shlex
from pathlib import Path
from typing import Any

from pulse_train.errors import UserError
from pulse_train.hub import ModelFolder
from pulse_train.run_record import intact_record, is_run
from pulse_train.weights.adapter_folder import AdapterFolder, base_of


def origin_of(base: ModelFolder) -> dict[str, Any]:
    """The step of `base` if it is a run's export, since more training replaces that."""
    run = _run_of(base.path)
    record = intact_record(run) if run else None
    return {"base_step": record["export"]["iteration"]} if record and "export" in record else {}


def another_base(adapter: AdapterFolder, given: ModelFolder) -> UserError:
    """The refusal of the base `given`, with the place where the right one may be."""
    name, revision = base_of(adapter.folder)
    run = _run_of(Path(name)) if name else None
    step = adapter.note.get("base_step")
    if name is None:
        hint = "The adapter does not name its base."
    elif run and Path(name).resolve() == given.path.resolve():
        folder = run / "checkpoints" / (f"iter_{step:07d}" if isinstance(step, int) else "iter_N")
        hint = (
            f"The run {run} has written another model since. If it still has the checkpoint, "
            f"`pulse-train export {shlex.quote(str(folder))} --output BASE` writes the earlier one."
        )
    elif revision:
        hint = f"Its base was {name}@{revision}."
    else:
        hint = f"Its base was {name}, as that was then."
    return UserError(
        f"{given.name} does not hold the weights that this adapter was trained on. {hint} "
        "Give that base as --model, and the adapter to --adapter or to `export --merge`."
    )


def _run_of(model: Path) -> Path | None:
    """The run directory whose `model/` this is, if it is one."""
    model = model.resolve()
    return model.parent if model.name == "model" and is_run(model.parent) else None
