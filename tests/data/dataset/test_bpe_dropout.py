import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models
from transformers import PreTrainedTokenizerFast

from pulse_train.data.dataset.sampler import DataPosition, StepSampler
from pulse_train.data.tokenization.tokenizer import Tokenizer
from pulse_train.errors import UserError
from tests.data.dataset.test_sampler import walk
from tests.data.helpers import label_ids, samples_of, text_of, trained_texts
from tests.support.dialogues import random_dialogues, real_file, write_jsonl
from tests.support.tokenizers import KINDS, make_tokenizer


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "d", [*random_dialogues(40), {"text": "the word 北京 " * 30}])


def by_origin(steps):
    return {sample.origin: sample for step in steps for sample in step}


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_changes_the_tokens_and_neither_the_text_nor_what_is_trained(load, path, kind):
    tokenizer = Tokenizer(make_tokenizer(kind))
    plain = load(path, tokenizer=tokenizer).train
    drawn = by_origin(
        walk(StepSampler(load(path, tokenizer=tokenizer, bpe_dropout=0.3).train, 4096, 1, 0), 1)
    )
    for sample in plain:
        dropped = drawn[sample.origin]
        assert text_of(dropped.ids.tolist(), tokenizer) == text_of(sample.ids.tolist(), tokenizer)
        assert trained_texts(dropped, tokenizer) == trained_texts(sample, tokenizer)
    assert sum(len(sample.ids) for sample in drawn.values()) > 1.1 * plain.lengths.sum()


def test_dropout_of_1_leaves_single_characters(load, tmp_path, tokenizer):
    corpus = load(write_jsonl(tmp_path / "d", [{"text": "the word"}]), bpe_dropout=1).train
    ids = StepSampler(corpus, 4096, 1, 0).step(DataPosition()).samples[0].ids.tolist()
    assert [text_of([id], tokenizer) for id in ids] == [*"the word", "</s>"]


@pytest.mark.parametrize("overlong", ["split", "truncate"])
@pytest.mark.parametrize("probability", [0.1, 0.9])
def test_longer_samples_still_fit_their_packs_and_lose_no_label(
    load, path, tokenizer, overlong, probability
):
    options = {"seq_length": 40, "overlong": overlong}
    corpus = load(path, bpe_dropout=probability, **options).train
    assert label_ids(corpus) == label_ids(load(path, **options).train)
    steps = walk(StepSampler(corpus, 40, 1, 0), 2)
    assert max(sum(len(sample.ids) for sample in step) for step in steps) <= 41
    if overlong == "split":
        windows = [s for step in steps for s in step if s.origin.endswith(":41")]
        plain = [s for s in corpus if s.origin.endswith(":41")]
        assert len(label_ids(windows)) > 2 * len(label_ids(plain))


def test_dropout_is_new_in_each_epoch_and_the_same_after_a_restart(load, path):
    def epoch(number, seed=0, batch_size=2):
        plan = StepSampler(load(path, bpe_dropout=0.3).train, 4096, batch_size, seed)
        return {origin: s.ids.tolist() for origin, s in by_origin(walk(plan, 1, number)).items()}

    assert epoch(5) == epoch(5, batch_size=1)
    assert epoch(5) != epoch(6) and epoch(5) != epoch(5, seed=1)


def test_what_is_scored_has_no_dropout(load, path):
    data, plain = (load(path, split="3,1", seq_length=60, bpe_dropout=p) for p in (0.5, 0))
    assert samples_of(data.valid["validation"]) == samples_of(plain.valid["validation"])
    assert samples_of(load(path, bpe_dropout=0.5).train) == samples_of(load(path).train)


def test_text_grows_about_as_under_the_librarys_own_dropout(load, hub_tokenizer):
    path, tokenizer = real_file("c4_demo.jsonl"), hub_tokenizer()
    corpus = load(path, tokenizer=tokenizer, bpe_dropout=0.1, seq_length=10**5).train
    ours = sum(len(s.ids) for step in walk(StepSampler(corpus, 10**5, 1, 0), 1) for s in step)
    library = Backend.from_str(tokenizer.pretrained.backend_tokenizer.to_str())
    library.model.dropout = 0.1
    texts = [json.loads(line)["text"] for line in path.open()]
    assert ours == pytest.approx(sum(map(len, library.encode_batch_fast(texts))), rel=0.05)


def test_a_tokenizer_without_merges_is_refused(load, path):
    backend = Backend(models.WordLevel({"</s>": 0, "<unk>": 1}, "<unk>"))
    pretrained = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    with pytest.raises(UserError, match="needs a plain BPE tokenizer"):
        load(path, tokenizer=Tokenizer(pretrained), bpe_dropout=0.1)
