"""The public `train` and `evaluate`. They start any ranks, and import torch only in a rank."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from pulse_train.config.output import require_save
from pulse_train.config.runs import EvalConfig, TrainConfig
from pulse_train.data.readers.in_memory import GivenData, given_data
from pulse_train.errors import TrainingError, UserError
from pulse_train.launch.environment import command_process, starts_ranks
from pulse_train.launch.openmp import limit_spinning
from pulse_train.launch.relay import ask_parent, parent_answers
from pulse_train.launch.signals import StopMonitor
from pulse_train.launch.spawn import received_arguments, run_command, send_result
from pulse_train.replies import LossFunction
from pulse_train.results import Score, TrainResult
from pulse_train.trainer.arguments import Config, checked_config
from pulse_train.training.callbacks import Callback, Callbacks, RemoteCallbacks


def train(
    config: TrainConfig | str | PathLike[str],
    *,
    train_data: Any = None,
    valid_data: Any = None,
    callbacks: Iterable[Callback] | None = None,
    loss: LossFunction | None = None,
) -> TrainResult:
    """Do what `pulse-train train` does: start or resume the run in `config.save`.

    `config` may also be the path of a YAML file, as for `--config`.

    Raises `UserError` for a mistake in the config, data or model, and `TrainingError` if the run
    cannot go on. Under a launcher, call it on every rank.

    `train_data` and `valid_data` each take a `datasets.Dataset`, a list of dicts or a DataFrame.
    `valid_data` also takes a dict of those, by name.

    Each of `callbacks` gets every entry of the result's `history` as it comes about. If one returns
    True, the run finishes there. If one raises, the run is saved first.

    `loss` replaces the objective's loss. It takes an example's `Reply`, or a pair's two.
    """
    config = _checked(TrainConfig, config, "train_data", train_data, loss)
    require_save(config)
    listeners = RemoteCallbacks(ask_parent) if parent_answers() else Callbacks(callbacks or ())
    limit_spinning()
    with given_data("train_data", train_data, valid_data) as given:
        if config.nproc and starts_ranks(config.nproc):
            result = _train_on_new_ranks(config, config.nproc, loss, given, listeners)
        else:
            monitor = StopMonitor(config.exit_duration_in_mins)
            with monitor.before_training():
                from pulse_train.training.train import train_as_rank

                received = received_arguments()
                loss, given = received or (loss, given)
                result = train_as_rank(config, monitor, loss, given, listeners)
            if received:
                send_result(result)
                return result  # The process that has started this rank raises a callback's error.
    listeners.raise_failure()
    return result


def evaluate(
    config: EvalConfig | str | PathLike[str], *, data: Any = None, loss: LossFunction | None = None
) -> list[Score]:
    """Score `data` or `config.data_path`, under the name `data`, and then each validation set."""
    config = _checked(EvalConfig, config, "data", data, loss)
    limit_spinning()
    with given_data("data", data) as given:
        if config.nproc and starts_ranks(config.nproc):
            return run_command("eval", config, config.nproc, (loss, given))
        from pulse_train.evaluation.evaluate import evaluate_as_rank

        loss, given = received_arguments() or (loss, given)
        scores = evaluate_as_rank(config, loss, given)
    send_result(scores)
    return scores


def _checked(
    kind: type[Config], config: Any, argument: str, data: Any, loss: LossFunction | None
) -> Config:
    config = checked_config(kind, config)
    if loss is not None:
        config.refuse_loss_settings()
    if data is not None and (config.data_path or config.train_datasets):
        key = "data_path" if config.data_path else "train_datasets"
        raise UserError(f"Give either {argument} or the config's {key}, not both.")
    return config


def _train_on_new_ranks(
    config: TrainConfig,
    nproc: int,
    loss: LossFunction | None,
    given: GivenData,
    callbacks: Callbacks,
) -> TrainResult:
    answer = callbacks.notify if callbacks.functions else None
    try:
        return run_command("train", config, nproc, (loss, given), answer)
    except TrainingError as error:
        from pulse_train.run.directory import record_failure

        # If a rank was killed, none may have had the time to record that.
        record_failure(Path(str(config.save)).expanduser(), str(error), command_process())
        raise
