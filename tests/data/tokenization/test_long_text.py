"""A long text is tokenized in windows, with the ids of the whole and in modest memory."""

import json
import random
import subprocess
import sys

import pytest
from tokenizers import pre_tokenizers

from pulse_train.data.tokenization import long_text
from pulse_train.data.tokenization.tokenizer import Tokenizer
from pulse_train.errors import UserError
from tests.data.tokenization.test_tokenizer import PIPELINES, random_texts, train_tokenizer
from tests.support.tokenizers import KINDS, WORDS, make_tokenizer


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 1024)
    monkeypatch.setattr(long_text, "_STRETCH", 128)


@pytest.mark.parametrize("name", [*PIPELINES, *KINDS])
def test_windows_give_the_ids_of_the_whole_text(small_windows, name):
    pretrained = make_tokenizer(name) if name in KINDS else train_tokenizer(**PIPELINES[name])
    tokenizer = Tokenizer(pretrained)
    mixed = "".join(random_texts(seed=3, more=["</s>", "ж"]))
    texts = [mixed, "short", "x" + "a" * 4001, " " * 4000 + "b", "ab" * 2000, "ж" * 3000 + "the"]
    ours = tokenizer.encode([tokenizer.mark_special_tokens(text) for text in texts])
    assert [ids.tolist() for ids in ours] == pretrained(texts, add_special_tokens=False).input_ids


def test_a_run_that_is_one_unknown_token_has_a_limit(small_windows, monkeypatch):
    monkeypatch.setattr(long_text, "MAX_WINDOW", 4096)
    pretrained = train_tokenizer(pre_tokenizers.Whitespace())
    pretrained.backend_tokenizer.model.fuse_unk = True
    tokenizer = Tokenizer(pretrained)
    assert tokenizer.encode(["ж" * 3000])[0].tolist() == [pretrained.unk_token_id]
    with pytest.raises(UserError, match="over 4,096 characters"):
        tokenizer.encode(["ж" * 9000])


@pytest.mark.parametrize("limit", [5, 900, 10**6])
def test_a_long_text_is_shortened_as_a_whole_one(small_windows, tokenizer, limit):
    text = " ".join(random.Random(0).choices(WORDS, k=2000))
    expected = tokenizer.pretrained.decode(tokenizer.pretrained.encode(text)[:limit])
    assert tokenizer.shorten(text, limit) == expected


_GROWTH = """
import sys
from pulse_train.config.data import DataOptions
from pulse_train.data.dataset.loading import load_data
from pulse_train.data.tokenization.tokenizer import Tokenizer
from tests.support.tokenizers import make_tokenizer

def held(name):
    return int(next(l for l in open("/proc/self/status") if l.startswith(name)).split()[1]) << 10

tokenizer = Tokenizer(make_tokenizer())
before = held("VmRSS")
data = load_data(DataOptions(data_path=[sys.argv[1]], data_cache_path=sys.argv[2]), tokenizer, 2048)
print(held("VmHWM") - before, data.train.labels.sum())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_long_record_takes_a_small_multiple_of_its_size(tmp_path):
    """In one piece, the tokenizer would take over 100 bytes for each character."""
    text = " ".join(random.Random(0).choices(WORDS, k=1_200_000))
    (tmp_path / "d.jsonl").write_text(json.dumps({"text": text}))
    command = [sys.executable, "-c", _GROWTH, tmp_path / "d.jsonl", tmp_path / "cache"]
    growth, labels = map(int, subprocess.check_output(command).split())
    assert labels >= 1_200_000 and growth < 50 * len(text)
