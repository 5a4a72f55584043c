"""What each rank of `pulse-train eval` does. It needs no engine."""

import sys
from collections import deque
from collections.abc import Callable, Sequence

import torch

from pulse_train.config.objective import WITH_REFERENCE
from pulse_train.config.runs import EvalConfig
from pulse_train.data.dataset.account import left_out_warning
from pulse_train.data.dataset.loading import load_data
from pulse_train.data.readers.sources import find_sources
from pulse_train.distributed.layout import Layout
from pulse_train.distributed.mesh import Mesh
from pulse_train.distributed.world import join_world
from pulse_train.errors import UserError
from pulse_train.losses.base import SideSums
from pulse_train.losses.objectives import choose_loss
from pulse_train.model.config import DTYPES
from pulse_train.model.placement import WeightSource, placement_of
from pulse_train.model.transformer import Transformer
from pulse_train.replies import LossFunction
from pulse_train.results import Score
from pulse_train.training.batch_builder import BatchBuilder
from pulse_train.training.defaults import with_defaults
from pulse_train.training.downloads import once_per_host
from pulse_train.training.global_batch import score
from pulse_train.training.newest_state import newest_model
from pulse_train.training.reference import measure_missing, named_reference


def evaluate_as_rank(config: EvalConfig, loss_function: LossFunction | None = None) -> list[Score]:
    if config.objective in WITH_REFERENCE and not config.reference_model:
        raise UserError(
            f"--objective {config.objective} compares two models. Name the one that training "
            "started from with --reference-model."
        )
    with join_world(config) as world, newest_model(config, world) as source:
        data_sources = once_per_host(world, find_sources, config)
        with world.together():
            config = with_defaults(config, source, world.device)
            assert config.seq_length is not None
            layout = Layout(
                world.size,
                config.tensor_model_parallel_size,
                expert=config.expert_model_parallel_size,
            )
            layout.check(source.spec.shape._replace(layers=1), training=False)
            data = load_data(config, source.tokenizer, config.seq_length, data_sources)
        once_per_host(world, source.download)
        with world.together():
            weights = source.weights
        name = config.reference_model
        reference = named_reference(name, source, world) if name else None
        for line in data.describe():
            world.print(line.replace("train:", "data:", 1), file=sys.stderr)
        world.print(*left_out_warning(data.corpora().values()), file=sys.stderr)
        mesh = Mesh(world, layout, config.sequence_parallel)
        dtype = DTYPES[config.precision]
        model = Transformer(
            source.model_config(tp=mesh.tp, ep=mesh.ep, dtype=dtype, device=world.device)
        )
        table: dict[int, SideSums] = {}
        loss = choose_loss(config, data.has_token_weights, table, loss_function)
        builder = BatchBuilder(model.eval(), loss, config, mesh, _run)
        sets = [("data", data.train), *data.valid.items(), *data.test.items()]
        if reference:
            _load(model, reference.weights)
            wanted = [(corpus, range(corpus.example_bounds[-1])) for _, corpus in sets]
            deque(measure_missing(builder, wanted, table, world), maxlen=0)
        _load(model, weights)
        scores = (score(name, builder.eval_batches(corpus), _run, mesh) for name, corpus in sets)
        return list(filter(None, scores))


def _load(model: Transformer, weights: WeightSource) -> None:
    for parameter in model.parameters():
        placement_of(parameter).fill(parameter.detach().view(-1), 0, weights)


@torch.no_grad()
def _run(forward_steps: Sequence[Callable[[None], object]]) -> None:
    for forward_step in forward_steps:
        forward_step(None)
