"""Giving back what a run has held: its process may go on to use the model, or train again."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pulse_train.distributed.world import World
from pulse_train.engine.engine import Engine
from pulse_train.model.config import ModelConfig
from pulse_train.model.tensors import tensor_specs

#: A full collection takes up to a second. A smaller model can wait for Python's next one.
_WORTH_COLLECTING = 1_000_000


@contextmanager
def closing_engine(engine: Engine, world: World) -> Iterator[None]:
    try:
        yield
    except BaseException:
        # Closing waits for the device, which may be in a collective that another rank has left.
        if world.size == 1:
            engine.close()
        raise
    engine.close()


def free_memory(model_config: ModelConfig) -> None:
    """The engine and the model refer to each other, and a full GPU triggers no collection."""
    if sum(math.prod(t.shape) for t in tensor_specs(model_config).values()) >= _WORTH_COLLECTING:
        gc.collect()
        gc.collect()  # In bf16, the parameters outlive the first.
        torch.cuda.empty_cache()
        # Offloading has pinned host memory. Older releases of torch cannot give that back.
        if model_config.device.type == "cuda" and hasattr(torch.accelerator, "empty_host_cache"):
            torch.accelerator.empty_host_cache()
