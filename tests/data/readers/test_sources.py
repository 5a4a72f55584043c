from pathlib import Path

import pytest

from pulse_train.data.dataset.account import account
from pulse_train.errors import UserError
from tests.data.chat_styles import chat_tokenizer
from tests.data.helpers import chat, samples_of
from tests.support.dialogues import write_jsonl


def numbered(path, count, start=0):
    path.parent.mkdir(exist_ok=True, parents=True)
    return write_jsonl(path, [{"text": f"word {n}"} for n in range(start, start + count)])


def lines(corpus):
    return [int(sample.origin.rpartition(":")[2]) for sample in corpus]


def test_split_divides_each_source_by_its_shares_whatever_the_seed(load, tmp_path):
    paths = numbered(tmp_path / "a", 200), numbered(tmp_path / "b", 100, start=200)
    data = load(*paths, split="90,6,4")
    sets = data.train, data.valid["validation"], data.test["test"]
    sizes = [[own["samples"] for own in account(corpus)["sources"].values()] for corpus in sets]
    assert sizes == [[180, 90], [12, 6], [8, 4]]
    assert len({sample.origin for corpus in sets for sample in corpus}) == 300
    other = load(*paths, split="0.9,0.06,0.04", seed=7)
    assert samples_of(other.test["test"]) == samples_of(data.test["test"])
    assert list(load(*paths, split="9,1", valid_data_path=[paths[0]]).corpora()) == [
        "train",
        "validation",
        "validation-split",
    ]


def test_split_keeps_duplicates_and_the_samples_of_one_record_together(load, tmp_path):
    records = [{"messages": chat("a", "b", "c", f"word {n}")} for n in range(20)] * 2
    data = load(
        write_jsonl(tmp_path / "d", records), tokenizer=chat_tokenizer("qwen3"), split="3,1"
    )
    train, valid = ([(line - 1) % 20 for line in lines(c)] for c in data.corpora().values())
    assert not set(train) & set(valid) and (len(train), len(valid)) == (60, 20)


def test_named_sets_gather_their_paths(load, tmp_path):
    a, b, c = (numbered(tmp_path / name, n) for name, n in (("a", 1), ("b=1", 2), ("c", 4)))
    data = load(a, valid_data_path=[f"x={a}", b, f"x={c}"], test_data_path=[c])
    sizes = {name: len(corpus) for name, corpus in data.corpora().items()}
    assert sizes == {"train": 1, "x": 5, "validation": 2, "test": 4}


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (["0.5", "a", "b"], {}, "one weight before it"),
        (["a", "0.5"], {}, "one weight before it"),
        (["0", "a", "1", "b"], {}, "must be above 0"),
        (["a", "a"], {}, "given twice"),
        (["a"], {"split": "98;2"}, "as in 98,1,1"),
        (["a"], {"split": "0,1"}, "nothing to train on"),
        (["a"], {"split": "1,1,1"}, "only 2 different records"),
        (["a"], {"valid_data_path": ["train=b"]}, "Two sets are called train"),
        (["a"], {"valid_data_path": ["0.5", "b"]}, "takes no weight"),
        ([], {"train_datasets": ["wiki"]}, "needs --datasets-file"),
    ],
)
def test_mistakes_in_the_paths_are_named(load, tmp_path, monkeypatch, paths, options, message):
    monkeypatch.chdir(tmp_path)
    numbered(tmp_path / "a", 2), numbered(tmp_path / "b", 2)
    with pytest.raises(UserError, match=message):
        load(*paths, **options)


TABLE = """
splits = ["train", "dev"]
root = "{DATA_DIR}/{name}"
doc = "{name}-{split}"
encoded = "encoded-{split}"
"""


@pytest.fixture
def registered(load, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "store"))
    for name, count in (("wiki/wiki-train", 10), ("wiki/wiki-dev", 3), ("web/web-train", 40)):
        numbered(tmp_path / f"store/{name}.jsonl", count)

    def run(*names, text=f"[wiki]{TABLE}[web]{TABLE}", **options):
        (tmp_path / "sets.toml").write_text(text)
        return load(datasets_file=tmp_path / "sets.toml", train_datasets=list(names), **options)

    return run


def test_the_registrys_number_keeps_the_first_fraction_and_is_no_weight(registered):
    data = registered("1:wiki", "0.1:web", valid_datasets=["wiki"])
    assert data.train.source_names == ["wiki", "web"] and data.train.weights is None
    assert lines(data.train) == [*range(1, 11), 1, 2, 3, 4]
    assert account(data.train)["not_read"] == 36 and len(data.valid["wiki"]) == 3


def test_the_registry_prefers_the_encoded_folder(registered, tmp_path):
    import datasets

    encoded = datasets.Dataset.from_dict({"input_ids": [[7, 8]], "labels": [[-100, 8]]})
    encoded.save_to_disk(tmp_path / "store/wiki/encoded-train")
    assert samples_of(registered("wiki").train) == [([7, 8], [0, 1])]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wikki", f"[wiki]{TABLE}", "Did you mean wiki"),
        ("2:wiki", f"[wiki]{TABLE}", "at most 1"),
        ("news", f"[news]{TABLE}", "there is no .*encoded-train and no .*news-train.jsonl"),
        ("wiki", f"[wiki]{TABLE}rot = 1", "unknown key rot. Did you mean root"),
        ("wiki", '[wiki]\nsplits = ["dev"]\ndoc = "a"', "no train split"),
        ("wiki", '[wiki]\nsplits = ["train"]\ndoc = "{year}"', "holds {year}"),
        ("wiki", "[wiki", "not valid TOML"),
    ],
)
def test_mistakes_in_the_registry_are_named(registered, name, text, message):
    with pytest.raises(UserError, match=message):
        registered(name, text=text)


def test_the_example_registry_names_the_sample_data(load, monkeypatch):
    monkeypatch.delenv("DATA_DIR", raising=False)
    file = Path(__file__).parents[3] / "data/datasets.toml"
    data = load(datasets_file=file, train_datasets=["0.5:dialogues"], valid_datasets=["dialogues"])
    assert (len(data.train), len(data.valid["dialogues"])) == (32, 12)


def test_a_split_of_one_share_is_not_taken_for_the_share_to_hold_out(load):
    with pytest.raises(UserError, match=r"--split 0.1 holds nothing out"):
        load("unread", split="0.1")
