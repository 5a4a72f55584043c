"""The options that say what a run keeps and reports."""

from dataclasses import dataclass
from typing import Literal, get_args

from pulse_train.config.options import Options, option
from pulse_train.errors import UserError

TrackerName = Literal["tensorboard", "wandb"]
TRACKERS = get_args(TrackerName)


@dataclass(kw_only=True)
class CheckpointOptions(Options):
    """saving and resuming"""

    save: str | None = option(
        None, "the output directory of the run; a run resumes from what is in it", "DIR"
    )
    save_interval: int = option(500, "steps between checkpoints; 0: only at a stop", minimum=0)
    save_total_limit: int | None = option(
        None, "keep only this many of the newest checkpoints, and the best", minimum=1
    )
    async_save: bool = option(
        True,
        "async checkpoints: write them while training goes on, from a copy of the state in host "
        "memory",
    )
    load: str | None = option(
        None, "a run directory or checkpoint to resume from, unless --save has its own", "DIR"
    )
    finetune: bool = option(False, "take only the weights of --load, and start at step 0")
    load_optim: bool = option(True, "take the optimizer's state from --load too")
    allow_data_change: bool = option(
        False, "resume although the data, tokenizer, seed or batch size has changed"
    )
    allow_loss_change: bool = option(False, "resume although the Python loss function has changed")
    load_best_model_at_end: bool = option(
        False, "export the checkpoint with the lowest loss on the first validation set"
    )
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "the exported model's dtype (default: one that holds the weights as validated)"
    )
    adapter_only: bool = option(
        False, "export no merged model where peft alone would not rebuild the trained one"
    )


@dataclass(kw_only=True)
class ReportOptions(Options):
    """reporting"""

    log_interval: int = option(1, "steps between log lines", minimum=1)
    log_format: Literal["short", "megatron"] = option(
        "short",
        "the form of the log lines, which take the progress bar's place in redirected output",
    )
    report_to: list[TrackerName] = option(
        [], "trackers to send the metrics to", "tensorboard|wandb"
    )
    run_name: str | None = option(
        None, "the run's name in Weights & Biases", "NAME", aliases=("wandb_exp_name",)
    )
    tensorboard_dir: str | None = option(
        None, "report to TensorBoard, here rather than in the run directory", "DIR"
    )
    wandb_project: str | None = option(None, "report to this Weights & Biases project", "NAME")


def require_save(options: CheckpointOptions) -> None:
    if options.save is None:
        raise UserError("--save is required: the run directory.")
