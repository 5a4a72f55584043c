"""`pulse-train eval`, as one of its ranks runs it. It needs no engine."""

import sys
from collections.abc import Callable, Sequence

import torch

from pulse_train.config.runs import EvalConfig
from pulse_train.data.loading import load_data
from pulse_train.model.llama import Llama
from pulse_train.model.origin import find_origin
from pulse_train.model.placement import placement_of
from pulse_train.model.weights import DTYPES
from pulse_train.parallel.grid import Grid, join_world
from pulse_train.parallel.layout import Layout
from pulse_train.results import Score
from pulse_train.training.defaults import with_defaults
from pulse_train.training.planned import Dealer
from pulse_train.training.scoring import score


def evaluate_as_rank(config: EvalConfig) -> list[Score]:
    with join_world(config) as world:
        with world.together():
            origin = find_origin(config)
            architecture = origin.architecture
            config = with_defaults(config, origin, world.device)
            assert config.seq_length is not None
            layout = Layout(world.size, config.tensor_model_parallel_size)
            layout.check(1, architecture.heads)
            data = load_data(config, origin.tokenizer, config.seq_length)
            weights = origin.weights
        for line in data.describe():
            world.say(line.replace("train:", "data:", 1), file=sys.stderr)
        grid = Grid(world, layout, config.sequence_parallel)
        model = Llama(
            origin.blueprint(tp=grid.tp, dtype=DTYPES[config.precision], device=world.device)
        )
        for parameter in model.parameters():
            placement_of(parameter).fill(parameter.detach().view(-1), 0, weights)
        dealer = Dealer(model.eval(), config, grid)
        sets = [("data", data.train), *data.valid.items(), *data.test.items()]
        scores = (score(name, dealer.stretches(corpus), _run, grid) for name, corpus in sets)
        return list(filter(None, scores))


@torch.no_grad()
def _run(jobs: Sequence[Callable[[None], object]]) -> None:
    for job in jobs:
        job(None)
