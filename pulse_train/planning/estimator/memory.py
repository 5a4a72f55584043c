"""A rank's peak tensor memory. `benchmarks/plan_accuracy.py` compares it with real runs."""

import math
from typing import NamedTuple

import torch

from pulse_train.engine.settings import BUCKET, Gathering
from pulse_train.kernels.cross_entropy import CHUNK, KEPT_CHUNKS, TILE
from pulse_train.model.offload import PINNED_BYTES
from pulse_train.planning.estimator import zero
from pulse_train.planning.estimator.activations import (
    in_attention,
    in_mlp,
    kept_by_block,
    kept_by_mlps,
)
from pulse_train.planning.estimator.job import Candidate, Job
from pulse_train.planning.estimator.sizes import LayerSizes, StageSizes


class Memory(NamedTuple):
    """Bytes at the moment of the peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    #: Logits, gathered weights, gradients on their way and the buffers of collectives.
    buffers: float
    #: What is offloaded, and so no part of the total.
    host: float

    @property
    def total(self) -> float:
        return sum(self) - self.host


def peak_memory(job: Job, candidate: Candidate) -> Memory:
    """That of the stage which needs the most, with the most that any stage offloads."""
    layout = candidate.layout
    stages = job.sizes.stages(layout.tensor, layout.pipeline, layout.expert)
    peaks = [_of_stage(job, candidate, job.sizes.layers(layout.tensor), stage) for stage in stages]
    return max(peaks, key=lambda peak: peak.total)._replace(host=max(peak.host for peak in peaks))


def _of_stage(job: Job, candidate: Candidate, layer: LayerSizes, stage: StageSizes) -> Memory:
    layout, gradients = candidate.layout, zero.gradients(job, candidate, stage)
    share = stage.weights / (layout.data if layout.zero == 3 else 1)
    weights, host = 0 if candidate.offload_param else share, zero.host_memory(job, candidate, stage)
    host += _offloaded_inputs(job, candidate, stage)
    optimizer = zero.optimizer_state(job, candidate, stage)
    gathered = _gathered(job, candidate, layer, stage) if layout.zero == 3 else 0
    passes = _passes(job, candidate, layer, stage, gradients)
    moments = [
        Memory(weights, held, optimizer, activations, buffers + gathered, host)
        for held, activations, buffers in passes
    ]
    stepping = Memory(weights, gradients.lasting, optimizer, 0, gradients.at_end, host)
    starting = Memory(weights, 0, 0, 0, zero.start_up(job, candidate, stage), host)
    return max(*moments, stepping, starting, key=lambda moment: moment.total)


def _in_flight(job: Job, candidate: Candidate, stage: StageSizes) -> int:
    """The micro-batches whose activations the stage holds at once."""
    return min(candidate.layout.pipeline - stage.number, job.micro_batches(candidate))


def _hidden_states(job: Job, candidate: Candidate) -> float:
    return job.width * job.rows(candidate) * job.model.spec.hidden_size / candidate.token_shares


def _offloaded_inputs(job: Job, candidate: Candidate, stage: StageSizes) -> float:
    """The pinned bytes of the recomputed blocks' inputs. Those of a CPU go to a file."""
    each = math.ceil(_hidden_states(job, candidate) / PINNED_BYTES) * PINNED_BYTES
    inputs = candidate.offloaded(stage) * _in_flight(job, candidate, stage)
    return inputs * each * (job.device == "cuda")


def _passes(
    job: Job, candidate: Candidate, layer: LayerSizes, stage: StageSizes, gradients: zero.Gradients
) -> list[tuple[float, float, float]]:
    """The moments in a micro-batch that may be the peak: gradients, activations and buffers."""
    spec, tokens = job.model.spec, job.rows(candidate)
    hidden = _hidden_states(job, candidate)
    by_block = {block: tokens * kept_by_block(job, candidate, block) for block in layer.kinds}
    in_flight = _in_flight(job, candidate, stage)
    recomputed = candidate.recomputed(stage)
    inputs = hidden * (min(recomputed, 1) if candidate.offload_activations else recomputed)
    whole = sum(count * by_block[block] for block, count in stage.kinds_after(recomputed))
    blocks = inputs + whole
    # An embedding that gives each block an input also keeps what it computed them from.
    carried = stage.carried[0] * (1 + stage.first) + stage.carried[1]
    kept = in_flight * (blocks + hidden * (1 + carried / spec.hidden_size))
    table = job.width * layer.vocabulary * spec.hidden_size * (not job.has_main_grad(candidate))
    # A tied table's gradient from the head waits for the one from the embedding.
    waiting = table * (spec.tied and layer.trains_head and stage.first and stage.last)
    backward = gradients.in_backward + waiting
    passes = []
    for block in layer.kinds:
        mlps = tokens * kept_by_mlps(job, block)
        attending = tokens * in_attention(job, candidate, block) + backward
        if recomputed < len(stage.blocks):
            passes.append((kept, in_mlp(job, candidate, block, tokens) + backward))
            passes.append((kept - mlps, attending))
        if recomputed:
            # The later blocks are done by now. An offloaded input has the next one on its way back.
            before = kept - whole + hidden * (candidate.offloaded(stage) > 1)
            before += by_block[block] - mlps - hidden
            # ZeRO 3 takes a recomputed block's gradients only once it has them all.
            held = stage.largest_block * (candidate.layout.zero == 3 and not job.model.lora)
            # What flows into the attention already counts the gradient of the block's result.
            passes.append((before - 2 * hidden, attending + held))
            tile = job.tile(candidate)
            # Tiles hold the gradients of their results and of their inputs for all rows.
            between = hidden * (1 if tile < tokens else -1) + backward
            passes.append(
                (before + mlps * tile / tokens, in_mlp(job, candidate, block, tile) + between)
            )
    if stage.last and layer.trains_head:
        passes.append((kept, table + hidden + gradients.in_backward))
    if stage.first and layer.trained_table:
        gradient = job.width * layer.trained_table * (not job.has_main_grad(candidate))
        passes.append((kept - kept / in_flight, gradient + backward))
    moments = [(gradients.lasting, *moment) for moment in passes]
    if stage.last:
        loss = _loss(job, candidate, layer) + gradients.in_forward
        moments.append((gradients.lasting - gradients.late, kept, loss))
    return moments


def _loss(job: Job, candidate: Candidate, layer: LayerSizes) -> float:
    """The bytes of a chunk of logits, and of the gradients of the head's input and weight."""
    hidden, vocabulary = job.model.spec.hidden_size, layer.vocabulary
    tokens, half = job.rows(candidate), job.width < 4
    if job.device == "cuda":
        # The logits are in the model's precision, and their gradient overwrites them.
        logits: float = job.width * min(tokens * vocabulary, CHUNK["cuda"])
        copied = vocabulary * (half and not job.has_main_grad(candidate))
    else:
        # The products take a tile of the vocabulary at a time, and give it in fp32.
        rows = tokens / -(-tokens * vocabulary // CHUNK["cpu"])
        copied = min(TILE["cpu"], vocabulary)
        kept = 2 if job.model.dtype == torch.bfloat16 else 4
        logits = kept * rows * vocabulary + 4 * rows * copied * half
    if job.judgements:
        logits *= min(KEPT_CHUNKS, -(-tokens * vocabulary // CHUNK[job.device]))
    weight = hidden * (4 * vocabulary + job.width * copied) * layer.trains_head
    return logits + weight + tokens * hidden * (4 + 2 * job.width)


def _gathered(job: Job, candidate: Candidate, layer: LayerSizes, stage: StageSizes) -> float:
    """The weights that ZeRO 3 uses just now, and those that it has kept or fetched ahead."""
    limits = Gathering.of(job.device, layer.block_elements)
    waiting = max(limits.reuse + BUCKET[job.device], limits.live)
    element = 1 if job.model.quantization else job.width
    # A recomputed block's weights are gathered as one.
    in_use = max(2 * stage.largest_weight, stage.largest_block * candidate.checkpoint_activations)
    return min(waiting * element + in_use, stage.weights)
