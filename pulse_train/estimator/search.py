"""Every way of training a model on a cluster, with its estimates."""

from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from pulse_train.config.data import DEFAULT_SEQ_LENGTH
from pulse_train.config.options import explicit
from pulse_train.config.plan import PlanConfig
from pulse_train.data.tokenization.tokenizer import load_tokenizer
from pulse_train.errors import UserError
from pulse_train.estimator.candidates import candidates
from pulse_train.estimator.job import Candidate, Job
from pulse_train.estimator.memory import Memory, peak_memory
from pulse_train.estimator.sizes import LayerSizes
from pulse_train.estimator.speed import Traffic, bubble, step_seconds, traffic
from pulse_train.hub import open_model
from pulse_train.model.config import DTYPES, ModelConfig
from pulse_train.model.registry import read_spec
from pulse_train.model.spec import ModelSpec
from pulse_train.peft.lora import new_lora
from pulse_train.peft.quantization import Quantization
from pulse_train.weights.megatron_shape import reshaped, spec_from_flags

#: Without --global-batch-size, a step has this many times --micro-batch-size packs for each GPU.
_MICRO_BATCHES = 4


class Estimate(NamedTuple):
    candidate: Candidate
    #: The memory of the rank that needs the most.
    memory: Memory
    #: The most that any rank sends along each axis.
    traffic: Traffic
    bubble: float
    seconds: float


def job_of(config: PlanConfig) -> Job:
    spec = _read_spec(config)
    if (config.seq_length or 0) > spec.max_length:
        raise UserError(
            f"--seq-length {config.seq_length} is beyond the model's {spec.max_length} positions."
        )
    lora, quantization = new_lora(config, spec) if config.lora_rank else None, None
    if lora is None and config.adapter:
        raise UserError("`plan` does not read --adapter. Give the adapter's --lora-rank too.")
    if config.quantize not in (None, "none"):
        if lora is None:
            raise UserError("--quantize is for training an adapter. Add --lora-rank, such as 16.")
        quantization = Quantization(config.quantize or "", config.double_quant is not False)
    chosen = config.fp32 or config.bf16 or config.fp16 or config.device == "cpu"
    dtype = DTYPES[config.precision if chosen else "bf16"]
    usual_batch = _MICRO_BATCHES * config.micro_batch_size * config.gpus
    method: dict[str, Any] = {"lora": lora, "quantization": quantization}
    model = ModelConfig(spec, dtype=dtype, hidden_dropout=config.hidden_dropout, **method)
    return Job(
        model,
        config.device,
        config.seq_length or min(DEFAULT_SEQ_LENGTH, spec.max_length),
        explicit(config).get("global_batch_size", usual_batch),
        config.share_prefixes,
        config.judgements,
    )


def _read_spec(config: PlanConfig) -> ModelSpec:
    if config.model is not None:
        spec = read_spec(open_model(config.model, config.revision, ["config.json"]))
        return reshaped(config, spec) if config.from_scratch else spec
    if not (config.from_scratch and config.tokenizer):
        raise UserError("--model is required: a folder with a config.json, or a hub id.")
    tokenizer = load_tokenizer(config.tokenizer, "--tokenizer")
    return spec_from_flags(config, tokenizer, config.seq_length or DEFAULT_SEQ_LENGTH)


def estimates(job: Job, config: PlanConfig) -> list[Estimate]:
    """Estimate every candidate, whether it fits or not. The list is never empty."""
    found: list[Estimate] = []
    refusal = UserError(
        "No layout worth running has the flags that you gave. Give both parallel sizes and "
        "--zero-stage to see one all the same, or leave some out, and they are searched."
    )
    for tensor, split in groupby(candidates(job, config), lambda each: each.layout.tensor):
        try:
            layer = LayerSizes(job.model, tensor)
        except UserError as error:
            refusal = error
            continue
        stages_of = cache(layer.stages)
        for candidate in split:
            stages = stages_of(candidate.layout.pipeline, candidate.layout.expert)
            peaks = [peak_memory(job, candidate, layer, stage) for stage in stages]
            memory = max(peaks, key=lambda peak: peak.total)
            memory = memory._replace(host=max(peak.host for peak in peaks))
            sent = zip(*(traffic(job, candidate, stage) for stage in stages), strict=True)
            most = Traffic(*map(max, sent))
            seconds = max(step_seconds(job, candidate, stage, config) for stage in stages)
            found.append(Estimate(candidate, memory, most, bubble(job, candidate), seconds))
    if not found:
        raise refusal
    return found
