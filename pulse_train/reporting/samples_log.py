"""The replies to `--sample-prompts`, and their file in the run directory."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pulse_train.run.logs import SAMPLES


class SampleReply(NamedTuple):
    """What the model has answered to one of `--sample-prompts`."""

    #: Where the prompt stands.
    file: str
    line: int
    #: The prompt's last turn.
    prompt: str
    reply: str
    #: Whether the model ended the reply. If not, it was cut off.
    ended: bool

    def as_text(self) -> str:
        """The prompt with `> ` before each line, and then the reply."""
        quoted = "> " + self.prompt.replace("\n", "\n> ")
        return f"{quoted}\n{self.reply}{'' if self.ended else ' [cut off]'}"


def last_sampled(run: Path) -> int | None:
    """The newest step of which the run has replies."""
    with suppress(FileNotFoundError):
        lines = (run / SAMPLES).read_bytes().splitlines()
        if lines:
            return json.loads(lines[-1])["iteration"]
    return None
