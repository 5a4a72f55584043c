"""The scheduler's books, with random prompts whose replies end in a random order."""

import random

import pytest

from pulse_train.generation.cache import CacheSize
from pulse_train.generation.scheduler import Prompt, Scheduler


@pytest.mark.parametrize("seed", range(20))
def test_every_reply_runs_once_in_a_place_of_its_own(seed):
    draw = random.Random(seed)
    size = CacheSize(replies=draw.randint(1, 9), tokens=draw.randint(30, 120))
    prompts = [
        Prompt(index, [0] * draw.randint(1, 21), range(draw.randint(1, 12)), draw.randint(1, 10))
        for index in range(25)
    ]
    expected = [(prompt.request, number) for prompt in prompts for number in prompt.waiting]
    # This one fits only if every span has come back.
    prompts.append(Prompt(25, [0] * size.tokens, range(1), 1))
    scheduler, computed, ended = Scheduler(prompts, draw.randint(1, 3), size), [], []
    while True:
        computed += [prompt for admitted in scheduler.admit() for prompt in admitted.prompts]
        if scheduler.idle:
            break
        for stream in scheduler.streams:
            replies = list(stream.running.values())
            owners = [*replies, *{reply.prompt for reply in replies}]
            places = [place for owner in owners for place in owner.span]
            assert len(places) == len(set(places)) and set(places) <= set(range(size.tokens))
            assert len(replies) <= size.replies
            assert all(len(reply.span) == reply.prompt.room for reply in replies)
            waiting = {reply.prompt.slot for reply in replies if reply.prompt.waiting}
            assert waiting.isdisjoint(stream.running)
            for reply in draw.sample(replies, draw.randint(0, len(replies))):
                stream.end(reply.slot)
                ended.append((reply.prompt.request, reply.number))
    assert sorted(ended) == [*expected, (25, 0)]
    assert sorted(computed, key=lambda prompt: prompt.request) == prompts


def test_the_streams_get_equally_many_prompts():
    prompts = [Prompt(index, [0] * 5, range(2), 4) for index in range(6)]
    admitted = Scheduler(prompts, 3, CacheSize(replies=64, tokens=1000)).admit()
    assert [len(each.prompts) for each in admitted] == [2, 2, 2]
