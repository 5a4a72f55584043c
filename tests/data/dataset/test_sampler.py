import hashlib
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from pulse_train.cli import dispatch
from pulse_train.data.dataset import epoch as epoch_module
from pulse_train.data.dataset.packing import best_fit
from pulse_train.data.dataset.sampler import DataPosition, StepSampler
from tests.support.dialogues import random_dialogues, real_file, write_jsonl
from tests.support.megatron import write_index


def one_at_a_time(lengths, capacity):
    """The loads of the packs that the textbook's best-fit-decreasing makes."""
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [n for n, load in enumerate(loads) if load + length <= capacity]
        if fitting:
            loads[max(fitting, key=loads.__getitem__)] += length
        else:
            loads.append(length)
    return sorted(loads)


def test_packing_is_best_fit_decreasing():
    chance = random.Random(0)
    for _ in range(500):
        capacity = chance.choice([2, 9, 64, 70_000])
        longest = chance.randint(1, capacity)
        lengths = [chance.randint(1, longest) for _ in range(chance.randint(1, 80))]
        loads = np.bincount(best_fit(np.array(lengths), capacity), lengths)
        assert sorted(loads) == one_at_a_time(lengths, capacity)


def test_short_samples_fill_98_percent_of_their_packs(load, hub_tokenizer):
    corpus = load(
        real_file("short-train.jsonl.gz"), tokenizer=hub_tokenizer(), seq_length=2048
    ).train
    sampler = StepSampler(corpus, 2048, 1, 0)
    filled = sum(len(sample.ids) for step in walk(sampler, 1) for sample in step)
    assert sampler.packing_efficiency() == filled / (sampler.steps_in(1) * 2049) >= 0.98


def walk(sampler, epochs, start=0):
    steps, position = [], DataPosition(start)
    while position.epoch < start + epochs:
        step = sampler.step(position, len(steps) + 1)
        samples, position = step.samples, step.next
        steps.append(samples)
    return steps


def origins(steps):
    return [sample.origin for step in steps for sample in step]


@pytest.fixture
def corpus(load, tmp_path):
    return load(write_jsonl(tmp_path / "d", random_dialogues(90)), seq_length=150).train


@pytest.mark.parametrize("batch_size", [1, 5, 1000])
def test_each_epoch_holds_each_sample_once_in_an_order_of_its_own(corpus, batch_size):
    sampler = StepSampler(corpus, 150, batch_size, seed=1)
    first, second = walk(sampler, 1), walk(sampler, 1, start=1)
    assert sorted(origins(first)) == sorted(origins(second)) == sorted(origins([corpus]))
    assert origins(first) != origins(second)
    assert origins(first) != origins(walk(StepSampler(corpus, 150, batch_size, seed=2), 1))
    assert all(sum(len(sample.ids) for sample in step) <= 151 * batch_size for step in first)
    assert (
        sampler.steps_in(2) == len(first + second)
        and sampler.steps_in(0.5) == (len(first) + 1) // 2
    )
    assert list(sampler.passes(3 * len(first)).values()) == [3]


def test_a_step_is_found_without_reading_any_other(corpus, monkeypatch):
    expected = walk(StepSampler(corpus, 150, 2, 1), 1, start=10**9)[3]
    read, get = [], type(corpus).__getitem__
    monkeypatch.setattr(type(corpus), "__getitem__", lambda *a: read.append(a) or get(*a))
    step = StepSampler(corpus, 150, 2, 1).step(DataPosition(10**9, 6))
    assert origins([step.samples]) == origins([expected]) and len(read) == len(expected)
    assert step.next == (10**9, 8)


@pytest.fixture
def sources(tmp_path):
    def write(*sizes):
        return [
            write_jsonl(tmp_path / f"s{n}", [{"input_ids": [3] * (2 + i % 9)} for i in range(size)])
            for n, size in enumerate(sizes)
        ]

    return write


def test_weights_are_shares_of_the_samples_and_small_sources_repeat(load, sources):
    large, small = sources(700, 40)
    sampler = StepSampler(load(0.7, large, 0.3, small, seq_length=15).train, 15, 4, seed=0)
    for epoch in range(2):
        seen = Counter(origins(walk(sampler, 1, epoch)))
        assert Counter(n for origin, n in seen.items() if "s0:" in origin) == {1: 700}
        assert Counter(n for origin, n in seen.items() if "s1:" in origin) == {7: 20, 8: 20}
    assert sampler.passes(sampler.steps_in(1)) == {str(large): 1, str(small): 7.5}
    assert sampler.steps_in(3) == len(walk(sampler, 3))


def test_a_run_shorter_than_an_epoch_keeps_the_shares_and_repeats_nothing_early(load, sources):
    first, second = sources(4000, 1000)
    sampler = StepSampler(load(1, first, 1, second, seq_length=15).train, 15, 1, seed=0)
    early = [sample for step in walk(sampler, 1) for sample in step][:1500]
    assert abs(sum(sample.source for sample in early) - 750) < 20
    assert len({sample.origin for sample in early}) == 1500


def test_quotas_hold_for_any_weights(load, sources):
    chance = random.Random(0)
    for _ in range(15):
        sizes = [chance.randint(1, 30) for _ in range(chance.randint(2, 4))]
        weights = [chance.randint(1, 9) for _ in sizes]
        words = [word for pair in zip(weights, sources(*sizes), strict=True) for word in pair]
        steps = walk(StepSampler(load(*words, seq_length=15).train, 15, 3, seed=0), 1)
        drawn = Counter(sample.source for step in steps for sample in step)
        assert len(set(origins(steps))) == sum(sizes)
        assert min(drawn[n] - size for n, size in enumerate(sizes)) <= 1
        for n, weight in enumerate(weights):
            assert abs(drawn[n] - drawn.total() * weight / sum(weights)) < 1


@pytest.mark.parametrize(
    ("weights", "sizes", "digest"),
    [
        ((1, 1), (4000, 1000), "4b8062fe49ecc199"),
        ((3, 1, 5), (900, 7, 333), "c572d0bb9a39c418"),
        ((0.01, 1), (500, 100), "fba9cf64fef15535"),
    ],
)
def test_a_mixture_has_the_order_that_the_first_release_gave_it(
    load, sources, weights, sizes, digest
):
    """That release packed each epoch whole. The digests were recorded with it."""
    words = [word for pair in zip(weights, sources(*sizes), strict=True) for word in pair]
    sampler = StepSampler(load(*words, seq_length=15).train, 15, 100, seed=3)
    # Start in the middle, so that the first chunks are made after later ones.
    sampler.step(DataPosition(1, 600))
    steps = [[origin.rpartition("/")[2] for origin in origins([s])] for s in walk(sampler, 1, 1)]
    assert hashlib.sha256(repr(steps).encode()).hexdigest()[:16] == digest


@pytest.fixture
def packed(monkeypatch):
    """The sizes of the chunks that get packed."""
    sizes = []
    monkeypatch.setattr(
        epoch_module, "best_fit", lambda *a: sizes.append(len(a[0])) or best_fit(*a)
    )
    return sizes


@pytest.mark.parametrize("weight", ["0.0001", "1e-12", "1e-99"])
def test_an_endless_epoch_costs_only_the_steps_that_are_run(load, sources, packed, weight):
    """With 0.0001, the epoch has 200 million samples."""
    rare, usual = sources(20_000, 100)
    corpus = load(weight, rare, 1, usual, seq_length=15).train
    tracemalloc.start()
    sampler = StepSampler(corpus, 15, 8, 0)
    steps, passes = sampler.steps_in(1), sampler.passes(3)
    assert sampler.steps_before(DataPosition(0, 24), 3) == 3
    step = sampler.step(DataPosition(0, 24))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6 and sum(packed) < 1_500_000
    # A sample has 5.96 tokens on average, and a step has room for 8 * 16.
    assert steps == pytest.approx(20_000 / float(weight) * 5.96 / 128, rel=0.03)
    assert passes[str(usual)] == pytest.approx(3 * 128 / 596, rel=0.03)
    assert step.next == (0, 32) and len(step.samples) > 8


def test_a_long_epoch_keeps_the_quotas_and_resumes_anywhere(load, sources, monkeypatch):
    monkeypatch.setattr(epoch_module, "LONG_EPOCH", 500)
    monkeypatch.setattr(epoch_module, "_EXAMPLES_IN_A_CHUNK", 64)
    large, small = sources(700, 40)
    corpus = load(0.7, large, 0.3, small, seq_length=15).train
    steps = walk(StepSampler(corpus, 15, 7, 0), 1)
    assert Counter(Counter(origins(steps)).values()) == {1: 700, 7: 20, 8: 20}
    again = StepSampler(corpus, 15, 7, 0)
    for number in reversed(range(len(steps))):
        assert origins([again.step(DataPosition(0, 7 * number)).samples]) == origins(
            [steps[number]]
        )


def test_the_length_of_many_epochs_is_found_from_the_first_ones(load, sources, packed):
    first, second = sources(70, 45)
    sampler = StepSampler(load(1, first, 1, second, seq_length=15).train, 15, 1, 0)
    assert sampler.steps_in(10**9) > 10**9 and len(packed) == 32
    assert sampler.steps_in(32) == len(walk(sampler, 32))
    assert sampler.steps_in(100, exactly=True) == len(walk(sampler, 100))
    assert sampler.steps_in(1000) == pytest.approx(sampler.steps_in(1000, exactly=True), rel=0.005)


@pytest.mark.parametrize("prepared", [False, True])
def test_weights_over_bin_files_are_shares_of_the_tokens(load, tokenizer, tmp_path, prepared):
    short = write_index(tmp_path / "short", [[5] * (3 + n % 5) for n in range(300)])
    long = write_index(tmp_path / "long", [[6] * (20 + n) for n in range(50)])
    words = [0.7, short, 0.3, long]
    if prepared:
        tokenizer.pretrained.save_pretrained(tmp_path / "tokenizer")
        flags = ["--model", tmp_path / "tokenizer", "--output", tmp_path / "prepared"]
        dispatch(["data", "prepare", *map(str, [*flags, "--data-path", *words])])
        words = [tmp_path / "prepared"]

    def share(size, *words, **options):
        corpus = load(*words, seq_length=31, **options).train
        samples = [sample for step in walk(StepSampler(corpus, 31, 4, 0), 1) for sample in step]
        return sum(size(s) for s in samples if s.source == 0) / sum(map(size, samples))

    assert share(lambda sample: len(sample.ids), *words) == pytest.approx(0.7, abs=0.005)


def test_a_ramp_up_cuts_the_same_packs_into_growing_steps(corpus):
    packs = [walk(StepSampler(corpus, 150, 1, 1), 1, epoch) for epoch in range(3)]
    sampler, expected = StepSampler(corpus, 150, 7, 1, rampup=[1, 2, 150]), []
    for epoch in packs:
        while epoch:
            size = sampler.batch_sizes.of_step(len(expected) + 1)
            expected.append(origins(epoch[:size]))
            del epoch[:size]
    assert [origins([step]) for step in walk(sampler, 3)] == expected
    assert sampler.steps_in(3) == len(expected)
    position = DataPosition()
    for taken in range(len(expected)):
        assert sampler.steps_before(position, taken) == taken
        position = sampler.step(position, taken + 1).next
