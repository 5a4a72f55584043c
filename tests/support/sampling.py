"""Prompts for the sampler, and its replies as examples for the training pass."""

import numpy as np

from pulse_train.data.dataset.example import Example, Sample
from pulse_train.generation.requests import Request
from tests.support.models import SIZES


def random_requests(*lengths):
    random = np.random.default_rng(0)
    prompts = (random.integers(0, SIZES["vocab_size"], length).tolist() for length in lengths)
    return [Request(ids, key) for key, ids in enumerate(prompts)]


def reply_example(prompt, reply):
    ids = np.array([*prompt, *reply])
    return Example((Sample(ids, np.arange(len(ids)) >= len(prompt)),))
