"""Which ZeRO stage runs, and which flags go with it."""

from pulse_train.config.options import amended, explicit
from pulse_train.config.runs import TrainConfig
from pulse_train.errors import UserError


def choose_zero_stage(config: TrainConfig, data_ranks: int) -> tuple[TrainConfig, list[str]]:
    """Return `config` with the ZeRO stage that will run, and notes for the user."""
    check_expert_parallel(config)
    offload_param = config.offload_param or config.remote_device == "cpu"
    needs_master_weights = config.precision != "fp32" or config.offload_optimizer
    stage, notes = config.zero_stage, []
    if stage is None and offload_param:
        stage = 3
    elif stage is None:
        stage = 1 if needs_master_weights or data_ranks > 1 else 0
    elif stage == 0 and needs_master_weights:
        stage = 1
        notes.append("ZeRO 1 runs in place of 0, which can neither offload nor accumulate in fp32.")
    elif stage == 0 and config.expert_model_parallel_size > 1:
        stage = 1
        notes.append("ZeRO 1 runs in place of 0, as it always does with expert parallelism.")
    if offload_param and stage < 3:
        name = "--offload-param" if config.offload_param else "--remote-device cpu"
        raise UserError(f"{name} needs --zero-stage 3, not {stage}.")
    if explicit(config).get("offload_param") is False and offload_param:
        raise UserError("--remote-device cpu offloads the weights, which the config turns off.")
    return amended(config, zero_stage=stage, offload_param=offload_param), notes


def check_expert_parallel(config: TrainConfig) -> None:
    """Refuse fp16 and offload: the experts' optimizer has no loss scale and stays on the device."""
    if config.expert_model_parallel_size == 1:
        return
    unsupported = {
        "--fp16": config.fp16,
        "--offload-optimizer": config.offload_optimizer,
        "--offload-param": config.offload_param,
        "--remote-device cpu": config.remote_device == "cpu",
    }
    given = [name for name, is_on in unsupported.items() if is_on]
    if given:
        keys = f", or the same in {config.deepspeed_config}" if config.deepspeed_config else ""
        fix = "Use --bf16 or --fp32" if config.fp16 else "Use --zero-stage 1 without offload"
        raise UserError(
            f"--expert-model-parallel-size {config.expert_model_parallel_size} does not work with "
            f"{given[0]}{keys}. {fix}, or --expert-model-parallel-size 1 with --zero-stage 3."
        )
