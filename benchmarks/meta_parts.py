"""The model and its step for `meta_step.py`, under today's names or the first release's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import pulse_train

# An editable install would supply today's subpackages to any checkout, so look at the folder.
FIRST_RELEASE = not Path(pulse_train.__file__).with_name("kernels").exists()
#: Each returns the model, the mesh, and a function that gives the forward steps of one step.
Parts = tuple[torch.nn.Module, Any, Callable[[], Any]]


def todays(config: Any, shape: dict[str, Any], world: dict[str, Any], rows: list[Any]) -> Parts:
    from pulse_train.data.dataset.example import Example, Sample
    from pulse_train.distributed.layout import Layout
    from pulse_train.distributed.mesh import Mesh
    from pulse_train.distributed.world import World
    from pulse_train.losses.cross_entropy import CrossEntropy
    from pulse_train.model.config import ModelConfig
    from pulse_train.model.registry import spec_of
    from pulse_train.model.transformer import Transformer
    from pulse_train.peft.lora import new_lora
    from pulse_train.peft.quantization import Quantization
    from pulse_train.trainer.batch_builder import BatchBuilder

    spec, layout = spec_of(shape, "the shape"), Layout(world["size"], zero=config.zero_stage)
    mesh = Mesh(_unconnected(World, world), layout, sequence_parallel=False)
    method = _method(config, spec, new_lora, Quantization)
    model = Transformer(ModelConfig(spec, mesh.tp, torch.bfloat16, world["device"], **method))
    builder = BatchBuilder(model, CrossEntropy(), config, mesh, lambda _: None)
    examples = [Example((Sample(*row),)) for row in rows]
    batches = builder.arrange(examples, training=True)
    return model, mesh, lambda: builder.build(examples, batches, ["data"]).forward_steps


def first_releases(
    config: Any, shape: dict[str, Any], world: dict[str, Any], rows: list[Any]
) -> Parts:
    from pulse_train.data.corpus import Sample
    from pulse_train.model.architecture import architecture_of
    from pulse_train.model.blueprint import Blueprint
    from pulse_train.model.llama import Llama
    from pulse_train.model.lora import new_lora
    from pulse_train.model.quantization import Quantization
    from pulse_train.parallel.grid import Grid, World
    from pulse_train.parallel.layout import Layout
    from pulse_train.training.planned import Dealer

    spec, layout = architecture_of(shape, ""), Layout(world["size"], zero=config.zero_stage)
    grid = Grid(_unconnected(World, world), layout, sequence_parallel=False)
    method = _method(config, spec, new_lora, Quantization)
    model = Llama(Blueprint(spec, grid.tp, torch.bfloat16, world["device"], **method))
    dealer, samples = Dealer(model, config, grid), [Sample(*row) for row in rows]
    arrangement = dealer.arrange(samples, training=True)
    return model, grid, lambda: dealer.work(samples, arrangement, ["data"]).jobs


def _method(config: Any, spec: Any, new_lora: Any, quantization: Any) -> dict[str, Any]:
    return {
        "lora": new_lora(config, spec) if config.lora_rank else None,
        "quantization": quantization(config.quantize) if config.quantize else None,
    }


def _unconnected(kind: type, attributes: dict[str, Any]) -> Any:
    world: Any = object.__new__(kind)
    vars(world).update(attributes)
    return world
