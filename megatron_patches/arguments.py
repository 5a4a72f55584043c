"""A script's flags, and the namespace that `get_args` gives it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from typing import Any, Literal

from pulse_train.config.options import amended, base_type, explicit, flag, option
from pulse_train.config.runs import TrainConfig
from pulse_train.errors import UserError
from pulse_train.interop.parsing import parse
from pulse_train.launch.environment import process_info
from pulse_train.planning.run_length import fixed_length
from pulse_train.trainer.setup import RunSetup

#: Megatron's defaults for flags that have none here.
_DEFAULTS = {"eval_iters": 100, "split": "969,30,1", "data_impl": "mmap", "num_workers": 0}


@dataclass(kw_only=True)
class ScriptConfig(TrainConfig):
    """Train with a script that was written for Megatron-DeepSpeed."""

    reset_position_ids: bool = option(False, "for the script: restart positions after EOS")
    reset_attention_mask: bool = option(False, "for the script: do not attend across EOS")
    eod_mask_loss: bool = option(False, "for the script: no loss where the input is EOS")
    log_format: Literal["short", "megatron"] = option("megatron", "the form of the log lines")

    @property
    def uses_pipeline_engine(self) -> bool:
        return self.deepspeed and self.pipeline_parallel

    def check(self) -> None:
        super().check()
        for name in ("epochs", "bpe_dropout"):
            if getattr(self, name):
                raise UserError(f"{flag(name)} does not apply: a script brings its own data.")
        if self.router_aux_loss_scope == "step":
            raise UserError(
                "--router-aux-loss-scope step runs each batch twice, which a script's forward_step "
                "does not allow. Leave the flag out."
            )
        if self.judgements:
            raise UserError("--objective does not apply: a script brings its own loss.")
        if (self.train_iters, self.train_samples, self.train_tokens) == (None, None, None):
            raise UserError("A script needs --train-iters, --train-samples or --train-tokens.")
        if self.pipeline_model_parallel_size > 1 and not self.deepspeed:
            raise UserError("--pipeline-model-parallel-size: a script needs --deepspeed with it.")
        if self.uses_pipeline_engine and (self.zero_stage or 0) > 1:
            raise UserError(
                f"--deepspeed selects the pipeline engine, which has no ZeRO {self.zero_stage}. "
                "Add --no-pipeline-parallel, or use --zero-stage 1."
            )


class ScriptArgs(Namespace):
    """What `get_args` returns. It can tell the driver which values a provider has looked at."""

    #: In a slot, so that it is not among the values that `vars(args)` lists.
    __slots__ = ("_read",)

    def __getattribute__(self, name: str) -> Any:
        with suppress(AttributeError):  # Nobody is watching.
            super().__getattribute__("_read").add(name)
        return super().__getattribute__(name)

    @contextmanager
    def watching_reads(self) -> Iterator[set[str]]:
        self._read: set[str] = set()
        try:
            yield self._read
        finally:
            del self._read


def parse_flags(
    words: Sequence[str],
    extra_args_provider: Callable[[ArgumentParser], ArgumentParser] | None,
    defaults: Mapping[str, Any],
) -> tuple[ScriptConfig, dict[str, Any]]:
    """Our flags, and the script's own."""
    own: dict[str, Any] = {}
    if extra_args_provider is not None:
        parser = extra_args_provider(ArgumentParser(add_help=False, allow_abbrev=False))
        namespace, words = parser.parse_known_args(words)
        own = vars(namespace)
    config = parse(ScriptConfig, words, "SCRIPT")
    # A script has its own loss, so its defaults for that are its own.
    known = {field.name for field in fields(config)}
    known -= {"objective", "reference_model", *config.LOSS_FIELDS}
    applying = {name: value for name, value in defaults.items() if name not in explicit(config)}
    config = amended(config, **{name: value for name, value in applying.items() if name in known})
    return config, {name: value for name, value in applying.items() if name not in known} | own


def with_batch_size(config: TrainConfig, data_ranks: int) -> TrainConfig:
    """A script's batches have a fixed size, so a step is a whole number of them on each rank."""
    round_size = config.micro_batch_size * data_ranks
    if any(size % round_size for size in (config.rampup_batch_size or [])[:2]):
        raise UserError(
            f"--rampup-batch-size: for a script, the start and the increment must be multiples of "
            f"{round_size}, which is --micro-batch-size times the data-parallel ranks."
        )
    if "global_batch_size" not in explicit(config):
        return amended(config, global_batch_size=round_size)
    if config.global_batch_size % round_size:
        raise UserError(
            f"--global-batch-size {config.global_batch_size} must be a multiple of {round_size} "
            f"for a script: --micro-batch-size {config.micro_batch_size} on each of {data_ranks} "
            "data-parallel ranks."
        )
    return config


def namespace_of(setup: RunSetup, deepspeed_config: str) -> ScriptArgs:
    """Our options under their names and aliases, and the values that Megatron works out."""
    config, mesh, spec = setup.config, setup.mesh, setup.model_source.spec
    values = config.stored()
    for field in fields(ScriptConfig):
        value = values[field.name]
        values |= dict.fromkeys(field.metadata["option"].aliases, value)
        if base_type(field.type) is bool:
            values |= {field.name: bool(value), f"no_{field.name}": value is False}
    values |= {name: value for name, value in _DEFAULTS.items() if values[name] is None}
    values |= {
        "train_iters": fixed_length(config.optimizer, config.data),
        "deepspeed_config": deepspeed_config,
        "remote_device": "cpu" if config.parallel.offload_param else "none",
        "rank": mesh.world.rank,
        "world_size": mesh.world.size,
        "local_rank": process_info().local_rank,
        "data_parallel_size": mesh.size("data"),
        "params_dtype": setup.model_config.dtype,
        "padded_vocab_size": spec.vocab_size,
        "num_layers": spec.num_layers,
        "hidden_size": spec.hidden_size,
        "ffn_hidden_size": spec.intermediate_size,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "max_position_embeddings": spec.max_length,
        "mmap_warmup": False,
    }
    values |= dict.fromkeys(
        ["iteration", "consumed_train_samples", "consumed_valid_samples", "consumed_train_tokens"],
        0,
    )
    return ScriptArgs(**values, do_train=None, do_valid=None, do_test=None)
