"""Reading a user's DeepSpeed config. A key that means the same as a flag sets that flag."""

from collections.abc import Iterator
from typing import Any

import hjson

from pulse_train import limits
from pulse_train.config.options import amended, explicit, flag
from pulse_train.config.runs import TrainConfig
from pulse_train.errors import UserError, did_you_mean

#: Keys that say the same as a flag.
_FLAGS = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_clipping": "clip_grad",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
    "zero_optimization.stage": "zero_stage",
    "optimizer.params.lr": "lr",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_min_lr": "lr_warmup_init",
    "scheduler.params.warmup_num_steps": "lr_warmup_iters",
    "scheduler.params.warmup_type": "lr_warmup_style",
    "scheduler.params.total_num_steps": "lr_decay_iters",
}
_SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
#: A scheduler's keys that are shares of --lr, and their flags.
_RATIOS = {"warmup_min_ratio": "lr_warmup_init", "cos_min_ratio": "min_lr"}
_WARMUP_FLAGS = {"lr_warmup_iters", "lr_warmup_fraction", "lr_warmup_samples"}

#: Keys that would change the result or escape the checkpoint, with the values that do not.
_LIMITED: dict[str, tuple[Any, ...]] = {
    "optimizer.type": ("Adam", "AdamW", "adam", "adamw", "FusedAdam"),
    "optimizer.params.adam_w_mode": (True,),
    "optimizer.params.bias_correction": (True,),
    "optimizer.params.amsgrad": (False,),
    "scheduler.type": tuple(_SCHEDULERS),
    "zero_optimization.offload_optimizer.device": ("cpu", "none"),
    "zero_optimization.offload_optimizer.ratio": (1,),
    "zero_optimization.offload_param.device": ("cpu", "none"),
    "zero_optimization.compute_grad_norm": (True,),
    "zero_optimization.zero_hpz_partition_size": (1,),
    "zero_optimization.zero_quantized_nontrainable_weights": (False,),
    "zero_optimization.mics_shard_size": (-1,),
    "zero_optimization.zenflow": (),
    "zero_optimization.reflow": (),
    "zero_optimization.zero_quantized_weights": (False,),
    "zero_optimization.zero_quantized_gradients": (False,),
    "zero_optimization.offload_optimizer.super_offload": (False,),
    "fp16.fp16_master_weights_and_grads": (False,),
    "bf16.bf16_master_weights_and_grads": (False,),
    "pipeline.pipe_partitioned": (False,),
    "pipeline.grad_partitioned": (False,),
    "amp.enabled": (False,),
    "torch_autocast.enabled": (False,),
    "tensor_parallel": (),
    "sequence_parallel_size": (1,),
    "managed_gradient_accumulation": (True,),
}


def read_user_config(path: str | None) -> dict[str, Any]:
    """Read the file's settings, without those that are `"auto"`, except in the scheduler."""
    if path is None:
        return {}
    try:
        text = limits.read_bytes(path).decode("utf-8-sig")
        content = hjson.loads(text, object_pairs_hook=dict)
    except RecursionError:
        raise limits.too_deep(path) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"--deepspeed_config {path}: {cause}.") from None
    if not isinstance(content, dict):
        raise UserError(f"--deepspeed_config {path} must hold a JSON object.")
    if limits.is_too_deep(content):
        raise limits.too_deep(path)
    parameters = lookup(content, "scheduler.params")
    content = _without_auto(content)
    if isinstance(parameters, dict):
        # Here "auto" means our default, and a missing key means DeepSpeed's.
        content["scheduler"]["params"] = parameters
    if "bfloat16" in content:
        content["bf16"] = content.pop("bfloat16")
    for key, allowed in _LIMITED.items():
        if (value := lookup(content, key)) is not None and value not in allowed:
            fix = f"Use {' or '.join(map(repr, allowed[:3]))}." if allowed else "Leave it out."
            raise UserError(f"{path}: pulse-train cannot honour {key} = {value!r}. {fix}")
    return content


def adopt(
    config: TrainConfig, content: dict[str, Any], data_ranks: int, default_lr: float
) -> TrainConfig:
    """Return `config` with the flags that `content` implies. A contradiction is an error.

    `default_lr` is the peak rate if neither of them has one.
    """
    path = config.deepspeed_config
    sources: dict[str, str] = {}

    def take(key: str, name: str, value: Any) -> None:
        nonlocal config
        setting = f"{key} = {lookup(content, key)!r} in {path}"
        given = explicit(config).get(name, value)
        if given != value:
            rival = sources.get(name, flag(name) if given is True else f"{flag(name)} {given}")
            raise UserError(f'{setting} contradicts {rival}. Change one, or make the key "auto".')
        try:
            config = amended(config, **{name: value})
        except UserError as error:
            raise UserError(f"{setting}: {error}") from None
        sources.setdefault(name, setting)

    scheduler = lookup(content, "scheduler.type")
    unused = ["optimizer.params.lr"] if scheduler and _sets_the_peak(content) else []
    for key, name in _FLAGS.items():
        if (value := lookup(content, key)) not in (None, "auto") and key not in unused:
            take(key, name, value)
    if config.lr is None:
        parameters = lookup(content, "scheduler.params")
        has_peak = isinstance(parameters, dict) and "warmup_max_lr" in parameters
        if scheduler == "WarmupDecayLR" and not has_peak:
            default_lr = 0.001  # DeepSpeed's default.
        config = amended(config, lr=default_lr)
    for implied in _derived(config, content, data_ranks):
        take(*implied)
    if scheduler:
        _check_scheduler(content, path)
        for name, value in _scheduler_defaults(config, content):
            if name not in explicit(config):
                take("scheduler.type", name, value)
    return config


def lookup(content: Any, key: str) -> Any:
    """The value at a dotted `key`, if there is one."""
    for word in key.split("."):
        content = content.get(word) if isinstance(content, dict) else None
    return content


def _derived(
    config: TrainConfig, content: dict[str, Any], data_ranks: int
) -> Iterator[tuple[str, str, Any]]:
    if isinstance(steps := lookup(content, key := "gradient_accumulation_steps"), int):
        yield key, "global_batch_size", steps * config.micro_batch_size * data_ranks
    if isinstance(betas := lookup(content, key := "optimizer.params.betas"), list):
        yield from zip([key] * 2, ["adam_beta1", "adam_beta2"], betas, strict=False)
    for name in ("offload_optimizer", "offload_param"):
        if device := lookup(content, key := f"zero_optimization.{name}.device"):
            yield key, name, device == "cpu"
    if lookup(content, key := "zero_optimization.cpu_offload"):
        yield key, "offload_optimizer", True
    if kind := lookup(content, key := "scheduler.type"):
        yield key, "lr_decay_style", _SCHEDULERS[kind]
        if "lr_warmup_style" not in explicit(config):
            yield key, "lr_warmup_style", "log"  # DeepSpeed's default.
    for ratio, name in _RATIOS.items():
        if isinstance(value := lookup(content, key := f"scheduler.params.{ratio}"), int | float):
            yield key, name, value * config.peak_lr


def _sets_the_peak(content: dict[str, Any]) -> bool:
    """Whether DeepSpeed would take the peak rate from the scheduler, and not from the optimizer."""
    kind = lookup(content, "scheduler.type")
    peak = lookup(content, "scheduler.params.warmup_max_lr")
    return peak != "auto" and (kind == "WarmupDecayLR" or (kind == "WarmupLR" and peak is not None))


def _scheduler_defaults(config: TrainConfig, content: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The flags that stand for DeepSpeed's defaults. A flag that the user gave wins over them."""
    kind, given = lookup(content, "scheduler.type"), lookup(content, "scheduler.params") or {}
    yield "deepspeed_scheduler", True
    if "warmup_num_steps" not in given and not _WARMUP_FLAGS & explicit(config).keys():
        yield "lr_warmup_iters", 1000
    if kind == "WarmupDecayLR":
        # The decay ends at the rate where the warm-up began.
        yield "min_lr", config.lr_warmup_init
    if kind == "WarmupCosineLR" and "cos_min_ratio" not in given:
        yield "min_lr", 0.0001 * config.peak_lr


def _check_scheduler(content: dict[str, Any], path: str | None) -> None:
    """Refuse a key that would have no effect. A misspelt one would bring in a default unseen."""
    known = [key.rpartition(".")[2] for key in _FLAGS if key.startswith("scheduler.")] + [*_RATIOS]
    parameters = lookup(content, "scheduler.params") or {}
    if not isinstance(parameters, dict):
        raise UserError(f"{path}: scheduler.params must be a JSON object.")
    for key, value in parameters.items():
        if key not in known and (key, value) != ("last_batch_iteration", -1):
            raise UserError(
                f"{path}: pulse-train cannot honour scheduler.params.{key} = {value!r}."
                f"{did_you_mean(key, known) or ' Leave it out.'}"
            )


def _without_auto(content: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in content.items()
        if value != "auto"
    }
