"""Every way of training a model on a cluster, with its estimates."""

from collections.abc import Iterator
from itertools import groupby, product
from typing import Any, NamedTuple

from pulse_train.config.data import DEFAULT_SEQ_LENGTH
from pulse_train.config.options import explicit
from pulse_train.config.plan import PlanConfig
from pulse_train.data.tokenizer import load_tokenizer
from pulse_train.errors import UserError
from pulse_train.hub import locate
from pulse_train.model.architecture import Architecture, read_architecture
from pulse_train.model.blueprint import Blueprint
from pulse_train.model.lora import new_lora
from pulse_train.model.megatron_shape import new_llama, reshaped
from pulse_train.model.quantization import Quantization
from pulse_train.model.weights import DTYPES
from pulse_train.parallel.layout import Layout, valid_layouts
from pulse_train.planning.job import Choice, Job
from pulse_train.planning.memory import Memory, peak_memory
from pulse_train.planning.speed import Traffic, bubble, step_seconds, traffic
from pulse_train.planning.stages import Shard

#: Without --global-batch-size, a step has this many micro-batches for each GPU.
_MICRO_BATCHES = 4


class Estimate(NamedTuple):
    choice: Choice
    #: Of the rank that needs the most.
    memory: Memory
    #: The most that any rank sends along each axis.
    traffic: Traffic
    bubble: float
    seconds: float


def job_of(config: PlanConfig) -> Job:
    shape = _shape(config)
    if (config.seq_length or 0) > shape.max_length:
        raise UserError(
            f"--seq-length {config.seq_length} is beyond the model's {shape.max_length} positions."
        )
    lora, quantization = new_lora(config, shape) if config.lora_rank else None, None
    if lora is None and config.adapter:
        raise UserError("`plan` does not read --adapter. Give the adapter's --lora-rank too.")
    if config.quantize not in (None, "none"):
        if lora is None:
            raise UserError("--quantize is for training an adapter. Add --lora-rank, such as 16.")
        quantization = Quantization(config.quantize or "", config.double_quant is not False)
    chosen = config.fp32 or config.bf16 or config.fp16 or config.device == "cpu"
    dtype = DTYPES[config.precision if chosen else "bf16"]
    usual_batch = _MICRO_BATCHES * config.micro_batch_size * config.gpus
    return Job(
        Blueprint(shape, dtype=dtype, lora=lora, quantization=quantization),
        config.device,
        config.seq_length or min(DEFAULT_SEQ_LENGTH, shape.max_length),
        config.micro_batch_size,
        explicit(config).get("global_batch_size", usual_batch),
    )


def _shape(config: PlanConfig) -> Architecture:
    if config.model is not None:
        shape = read_architecture(locate(config.model, "--model", ["config.json"]))
        return reshaped(config, shape) if config.from_scratch else shape
    if not (config.from_scratch and config.tokenizer):
        raise UserError("--model is required: a folder with a config.json, or a hub id.")
    tokenizer = load_tokenizer(config.tokenizer, "--tokenizer")
    return new_llama(config, tokenizer, config.seq_length or DEFAULT_SEQ_LENGTH)


def estimates(job: Job, config: PlanConfig) -> list[Estimate]:
    """The fastest first. Never empty."""
    found: list[Estimate] = []
    refusal = UserError(
        "No layout worth running has the flags that you gave. Give both parallel sizes and "
        "--zero-stage to see one all the same, or leave some out, and they are searched."
    )
    for tensor, choices in groupby(_choices(job, config), lambda choice: choice.layout.tensor):
        try:
            shard = Shard(job.blueprint, tensor)
        except UserError as error:
            refusal = error
            continue
        for pipeline, alike in groupby(choices, lambda choice: choice.layout.pipeline):
            stages = shard.stages(pipeline)
            for choice in alike:
                peaks = (peak_memory(job, choice, shard, stage) for stage in stages)
                sent = zip(*(traffic(job, choice, stage) for stage in stages), strict=True)
                seconds = max(step_seconds(job, choice, stage, config) for stage in stages)
                memory, most = max(peaks, key=lambda peak: peak.total), Traffic(*map(max, sent))
                found.append(Estimate(choice, memory, most, bubble(job, choice), seconds))
    if not found:
        raise refusal
    return sorted(found, key=lambda each: (each.seconds, len(each.choice.switches())))


def _given(job: Job, config: PlanConfig) -> dict[str, Any]:
    """The flags that the user has fixed, as training would take them, or why it would not."""
    shape, given = job.blueprint.architecture, explicit(config)
    if config.recomputes:
        given["checkpoint_activations"] = True
    if (job.width < 4 or config.offload_optimizer) and given.get("zero_stage") == 0:
        given["zero_stage"] = 1
    if config.offload_param or config.remote_device == "cpu":
        given["offload_param"] = True
        if (stage := given.setdefault("zero_stage", 3)) < 3:
            raise UserError(f"--offload-param needs --zero-stage 3, not {stage}.")
    sizes = config.tensor_model_parallel_size, config.pipeline_model_parallel_size
    layout = Layout(config.gpus, *sizes, given.get("zero_stage", 1))
    if fault := layout.fault(shape.layers, shape.heads):
        raise UserError(f"{fault}. Leave a flag of the layout out, and it is searched.")
    return given


def _choices(job: Job, config: PlanConfig) -> Iterator[Choice]:
    """Those that agree with the flags given and, where the flags are silent, make sense."""
    shape, given = job.blueprint.architecture, _given(job, config)
    for layout, switches in product(
        valid_layouts(config.gpus, shape.layers, shape.heads), product([False, True], repeat=4)
    ):
        choice = Choice(layout, *switches)
        values = vars(choice) | _sizes(layout)
        if any(values[name] != given[name] for name in values.keys() & given.keys()):
            continue
        needs_zero = job.width < 4 or choice.offload_optimizer
        impossible = (needs_zero and not layout.zero) or (choice.offload_param and layout.zero < 3)
        pointless = {
            "tensor_model_parallel_size": min(config.gpus_per_node, config.gpus) % layout.tensor,
            "sequence_parallel": choice.sequence_parallel and layout.tensor == 1,
            # A CPU has one kind of memory.
            "offload_optimizer": choice.offload_optimizer and job.device == "cpu",
            "offload_param": choice.offload_param and job.device == "cpu",
            # With one data-parallel rank, a higher stage divides nothing.
            "zero_stage": layout.data == 1
            and layout.zero > (3 if choice.offload_param else needs_zero),
        }
        if not impossible and all(name in given for name, it_is in pointless.items() if it_is):
            yield choice


def _sizes(layout: Layout) -> dict[str, int]:
    return {
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "zero_stage": layout.zero,
    }
