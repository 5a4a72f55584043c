"""The interface of a tracker, and the table of trackers that a config can ask for."""

from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, Protocol

from pulse_train.checkpoint.progress import Progress
from pulse_train.config.output import ReportOptions
from pulse_train.config.resolved import ResolvedConfig
from pulse_train.errors import UserError
from pulse_train.reporting.samples_log import SampleReply
from pulse_train.run.directory import RunDirectory


class Tracker(Protocol):
    """Receives a run's numbers and sample replies, on rank 0 only."""

    def log(self, series: str, iteration: int, values: dict[str, float]) -> None:
        """`series` is `train`, `validation`, `validation/NAME` or the same for `test`."""

    def log_replies(self, iteration: int, replies: list[SampleReply]) -> None: ...

    def close(self, failed: bool) -> None: ...


class Service(NamedTuple):
    """A tracker's class, and the option that turns it on without `--report-to`."""

    class_name: str
    implied_by: str


#: Each key also names the module in this folder, the package that it needs, and the pip extra.
SERVICES = {
    "tensorboard": Service("TensorBoard", "tensorboard_dir"),
    "wandb": Service("WeightsAndBiases", "wandb_project"),
}


def chosen_services(options: ReportOptions) -> list[str]:
    """The services that `options` ask for. Refuses one whose package is missing."""
    names = [
        name
        for name, service in SERVICES.items()
        if name in options.report_to or getattr(options, service.implied_by)
    ]
    for name in names:
        if find_spec(name) is None:
            raise UserError(
                f"Reporting to {name} needs that package: pip install 'pulse-train[{name}]'"
            )
    return names


def open_service(
    name: str, config: ResolvedConfig, directory: RunDirectory, progress: Progress
) -> Tracker:
    module = import_module(f"{__package__}.{name}")
    return getattr(module, SERVICES[name].class_name)(config, directory, progress)
