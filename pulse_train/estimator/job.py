"""The job to estimate, and a candidate way of running it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from pulse_train.config.options import flag
from pulse_train.data.batching.micro_batcher import FlopCounts
from pulse_train.distributed.layout import Layout
from pulse_train.model.config import ModelConfig

#: The flags that trade time for memory.
SWITCHES = ("checkpoint_activations", "sequence_parallel", "offload_optimizer", "offload_param")


@dataclass(frozen=True)
class Candidate:
    """A layout, the flags that trade time for memory, and the size of a micro-batch."""

    layout: Layout
    checkpoint_activations: bool = False
    sequence_parallel: bool = False
    offload_optimizer: bool = False
    offload_param: bool = False
    micro_batch_size: int = 1

    def switches(self) -> list[str]:
        return [name for name in SWITCHES if getattr(self, name)]

    def options(self) -> dict[str, Any]:
        """Return this candidate as fields of a config."""
        return {
            "tensor_model_parallel_size": self.layout.tensor,
            "pipeline_model_parallel_size": self.layout.pipeline,
            "expert_model_parallel_size": self.layout.expert,
            "zero_stage": self.layout.zero,
            "micro_batch_size": self.micro_batch_size,
        } | {name: getattr(self, name) for name in SWITCHES}

    def flags(self) -> str:
        size = f"--micro-batch-size {self.micro_batch_size}"
        return " ".join([self.layout.flags(), size, *map(flag, self.switches())])

    @property
    def token_shares(self) -> int:
        """The number of ranks that divide the hidden states between the split layers."""
        return self.layout.tensor if self.sequence_parallel else 1


@dataclass(frozen=True)
class Job:
    """The worst case: every pack is full, every token has a label, and sharing saves nothing."""

    model: ModelConfig
    device: str
    seq_length: int
    global_batch_size: int
    share_prefixes: bool = True
    #: As in the options: `pairs` or `labels` under a preference objective.
    judgements: str | None = None

    @property
    def width(self) -> int:
        """The bytes of a weight or an activation."""
        return self.model.dtype.itemsize

    @cached_property
    def flops(self) -> FlopCounts:
        """The spec sums these over its blocks, and every candidate asks for them."""
        return self.model.spec.flops

    def micro_batches(self, candidate: Candidate) -> int:
        return math.ceil(
            self.global_batch_size / (candidate.layout.data * candidate.micro_batch_size)
        )

    def tokens(self, candidate: Candidate) -> int:
        """The most tokens in one micro-batch. A step is spread evenly over its micro-batches."""
        packs = self.global_batch_size / (candidate.layout.data * self.micro_batches(candidate))
        # A pair is never split, and each of its sides may fill a sequence.
        return max(math.ceil(packs), 1 + (self.judgements == "pairs")) * self.seq_length

    def has_main_grad(self, candidate: Candidate) -> bool:
        """Whether layers add their weight gradients straight into one whole fp32 buffer.

        DeepSpeed's BF16_Optimizer keeps such a buffer, and runs for bf16 under plain ZeRO 1.
        """
        bf16 = self.model.dtype == torch.bfloat16
        return bf16 and candidate.layout.zero == 1 and not candidate.offload_optimizer
