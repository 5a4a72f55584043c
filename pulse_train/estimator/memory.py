"""A rank's peak tensor memory. `benchmarks/plan_accuracy.py` compares it with real runs."""

from typing import NamedTuple

from pulse_train.engine.settings import BUCKET
from pulse_train.estimator import zero
from pulse_train.estimator.activations import in_attention, in_mlp, kept_by_block, kept_by_mlps
from pulse_train.estimator.job import Candidate, Job
from pulse_train.estimator.sizes import LayerSizes, StageSizes
from pulse_train.kernels.cross_entropy import CHUNK, KEPT_CHUNKS, TILE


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


def peak_memory(job: Job, candidate: Candidate, layer: LayerSizes, stage: StageSizes) -> Memory:
    layout, gradients = candidate.layout, zero.gradients(job, candidate, stage)
    share = stage.weights / (layout.data if layout.zero == 3 else 1)
    weights, host = 0 if candidate.offload_param else share, zero.host_memory(job, candidate, stage)
    optimizer = zero.optimizer_state(job, candidate, stage)
    gathered = _gathered(job, stage) if layout.zero == 3 else 0
    passes = _passes(job, candidate, layer, stage, gradients)
    moments = [(activations, buffers + gathered) for activations, buffers in passes]
    activations, buffers = max([*moments, (0, gradients.at_end)], key=sum)
    training = Memory(weights, gradients.lasting, optimizer, activations, buffers, host)
    starting = Memory(weights, 0, 0, 0, zero.start_up(job, candidate, stage), host)
    return training if training.total >= starting.total else starting


def _passes(
    job: Job, candidate: Candidate, layer: LayerSizes, stage: StageSizes, gradients: zero.Gradients
) -> list[tuple[float, float]]:
    """The moments in a micro-batch that may be the peak, each as its activations and buffers."""
    spec, tokens = job.model.spec, job.tokens(candidate)
    hidden = job.width * tokens * spec.hidden_size / candidate.token_shares
    by_block = {block: tokens * kept_by_block(job, candidate, block) for block in layer.kinds}
    in_flight = min(candidate.layout.pipeline - stage.number, job.micro_batches(candidate))
    if candidate.checkpoint_activations:
        blocks = stage.blocks * hidden
    else:
        blocks = sum(count * by_block[block] for block, count in stage.kinds)
    # An embedding that gives each block an input also keeps what it computed them from.
    carried = stage.carried[0] * (1 + stage.first) + stage.carried[1]
    kept = in_flight * (blocks + hidden * (1 + carried / spec.hidden_size))
    table = job.width * layer.vocabulary * spec.hidden_size * (not job.has_main_grad(candidate))
    # A tied table's gradient from the head waits for the one from the embedding.
    waiting = table * (spec.tied and layer.trains_head and stage.first and stage.last)
    backward = gradients.in_backward + waiting
    passes = []
    for block in layer.kinds:
        in_block = kept + by_block[block] * candidate.checkpoint_activations
        passes.append((in_block, in_mlp(job, candidate, block) + backward))
        mlps = tokens * kept_by_mlps(job, block)
        passes.append((in_block - mlps, tokens * in_attention(job, block) + backward))
    if stage.last:
        passes.append((kept, _loss(job, candidate, layer) + gradients.in_forward))
        if layer.trains_head:
            passes.append((kept, table + hidden + gradients.in_backward))
    if stage.first and layer.trained_table:
        gradient = job.width * layer.trained_table * (not job.has_main_grad(candidate))
        passes.append((kept - kept / in_flight, gradient + backward))
    return passes


def _loss(job: Job, candidate: Candidate, layer: LayerSizes) -> float:
    """The bytes of a chunk of logits, and of the gradients of the head's input and weight."""
    hidden, vocabulary = job.model.spec.hidden_size, layer.vocabulary
    tokens, half = job.tokens(candidate), job.width < 4
    if job.device == "cuda":
        # The logits are in the model's precision, and their gradient overwrites them.
        logits: float = job.width * min(tokens * vocabulary, CHUNK["cuda"])
        copied = vocabulary * (half and not job.has_main_grad(candidate))
    else:
        # The logits are in fp32, and the products take a tile of the vocabulary at a time.
        rows = tokens / -(-tokens * vocabulary // CHUNK["cpu"])
        copied = min(TILE["cpu"], vocabulary)
        logits = 4 * rows * vocabulary + job.width * rows * copied * half
    if job.judgements:
        logits *= min(KEPT_CHUNKS, -(-tokens * vocabulary // CHUNK[job.device]))
    weight = hidden * (4 * vocabulary + job.width * copied) * layer.trains_head
    return logits + weight + tokens * hidden * (4 + 2 * job.width)


def _gathered(job: Job, stage: StageSizes) -> float:
    """ZeRO 3 keeps four buckets of weights for reuse, and fetches one ahead."""
    element = 1 if job.model.quantization else job.width
    return min(5 * BUCKET[job.device] * element + 2 * stage.largest_weight, stage.weights)
