"""What each rank of `pulse-train eval` does. It needs no engine."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from typing import NamedTuple

import torch

from pulse_train.config.megatron import ShapeOptions
from pulse_train.config.objective import WITH_REFERENCE
from pulse_train.config.options import amended, explicit
from pulse_train.config.parallel import TILE_SIZES
from pulse_train.config.runs import EvalConfig
from pulse_train.data.dataset.account import left_out_warning
from pulse_train.data.dataset.loading import Datasets, load_data
from pulse_train.data.readers.in_memory import GivenData
from pulse_train.data.readers.sources import AllSources
from pulse_train.distributed.layout import Layout
from pulse_train.distributed.mesh import Mesh
from pulse_train.distributed.world import World, join_world
from pulse_train.errors import UserError
from pulse_train.losses.objectives import choose_loss
from pulse_train.losses.preference import SideSums
from pulse_train.model.config import DTYPES
from pulse_train.model.placement import WeightSource, placement_of
from pulse_train.model.transformer import Transformer
from pulse_train.planning.defaults import with_defaults
from pulse_train.replies import LossFunction
from pulse_train.results import Score
from pulse_train.run.downloads import fetch_model
from pulse_train.run.newest_state import newest_model
from pulse_train.trainer.batch_builder import BatchBuilder
from pulse_train.trainer.global_batch import score
from pulse_train.trainer.reference import measure_missing, named_reference
from pulse_train.training.data_sources import refuse_different_data, shared_sources
from pulse_train.training.record_losses import RecordLosses
from pulse_train.weights.model_source import ModelSource
from pulse_train.weights.reference import Reference


def evaluate_as_rank(
    config: EvalConfig, loss_function: LossFunction | None = None, given: GivenData | None = None
) -> list[Score]:
    if config.objective in WITH_REFERENCE and not config.reference_model:
        raise UserError(
            f"--objective {config.objective} compares two models. Name the one that training "
            "started from with --reference-model."
        )
    with join_world(config) as world, ExitStack() as stack:
        source = stack.enter_context(newest_model(config, world))
        with _naming_the_flag():
            other = None
            if config.compare_with:
                said = source.folders.notes
                other = stack.enter_context(newest_model(_other_options(config), world, said))
        models = [source, other] if other else [source]
        data_sources = shared_sources(config, world, given)
        with world.together():
            layout = Layout(
                world.size,
                config.tensor_model_parallel_size,
                expert=config.expert_model_parallel_size,
                context=config.context_parallel_size,
            )
            config = amended(config, seq_length=min(each.seq_length() for each in models))
        # Both models are checked before the first one is scored.
        first = _prepare(config, source, layout, data_sources, world)
        refuse_different_data(first.data, world, given)
        with _naming_the_flag():
            second = _prepare(config, other, layout, data_sources, world) if other else None
        mesh = Mesh(world, layout, config.sequence_parallel)
        ours = _score(first, mesh, loss_function)
        scores = [replace(found, worst=records.worst(config.worst)) for found, records in ours]
        if second is None:
            return scores
        name, theirs = str(config.compare_with), _score(second, mesh, loss_function)
        return [
            replace(found, comparison=own.compare(others, name, config.most_changed))
            for found, (_, own), (_, others) in zip(scores, ours, theirs, strict=True)
        ]


class _Job(NamedTuple):
    """A model, and the data in its own tokens."""

    config: EvalConfig
    source: ModelSource
    weights: WeightSource
    reference: Reference | None
    data: Datasets


def _other_options(config: EvalConfig) -> EvalConfig:
    """The options without those that describe `--model` alone."""
    own = "revision", "tokenizer", "adapter", "quantize", "double_quant", "from_scratch"
    shape = {field.name for field in fields(ShapeOptions)}
    kept = {key: value for key, value in explicit(config).items() if key not in {*own, *shape}}
    kept["model"] = config.compare_with
    return EvalConfig(**kept)


@contextmanager
def _naming_the_flag() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"--compare-with: {str(error).removeprefix('--model ')}") from None


def _prepare(
    config: EvalConfig, source: ModelSource, layout: Layout, sources: AllSources, world: World
) -> _Job:
    length = config.seq_length
    assert length is not None
    with world.together():
        config = amended(with_defaults(config, source, world.device), seq_length=length)
        layout.check(source.spec.shape._replace(layers=1), training=False)
        data = load_data(config, source.tokenizer, length, sources)
    fetch_model(source, world)
    with world.together():
        weights = source.weights
    name = config.reference_model
    reference = named_reference(name, source, world) if name else None
    for line in data.describe():
        world.print(line.replace("train:", "data:", 1), file=sys.stderr)
    world.print(*left_out_warning(data.corpora().values()), file=sys.stderr)
    return _Job(config, source, weights, reference, data)


def _score(
    job: _Job, mesh: Mesh, loss_function: LossFunction | None
) -> list[tuple[Score, RecordLosses]]:
    """Score each set. The model is freed on return, so two are never in memory at once."""
    config, data, world = job.config, job.data, mesh.world
    settings = job.source.model_config(
        tp=mesh.tp,
        ep=mesh.ep,
        cp=mesh.cp,
        dtype=DTYPES[config.precision],
        device=world.device,
        # Without gradients, this only runs the MLP in tiles, so that long samples fit.
        recompute=True,
        tile_size=TILE_SIZES[world.device.type],
    )
    model = Transformer(settings)
    table: dict[int, SideSums] = {}
    loss = choose_loss(config, table, loss_function)
    builder = BatchBuilder(model.eval(), loss, config, mesh, _run)
    sets = [("data", data.train), *data.valid.items(), *data.test.items()]
    if job.reference:
        _load(model, job.reference.weights)
        wanted = [(corpus, range(corpus.example_bounds[-1])) for _, corpus in sets]
        deque(measure_missing(builder, wanted, table, world), maxlen=0)
    _load(model, job.weights)
    results = []
    for name, corpus in sets:
        batches = builder.eval_batches(corpus)
        records = RecordLosses(corpus, data.template, loss, mesh)
        if config.worst or config.compare_with:
            batches = records.watching(batches)
        if found := score(name, batches, _run, mesh):
            results.append((found, records))
    return results


def _load(model: Transformer, weights: WeightSource) -> None:
    for parameter in model.parameters():
        placement_of(parameter).fill(parameter.detach().view(-1), 0, weights)


@torch.no_grad()
def _run(forward_steps: Sequence[Callable[[None], object]]) -> None:
    for forward_step in forward_steps:
        forward_step(None)
