"""Reporting to TensorBoard."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from pulse_train.checkpoint.progress import Progress
from pulse_train.config.resolved import ResolvedConfig
from pulse_train.errors import UserError
from pulse_train.printing import visible
from pulse_train.reporting.samples_log import SampleReply
from pulse_train.run.directory import RunDirectory


class TensorBoard:
    """The tracker that writes TensorBoard's event files."""

    def __init__(self, config: ResolvedConfig, directory: RunDirectory, progress: Progress) -> None:
        folder = Path(config.reports.tensorboard_dir or directory.path / "tensorboard").expanduser()
        # TensorBoard hides old events from this step on. Step 0 holds the first validation.
        is_resumed = progress.iteration > 0 or progress.validated == 0
        purge_step = progress.iteration + 1 if is_resumed else 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._writer = SummaryWriter(str(folder), purge_step=purge_step)
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder}: {error.strerror}. Name another --tensorboard-dir."
            ) from None

    def log(self, series: str, iteration: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{series}/{name}", value, iteration)
        # Flush now: once a checkpoint holds this step, no restart will log it again.
        self._writer.flush()

    def log_replies(self, iteration: int, replies: list[SampleReply]) -> None:
        for number, reply in enumerate(replies, 1):
            # TensorBoard reads Markdown. Unlike a fence, no text can end an indented block.
            block = "    " + visible(reply.as_text()).replace("\n", "\n    ")
            self._writer.add_text(f"samples/{number}", block, iteration)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()
