"""`train_data`, `valid_data` and `data`: each kind of table gives what its file would."""

import datetime
import json

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

from pulse_train import EvalConfig, TrainConfig, UserError, evaluate, train
from pulse_train.cli import dispatch
from pulse_train.config.data import DataOptions
from pulse_train.data.dataset.account import set_aside
from pulse_train.data.dataset.loading import load_data
from pulse_train.data.readers.in_memory import given_data
from pulse_train.data.readers.sources import find_sources, with_given
from pulse_train.data.tokenization.tokenizer import load_tokenizer
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.runs import assert_same_run

ROWS = random_dialogues(24)
MIXED = [
    {"prompt": "one word", "completion": 4},
    {"text": "NaN \u2028 时间\r\nthe time"},
    {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
]


@pytest.fixture(scope="module")
def loaded(tiny):
    tokenizer = load_tokenizer(tiny["model"])

    def load(data=None, **settings):
        options = DataOptions(template="pulse", **settings)
        with given_data("train_data", data) as given:
            sources = with_given(find_sources(options, given), given)
            return load_data(options, tokenizer, 96, sources).train

    return load


def samples(corpus):
    return [(corpus[n].ids.tolist(), corpus[n].trained.tolist()) for n in range(len(corpus))]


def without_files(tiny, **changes):
    return TrainConfig(**tiny | {"data_path": [], "valid_data_path": []} | changes)


def dataset(rows=ROWS):
    return datasets.Dataset.from_list(rows)


def shouted(batch):
    return {"text": [text.upper() for text in batch["instruction"]]}


ORDER = np.random.default_rng(3).permutation(24)
TABLES = {
    "list": lambda: (ROWS, ROWS),
    "Dataset": lambda: (dataset(), ROWS),
    "selected": lambda: (dataset().select([7, 2, 2]), [ROWS[7], ROWS[2], ROWS[2]]),
    "sliced": lambda: (dataset().select(range(5, 9)), ROWS[5:9]),
    "filtered": lambda: (dataset().filter(lambda _, n: n % 3 == 0, with_indices=True), ROWS[::3]),
    "shuffled": lambda: (dataset().shuffle(seed=3), [ROWS[n] for n in ORDER]),
    "torch format": lambda: (dataset(MIXED[2:]).with_format("torch"), MIXED[2:]),
    "hidden columns": lambda: (
        dataset([{"text": "one", **ROWS[0]}]).with_format(None, columns=["text"]),
        [{"text": "one"}],
    ),
    "transform": lambda: (
        dataset().with_transform(shouted),
        [{"text": row["instruction"].upper()} for row in ROWS],
    ),
    "class labels": lambda: (
        dataset([{"prompt": "one", "completion": "word"}]).class_encode_column("completion"),
        [{"prompt": "one", "completion": "word"}],
    ),
    "arrays of dicts in cells": lambda: (dataset().to_pandas(), ROWS),
    "reordered frame": lambda: (pd.DataFrame(ROWS).iloc[ORDER], [ROWS[n] for n in ORDER]),
    "empty cells": lambda: (pd.DataFrame(MIXED), MIXED),
    "pandas' NA": lambda: (pd.DataFrame(MIXED).convert_dtypes(), MIXED),
    "NaN in dicts": lambda: ([MIXED[1] | {"prompt": np.nan, "completion": pd.NaT}], MIXED[1:2]),
    "arrays and dates": lambda: (
        [
            {
                "input_ids": np.array([5, 6, 7]),
                "labels": torch.tensor([-100, 6, 7]),
                "created": datetime.date(2020, 1, 1),
            }
        ],
        MIXED[2:],
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_the_samples_of_its_rows_in_a_file(loaded, tmp_path, kind):
    table, rows = TABLES[kind]()
    expected = loaded(data_path=[write_jsonl(tmp_path / "rows.jsonl", rows)])
    assert len(expected) >= len(rows)
    assert samples(loaded(table, data_encoding="utf-16")) == samples(expected)


@pytest.mark.parametrize("table", [list, pd.DataFrame, dataset])
def test_a_bad_record_is_named_by_its_argument_and_row(loaded, table):
    rows = [{"text": "one"}, {"text": "two"}, {"text": None}]
    with pytest.raises(UserError, match=r"^train_data:3 \(the row at index 2\): "):
        loaded(table(rows))
    (record,) = set_aside(loaded(table(rows), skip_bad_records=True))
    assert (record["file"], record["line"]) == ("train_data", 3)


def test_a_weight_of_nan_is_refused_unless_it_is_an_empty_cell(loaded):
    question, reply = {"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}
    for record in (
        {"messages": [question, reply], "weight": np.nan},
        {"messages": [question, reply | {"weight": np.nan}]},
    ):
        with pytest.raises(UserError, match="nan"):
            loaded([record])
    assert len(loaded(pd.DataFrame([{"text": "one", "weight": 0.5}, {"text": "two"}]))) == 2


def test_a_value_that_is_no_data_is_set_aside_and_never_trained_as_its_repr(loaded):
    endless = []
    endless.append(endless)
    rows = [{"text": "one"}, "two", {"text": b"three"}, {"text": endless}, {"text": "\ud800"}]
    corpus = loaded(rows, skip_bad_records=True)
    messages = {record["line"]: record["message"] for record in set_aside(corpus)}
    assert len(corpus) == 1
    assert list(messages) == [2, 3, 4, 5]
    assert "is a str" in messages[2]
    assert "holds a bytes" in messages[3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_data": "rows.jsonl"}, "goes to the config's data_path"),
        ({"train_data": datasets.DatasetDict(train=dataset())}, r"\['train'\].*choose one"),
        ({"train_data": iter(ROWS)}, "Make a list of it"),
        ({"train_data": dataset().to_iterable_dataset()}, "Make a list of it"),
        ({"train_data": dataset().select([])}, "train_data is empty"),
        ({"train_data": ROWS, "valid_data": {"maths": []}}, r"valid_data\['maths'\] is empty"),
        ({"train_data": pd.DataFrame([["a", "b"]], columns=["text"] * 2)}, "two columns called"),
    ],
)
def test_what_is_no_table_is_refused_before_anything_is_written(tiny, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        train(without_files(tiny, save=tmp_path / "run"), **arguments)
    assert not (tmp_path / "run").exists()


def test_data_is_given_once(tiny, tmp_path):
    with pytest.raises(UserError, match="either train_data or the config's data_path"):
        train(TrainConfig(**tiny, save=tmp_path), train_data=ROWS)
    with pytest.raises(UserError, match="both have a set called validation"):
        train(TrainConfig(**tiny, save=tmp_path), valid_data=ROWS)
    with pytest.raises(UserError, match="--data-path is required"):
        dispatch(["train", "--model", tiny["model"], "--save", str(tmp_path)])


def test_a_run_resumes_on_the_same_content_in_any_form_and_on_no_other(tiny, tmp_path):
    whole = train(TrainConfig(**tiny, save=tmp_path / "files"))
    config, valid = without_files(tiny, save=tmp_path / "run"), random_dialogues(5, seed=1)
    stopping = without_files(tiny, save=tmp_path / "run", exit_interval=2)
    assert not train(stopping, train_data=dataset(), valid_data=valid).finished
    with pytest.raises(UserError, match=r"Changed since .*: the data"):
        train(config, train_data=dataset().shuffle(seed=3), valid_data=valid)
    result = train(config, train_data=pd.DataFrame(ROWS), valid_data=dataset(valid))
    assert_same_run(tmp_path / "run", tmp_path / "files", 0)
    account = json.loads((tmp_path / "run" / "data.json").read_text())
    assert list(account["sets"]["train"]["sources"]) == ["train_data"]

    (score,) = evaluate(EvalConfig(model=result.model, seq_length=96), data=pd.DataFrame(valid))
    assert score.loss == pytest.approx(whole.history[-1]["loss"], abs=1e-5)


def test_validation_sets_go_by_their_names_and_before_those_of_the_config(tiny, tmp_path):
    config = TrainConfig(**tiny | {"train_iters": 0}, save=tmp_path)
    history = train(config, valid_data={"one": ROWS[:1], "two": dataset(ROWS[:2])}).history
    assert [entry["name"] for entry in history] == ["one", "two", "validation"]
    assert history[0]["samples"] < history[1]["samples"]
