"""Some chat templates write today's date. A run keeps the date on which it began."""

import json
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path

from pulse_train.checkpoint.format import Checkpoint, DamagedCheckpoint
from pulse_train.checkpoint.manager import checkpoints_in
from pulse_train.config.runs import TrainConfig
from pulse_train.distributed.world import World


def template_date(config: TrainConfig, world: World) -> date:
    """Return the date of the run that is resumed, or today's. All ranks get that of rank 0."""
    found = date.today()
    with world.together():
        if world.rank == 0:
            found = _stored_date(config) or found
    return world.gather(found)[0]


def _stored_date(config: TrainConfig) -> date | None:
    for path in filter(None, (config.save, None if config.finetune else config.load)):
        for folder in reversed(checkpoints_in(Path(path).expanduser())):
            with suppress(DamagedCheckpoint):
                stored = Checkpoint(folder).manifest["identity"].get("template_date")
                return date.fromisoformat(stored) if stored else _first_day(folder.parent.parent)
    return None


def _first_day(run: Path) -> date | None:
    """Older checkpoints hold no date, but the run's record has the time of its first start."""
    try:
        first_start = json.loads((run / "run.json").read_text())["starts"][0]
        return datetime.fromisoformat(first_start["time"]).astimezone().date()
    except (OSError, ValueError, LookupError, TypeError):
        return None
