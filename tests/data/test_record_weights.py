"""A record's own weight multiplies its whole loss."""

import pytest
import torch

from pulse_train.data.batching.micro_batcher import MicroBatcher
from pulse_train.data.dataset.account import account
from pulse_train.errors import UserError
from pulse_train.losses.pairwise import Orpo
from tests.data.helpers import chat, samples_of, says
from tests.support.dialogues import write_jsonl

RECORDS = [
    {"messages": chat("a", "b", "c", "d")},
    {"instruction": "a", "output": "b"},
    {"text": "a b"},
    {"input_ids": [3, 4, 5]},
]


@pytest.fixture
def read(load, tmp_path):
    def run(*records, **options):
        return load(write_jsonl(tmp_path / "d.jsonl", records), **options).train

    return run


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("field", [{"weight": 2.5}, {"sample_weight": "2.5"}, {"Loss_Weight": 2.5}])
def test_the_weight_is_on_every_label_in_every_format(read, field, train_on):
    corpus = read(*(record | field for record in RECORDS), train_on=train_on)
    assert samples_of(corpus) == samples_of(read(*RECORDS, train_on=train_on))
    assert all(set(sample.label_weights) == {2.5} for sample in corpus)
    assert not account(corpus)["notes"]


def test_a_weight_of_0_sets_the_record_aside_and_1_changes_nothing(read):
    corpus = read(*(record | {"weight": weight} for record in RECORDS for weight in (0, 1)))
    assert account(corpus)["set_aside"] == {"no_labels": 4}
    assert corpus.fingerprint == read(*RECORDS).fingerprint


def test_it_multiplies_the_weights_of_messages_and_tokens(read):
    messages = [*chat("a", "b", "c"), says("assistant", "d", weight=3)]
    tokens = {"input_ids": [3, 4, 5], "weights": [0, 4, -1]}
    first, second = read({"messages": messages, "weight": 0.5}, tokens | {"weight": 0.5})
    assert first.label_weights[[0, -1]].tolist() == [0.5, 1.5]
    assert second.label_weights.tolist() == [2, -0.5]


def test_a_weight_that_is_no_number_is_refused_except_beside_a_text(read):
    with pytest.raises(UserError, match=r"d\.jsonl:1: weight must be a number.*weight=unused"):
        read(RECORDS[0] | {"weight": "0,5"})
    assert not read({"text": "a b", "weight": "3 kg"})[0].values


def test_it_multiplies_the_loss_of_a_pair(read):
    def loss(**more):
        corpus = read({"prompt": "a", "chosen": "b", "rejected": "c d"} | more, objective="orpo")
        (batch,) = MicroBatcher(99).arrange([corpus.example(0)], 0).micro_batches
        label_losses = torch.linspace(1, 2, int(batch.uses.max()) + 1)
        return Orpo().reduce(batch, label_losses)[0].item()

    assert loss(weight=3) == pytest.approx(3 * loss())
