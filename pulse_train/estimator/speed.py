"""A rank's traffic in one step, and a rough time by which to rank layouts."""

import math
from typing import NamedTuple

from pulse_train.config.plan import PlanConfig
from pulse_train.distributed.layout import Layout
from pulse_train.estimator.job import Candidate, Job
from pulse_train.estimator.sizes import StageSizes

#: Bytes a second between a GPU and its host, and weights a second in a rank's Adam on the CPU.
_HOST_BANDWIDTH, _HOST_ADAM = 20e9, 0.5e9
#: Each halving of a layer is taken to cost this much: narrower products, and norms that repeat.
_SPLIT_COST = 0.03
#: Seconds in which the host launches a block's kernels for both passes, whatever their size.
_LAUNCHES = 1e-3
#: Bytes a second between a GPU and its own memory.
_MEMORY_BANDWIDTH = 2e12


class Traffic(NamedTuple):
    """The bytes that a rank sends along each axis, and to its host. Sums go round a ring."""

    tensor: float
    pipeline: float
    data: float
    expert: float
    host: float


def bubble(job: Job, candidate: Candidate) -> float:
    """The share of a step in which a stage waits for the pipeline to fill and to drain."""
    idle = candidate.layout.pipeline - 1
    return idle / (job.micro_batches(candidate) + idle)


def traffic(job: Job, candidate: Candidate, stage: StageSizes) -> Traffic:
    layout, count = candidate.layout, job.micro_batches(candidate)
    hidden = count * job.tokens(candidate) * job.model.spec.hidden_size * job.width
    # Attention and MLP each sum once in each pass. An all-reduce sends its values twice.
    exchanges = 6 if candidate.checkpoint_activations else 4
    sums = stage.blocks * exchanges + stage.first + stage.last
    tensor = sums * 2 * hidden * (1 - 1 / layout.tensor)
    back, onward = (1 + width / job.model.spec.hidden_size for width in stage.carried)
    states = back * (not stage.first) + onward * (not stage.last)
    pipeline = states * hidden / candidate.token_shares
    # Each copy of a token goes to its expert and back in each pass, unless the expert is here.
    copies = sum(block.routed * number for block, number in stage.kinds)
    expert = copies * exchanges * hidden * (1 - 1 / layout.expert)
    gradients, updated = 4 * stage.trained, job.width * stage.trained
    # Where the host holds the sum of the gradients, it comes back for each later micro-batch.
    # ZeRO 3 also fetches it after the first, and returns the weights in fp32.
    if layout.zero == 3:
        exchanged = (2 * count + 1) * gradients
    else:
        trips = 2 * count - 1 if layout.zero == 2 and job.width == 4 else 1
        exchanged = trips * gradients + updated
    host = candidate.offload_optimizer * exchanged
    host += candidate.offload_param * count * 2 * stage.weights
    data = sum(_data_traffic(job, candidate, stage))
    return Traffic(tensor, pipeline, data, expert, host / layout.data)


def _data_traffic(job: Job, candidate: Candidate, stage: StageSizes) -> tuple[float, float]:
    """The bytes sent among all data-parallel ranks, and among those with the same experts."""
    layout, count = candidate.layout, job.micro_batches(candidate)
    if layout.zero == 3:
        return count * (4 * stage.trained + 2 * stage.weights) * (1 - 1 / layout.data), 0
    # ZeRO reduce-scatters the gradients, which sends them once, and gathers the weights.
    each = [2 * 4, 4 + job.width, count * 4 + job.width][layout.zero]
    return (
        each * stage.trained * (1 - 1 / layout.data),
        each * stage.trained_experts * (1 - layout.expert / layout.data),
    )


def step_seconds(job: Job, candidate: Candidate, stage: StageSizes, cluster: PlanConfig) -> float:
    """The step's time if this stage is the slowest. Nothing is taken to overlap."""
    layout, spec = candidate.layout, job.model.spec
    cost, sent = job.flops, traffic(job, candidate, stage)
    blocks = (cost.token + cost.pair * job.seq_length / 2) * stage.blocks / spec.num_layers
    # Frozen weights need no gradient of their own.
    passes = 2 if job.model.lora else 3
    flops = (passes + candidate.checkpoint_activations) * blocks + passes * cost.label * stage.last
    tokens = job.micro_batches(candidate) * job.tokens(candidate)
    compute = tokens * flops / layout.tensor / (cluster.gpu_tflops * 1e12)
    compute *= 1 + _SPLIT_COST * math.log2(layout.tensor)
    compute += job.micro_batches(candidate) * _micro_batch_overhead(job, candidate, stage)

    def bandwidth(stride: int, size: int) -> float:
        """The bandwidth of a ring of `size` ranks, `stride` apart. A host's ranks add theirs."""
        if cluster.gpus_per_node % (stride * size) == 0 or cluster.gpus <= cluster.gpus_per_node:
            return 1e9 * cluster.node_bandwidth
        members = max(min(cluster.gpus_per_node // stride, size), 1)
        return 1e9 * min(cluster.node_bandwidth, members * cluster.network_bandwidth)

    passing = compute + sent.tensor / bandwidth(1, layout.tensor)
    passing += sent.pipeline / bandwidth(layout.tensor * layout.data, layout.pipeline)
    passing += sent.expert * _all_to_all_seconds(layout, cluster)
    common, experts = _data_traffic(job, candidate, stage)
    exchange = common / bandwidth(layout.tensor, layout.data) + sent.host / _HOST_BANDWIDTH
    exchange += experts / bandwidth(layout.tensor * layout.expert, layout.data // layout.expert)
    adam = candidate.offload_optimizer * stage.trained / layout.data / _HOST_ADAM
    return passing / (1 - bubble(job, candidate)) + exchange + adam


def _all_to_all_seconds(layout: Layout, cluster: PlanConfig) -> float:
    """The seconds for each byte. Unlike a ring, every rank sends to every other host itself."""
    span, others = layout.tensor * layout.expert, layout.expert - 1
    if not others or cluster.gpus_per_node % span == 0 or cluster.gpus <= cluster.gpus_per_node:
        return 1e-9 / cluster.node_bandwidth
    # Some group spans hosts, even if it is smaller than one.
    near = min(max(cluster.gpus_per_node // layout.tensor - 1, 0), others - 1) / others
    return 1e-9 * (near / cluster.node_bandwidth + (1 - near) / cluster.network_bandwidth)


def _micro_batch_overhead(job: Job, candidate: Candidate, stage: StageSizes) -> float:
    """The seconds that a micro-batch costs on a GPU, however few its tokens."""
    if job.device == "cpu":
        return 0
    launches = stage.blocks * _LAUNCHES * (3 + candidate.checkpoint_activations) / 3
    # The fp32 gradients are read and written, and so is a separate gradient that is added to them.
    moved = stage.trained * (8 if job.has_main_grad(candidate) else 8 + 2 * job.width)
    moved += 8 * stage.trained_experts
    # Each pass reads the weights. A quantized one is first expanded: written, and read again.
    read = float(stage.weights)
    if quantization := job.model.quantization:
        read *= 1 + 2 * job.width * 8 / quantization.bits
    return launches + (moved + (2 + candidate.checkpoint_activations) * read) / _MEMORY_BANDWIDTH
