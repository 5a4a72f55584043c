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
        value = lookup(content, key)
        if value is not None and value not in allowed:
            fix = f"Use {' or '.join(map(repr, allowed[:3]))}." if allowed else "Leave it out."
            raise UserError(f"{path}: pulse-train cannot honour {key} = {value!r}. {fix}")
    return content


def adopt(
    config: TrainConfig, content: dict[str, Any], data_ranks: int, default_lr: float
) -> TrainConfig:
    """Return `config` with the flags that `content` implies. A contradiction is an error.

    `default_lr` is the peak rate if neither of them has one.
    """
    flags = _Flags(config, content)
    scheduler = lookup(content, "scheduler.type")
    for key, name in _FLAGS.items():
        value = lookup(content, key)
        is_overridden = key == "optimizer.params.lr" and _scheduler_sets_the_peak(content)
        if value not in (None, "auto") and not is_overridden:
            flags.set(name, value, key)
    if flags.config.lr is None:
        parameters = lookup(content, "scheduler.params")
        has_peak = isinstance(parameters, dict) and "warmup_max_lr" in parameters
        if scheduler == "WarmupDecayLR" and not has_peak:
            default_lr = 0.001  # DeepSpeed's default.
        flags.config = amended(flags.config, lr=default_lr)
    _set_derived_flags(flags, content, data_ranks)
    if scheduler:
        _check_scheduler(content, config.deepspeed_config)
        for name, value in _scheduler_defaults(flags.config, content):
            if name not in explicit(flags.config):
                flags.set(name, value, "scheduler.type")
    return flags.config


class _Flags:
    """A config that takes on values from DeepSpeed's keys, and remembers which key set which."""

    def __init__(self, config: TrainConfig, content: dict[str, Any]) -> None:
        self.config = config
        self._content = content
        self._origins: dict[str, str] = {}

    def set(self, name: str, value: Any, key: str) -> None:
        """Set the option `name` because of `key`. Refuse if it already has another value."""
        origin = f"{key} = {lookup(self._content, key)!r} in {self.config.deepspeed_config}"
        given = explicit(self.config).get(name, value)
        if given != value:
            as_flag = flag(name) if given is True else f"{flag(name)} {given}"
            rival = self._origins.get(name, as_flag)
            raise UserError(f'{origin} contradicts {rival}. Change one, or make the key "auto".')
        try:
            self.config = amended(self.config, **{name: value})
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        self._origins.setdefault(name, origin)


def lookup(content: Any, key: str) -> Any:
    """The value at a dotted `key`, if there is one."""
    for word in key.split("."):
        content = content.get(word) if isinstance(content, dict) else None
    return content


def _set_derived_flags(flags: _Flags, content: dict[str, Any], data_ranks: int) -> None:
    """Set the flags that follow from a key, but do not simply take its value."""
    key = "gradient_accumulation_steps"
    steps = lookup(content, key)
    if isinstance(steps, int):
        flags.set("global_batch_size", steps * flags.config.micro_batch_size * data_ranks, key)

    key = "optimizer.params.betas"
    betas = lookup(content, key)
    if isinstance(betas, list):
        for name, beta in zip(["adam_beta1", "adam_beta2"], betas, strict=False):
            flags.set(name, beta, key)

    for name in ("offload_optimizer", "offload_param"):
        key = f"zero_optimization.{name}.device"
        device = lookup(content, key)
        if device:
            flags.set(name, device == "cpu", key)
    key = "zero_optimization.cpu_offload"
    if lookup(content, key):
        flags.set("offload_optimizer", True, key)

    key = "scheduler.type"
    scheduler = lookup(content, key)
    if scheduler:
        flags.set("lr_decay_style", _SCHEDULERS[scheduler], key)
        if "lr_warmup_style" not in explicit(flags.config):
            flags.set("lr_warmup_style", "log", key)  # DeepSpeed's default.
    for ratio, name in _RATIOS.items():
        key = f"scheduler.params.{ratio}"
        share = lookup(content, key)
        if isinstance(share, int | float):
            flags.set(name, _share_of_lr(flags.config, share), key)


def _share_of_lr(config: TrainConfig, share: float) -> float:
    assert config.lr is not None
    return share * config.lr


def _scheduler_sets_the_peak(content: dict[str, Any]) -> bool:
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
        yield "min_lr", _share_of_lr(config, 0.0001)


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
