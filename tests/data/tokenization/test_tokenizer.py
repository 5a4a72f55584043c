"""Our tokenizer gives the ids that transformers gives, whatever the pipeline."""

import random

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from pulse_train import UserError
from pulse_train.data.tokenization import tokenizer as tokenizer_module
from pulse_train.data.tokenization.tokenizer import MARK_END, MARK_START, Tokenizer, load_tokenizer
from tests.support.sentencepiece_model import sentencepiece_model
from tests.support.tokenizers import make_tokenizer

PIECES = [*"      \n\r\t\xa0aabbAB12./'é中🙂▁\u0301\0", "'s", "<t>", MARK_START, MARK_END]
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)
PIPELINES = {
    "GPT-2": {"pre_tokenizer": BYTE_LEVEL},
    "a space before each text": {"pre_tokenizer": pre_tokenizers.ByteLevel()},
    "Llama 2": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False)},
    "a prepending normalizer": {"pre_tokenizer": None, "normalizer": normalizers.Prepend("a")},
    "a stripping token": {"pre_tokenizer": BYTE_LEVEL, "added": AddedToken("<t>", rstrip=True)},
}


def random_texts(seed, more=()):
    chance, pieces = random.Random(seed), [*PIECES, *more]
    return ["".join(chance.choices(pieces, k=chance.randrange(25))) for _ in range(1000)]


def train_tokenizer(pre_tokenizer, normalizer=None, added="<t>"):
    backend = Backend(models.BPE(unk_token="<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "</s>"], show_progress=False)
    backend.train_from_iterator(random_texts(seed=0), trainer)
    backend.add_tokens([added])
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")


def assert_same_ids_as_transformers(tokenizer):
    texts = random_texts(seed=1, more=[tokenizer.pretrained.eos_token, "ж"])
    ours = tokenizer.encode([tokenizer.mark_special_tokens(text) for text in texts])
    expected = tokenizer.pretrained(texts, add_special_tokens=False).input_ids
    assert [ids.tolist() for ids in ours] == expected


@pytest.mark.parametrize("name", PIPELINES)
def test_a_marker_gives_the_same_ids_as_its_special_token(name):
    assert_same_ids_as_transformers(Tokenizer(train_tokenizer(**PIPELINES[name])))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers_give_their_own_ids(hub_tokenizer, name):
    assert_same_ids_as_transformers(hub_tokenizer(name))


def test_a_special_token_in_a_unigram_vocabulary_stays_text():
    pieces = ["<unk>", "</s>", *"</s>a"]
    backend = Backend(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="</s>"
    )
    tokenizer = Tokenizer(pretrained)
    encoded = tokenizer.encode(["a</s>", "", "a" + tokenizer.marker(1)])
    assert [ids.tolist() for ids in encoded] == [[6, 2, 3, 4, 5], [], [6, 1]]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("name", ["tokenizer.model", "spiece.bin"])
def test_a_sentencepiece_file_gives_the_ids_of_sentencepiece(tmp_path, kind, name):
    (tmp_path / name).write_bytes(sentencepiece_model(kind))
    reference = SentencePieceProcessor(model_proto=sentencepiece_model(kind))
    texts = [text.replace("▁", "") for text in random_texts(seed=2, more=["the", "other", "</s>"])]
    for path in [tmp_path / name, *[tmp_path] * (name == "tokenizer.model")]:
        tokenizer = load_tokenizer(str(path), "--tokenizer")
        assert [ids.tolist() for ids in tokenizer.encode(texts)] == reference.encode(texts)
        assert (tokenizer.bos_id, tokenizer.eos_id) == (reference.bos_id(), reference.eos_id())


def test_a_sentencepiece_file_that_converts_to_other_ids_is_refused(tmp_path, monkeypatch):
    convert = tokenizer_module.auto_tokenizer

    def convert_wrongly(folder):
        pretrained = convert(folder)
        pretrained.backend_tokenizer.normalizer = normalizers.Lowercase()
        return pretrained

    monkeypatch.setattr(tokenizer_module, "auto_tokenizer", convert_wrongly)
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    with pytest.raises(UserError, match=r"gives other ids\. Upgrade transformers"):
        load_tokenizer(str(tmp_path / "tokenizer.model"), "--tokenizer")


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "tokenizer.json").open("wb") as file:
        file.truncate(tokenizer_module.MAX_TOKENIZER_BYTES + 1)
    for path in (tmp_path, tmp_path / "tokenizer.json"):
        with pytest.raises(UserError, match=r"tokenizer\.json is larger than the limit"):
            load_tokenizer(str(path), "--tokenizer")


def test_a_tokenizer_json_is_read_with_its_config_or_with_the_usual_names(tmp_path):
    pretrained = make_tokenizer("sentencepiece")
    pretrained.eos_token = "<unk>"
    pretrained.save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path / "tokenizer.json"), "--tokenizer").eos_id == 0
    file = (tmp_path / "tokenizer.json").rename(tmp_path / "mine.json")
    alone = load_tokenizer(str(file), "--tokenizer")
    assert alone.fingerprint == Tokenizer(make_tokenizer("sentencepiece")).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "neither a SentencePiece model nor"),
        ("some words", "neither a SentencePiece model nor"),
        ("{}", "does not load"),
        (Backend(models.BPE({"a": 0}, [])).to_str(), "Set eos_token"),
    ],
    ids=["empty", "text", "other JSON", "no EOS"],
)
def test_a_file_that_is_no_usable_tokenizer_is_refused(tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    with pytest.raises(UserError, match=f"--tokenizer .*file: .*{message}"):
        load_tokenizer(str(tmp_path / "file"), "--tokenizer")
