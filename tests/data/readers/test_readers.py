import bz2
import csv
import gzip
import io
import json
import lzma
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from pulse_train.config.data import RecordOptions
from pulse_train.data.dataset.account import account
from pulse_train.data.readers import json_text, records
from pulse_train.data.readers.file_reader import FileReader
from pulse_train.data.readers.files import DataFile
from pulse_train.data.readers.megatron_index import MegatronIndex
from pulse_train.errors import UserError
from tests.data.helpers import TOOLS, samples_of, says, text_of, tool_chat
from tests.support.dialogues import write_jsonl

ROWS = [
    {"prompt": 'Say "hi", twice; now', "completion": "hi\nhi"},
    {"prompt": "café | 北京\tx", "completion": "🙂\u2028[1]"},
    {"prompt": "6 times 7?", "completion": "42"},
]
ROLES = ("user", "assistant")
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion"), **more):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n", **more)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


SAVED = {
    "bom": "\ufeff" + LINES,
    "joined with boms": "".join(f"\ufeff{line}\n" for line in LINES.split("\n")[:-1]),
    "crlf": LINES.replace("\n", "\r\n"),
    "cr": LINES.replace("\n", "\r"),
    "blank lines": "\n \n" + LINES.replace("\n", "\n\n"),
    "no last newline": LINES.rstrip(),
    "upper case": LINES.replace('"prompt"', '"PROMPT"'),
    "a number": LINES.replace('"42"', "42"),
    "utf-16": LINES.encode("utf-16"),
    "utf-32": LINES.encode("utf-32"),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "two arrays": json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:]),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "gzip": gzip.compress(LINES.encode()),
    "gzip of utf-16 csv": gzip.compress(table().encode("utf-16")),
    "zstd": zstd(LINES),
    "zstd in frames": zstd(LINES[:20]) + zstd(LINES[20:]),
    "gzip in members": gzip.compress(LINES[:2].encode()) + gzip.compress(LINES[2:].encode()),
    "bzip2": bz2.compress(LINES.encode()),
    "xz": lzma.compress(LINES.encode()),
    "parquet": parquet(ROWS),
    "csv": table(),
    "tsv": table("\t"),
    "semicolons": table(";"),
    "bars": table("|"),
    "csv from excel": "\ufeffsep=;\r\n" + table(";").replace("\n", "\r\n"),
    "csv with a title": "Our questions,\nMarch, 2025\n\n" + table() + ",\n",
    "csv all in quotes": table(header=(" Prompt", "COMPLETION"), quoting=csv.QUOTE_ALL),
}


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def clean(load, tmp_path_factory):
    return samples_of(load(write_jsonl(tmp_path_factory.mktemp("clean") / "d", ROWS)).train)


@pytest.mark.parametrize("name", ["data", "data.json", "data.csv", "data.txt", "data.gz"])
@pytest.mark.parametrize("form", SAVED)
def test_a_file_gives_the_clean_result_however_it_is_saved_and_named(
    load, tmp_path, clean, form, name
):
    # The shared cache would answer for a file with the same content, without reading it.
    data = load(save(tmp_path / name, SAVED[form]), data_cache_path=tmp_path / "cache")
    assert samples_of(data.train) == clean


@pytest.mark.parametrize("saved_as", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("named", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["Zürich is a city", "一 is one"])
def test_wide_text_without_a_byte_order_mark_is_refused_until_its_encoding_is_named(
    load, tmp_path, tokenizer, text, saved_as, named
):
    path = save(tmp_path / "d.txt", text.encode(saved_as))
    with pytest.raises(UserError, match=f"d.txt is not {named} text.*--data-encoding"):
        load(path, data_encoding=named)
    corpus = load(path, data_encoding=saved_as).train
    assert text_of(corpus[0].ids.tolist(), tokenizer) == f"{text}</s>"


def test_progress_follows_the_position_in_a_compressed_file(tmp_path):
    lines = np.random.default_rng(0).bytes(1 << 21).hex("\n", 64)
    path = save(tmp_path / "d", gzip.compress(lines.encode(), 1))
    reader = FileReader(DataFile("d", path), RecordOptions(), lambda _: False)
    progress = [reader.progress for _ in reader]
    assert progress == sorted(progress) and progress[-1] == pytest.approx(1, abs=0.01)
    assert progress[len(progress) // 2] == pytest.approx(0.5, abs=0.25)


def test_an_array_is_read_wherever_the_buffer_ends(monkeypatch):
    rows = [row | {"seen": False, "score": -1.5e3} for row in ROWS]
    for block in range(1, 40):
        monkeypatch.setattr(json_text, "_BLOCK", block)
        found = list(json_text.read_values(io.StringIO(json.dumps(rows, indent=1)), "d"))
        assert [(raw.line, json.loads(raw.value)) for raw in found] == list(
            zip((2, 8, 14), rows, strict=True)
        )


def test_a_field_may_change_its_type_on_row_20000(load, tmp_path, tokenizer):
    rows = [{"text": "a b", "id": n} for n in range(19_999)]
    corpus = load(write_jsonl(tmp_path / "d", [*rows, {"text": 1234, "id": "last"}])).train
    assert len(corpus) == 20_000 and corpus[-1].origin.endswith("d:20000")
    assert text_of(corpus[-1].ids.tolist(), tokenizer) == "1234</s>"
    with pytest.raises(UserError, match=r'd:20000: "text" must be a string, but is \{'):
        load(write_jsonl(tmp_path / "d", [*rows, {"text": {"en": "a"}}]))


def test_plain_text_is_a_sample_for_each_line_or_each_file(load, tmp_path, tokenizer):
    path = save(tmp_path / "d.txt", "text\r\n[1] a, b\r\n\r\n{x} c")

    def texts(**options):
        return [text_of(ids, tokenizer) for ids, _ in samples_of(load(path, **options).train)]

    assert texts() == ["text</s>", "[1] a, b</s>", "{x} c</s>"]
    assert texts(text_unit="file") == ["text\n[1] a, b\n\n{x} c</s>"]


@pytest.mark.parametrize(
    "content",
    [
        "text, it says\nand more\nand more\nand, more",
        "It was a day.\nShe read the title, text, and notes.\nThen she left, slowly, sadly.",
        "Hello, world\nBye, world",
        "Well, answer\nNo, never",
        "Contents\nOne\nTwo",
        "a b\0\nc d",
        "\0 starts this text",
    ],
)
def test_prose_is_not_taken_for_a_table_or_for_binary(load, tmp_path, tokenizer, content):
    corpus = load(save(tmp_path / "d", content)).train
    texts = [text_of(ids[:-1], tokenizer) for ids, _ in samples_of(corpus)]
    assert texts == content.split("\n")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("d.csv", "March, 2025\nid,text\n1,a\n", ["a"]),
        ("d.txt", "Our texts\nid,text\n1,a\n", ["a"]),
        ("d.tsv", "text\na, b\nc,\n", ["a, b", "c,"]),
        ("d.tsv", 'id\ttext\n1\t"if a:\n\tb"\n', ["if a:\n\tb"]),
        ("d.jsonl", '{"text": 1.10}\n{"text": 1e3}', ["1.10", "1e3"]),
    ],
)
def test_a_text_comes_as_it_was_typed(load, tmp_path, tokenizer, name, content, expected):
    corpus = load(save(tmp_path / name, content)).train
    assert [text_of(ids[:-1], tokenizer) for ids, _ in samples_of(corpus)] == expected


def test_a_table_with_unknown_columns_is_not_prose_unless_the_user_says_so(load, tmp_path):
    path = save(tmp_path / "d.txt", "question\tanswer\nq1\ta1\nq2\ta2\n")
    with pytest.raises(UserError, match=r"\['question', 'answer'\].*--field.*--text-unit line"):
        load(path)
    assert len(load(path, field=["question=prompt", "answer=completion"]).train) == 2
    facts = account(load(path, text_unit="line").train)
    assert facts["samples"] == 3 and facts["notes"] == {"files read as plain text": 1}


@pytest.mark.parametrize(
    "content",
    [
        "Question, Answer\nName two., Pears, figs.\nWhy?, Well, no.",
        "Our quiz\n\nid | question | answer\n1 | Why? | So.",
        "english; french\nYes.; Oui.",
    ],
)
def test_a_table_with_spaces_after_its_separators_is_not_prose(load, tmp_path, content):
    with pytest.raises(UserError, match=r"(?i)'(answer|french)'\].*--field.*--text-unit line"):
        load(save(tmp_path / "d.txt", content))


def test_a_known_header_makes_a_table_even_if_the_rows_have_further_commas(load, tmp_path):
    with pytest.raises(UserError, match=r"d.txt:2: 3 cells under 2 columns"):
        load(save(tmp_path / "d.txt", "prompt, completion\nName two., Pears, figs."))


@pytest.mark.parametrize("form", ["to_parquet", "save_to_disk"])
def test_a_class_label_is_read_as_its_name(load, tmp_path, form):
    from datasets import ClassLabel, Dataset, Features, List, Value

    def saved(name, rows, **features):
        getattr(Dataset.from_list(rows, Features(features)), form)(tmp_path / name)
        return tmp_path / name

    expected = samples_of(
        load(write_jsonl(tmp_path / "d", [{"prompt": "a", "completion": "no"}])).train
    )
    rows = [{"text": "a", "label": number} for number in (0, -1)]
    flat = saved("flat", rows, text=Value("string"), label=ClassLabel(names=["no", "yes"]))
    corpus = load(flat, field=["text=prompt", "label=completion"], skip_bad_records=True).train
    assert samples_of(corpus) == expected and account(corpus)["set_aside"] == {"bad_field": 1}
    message = {"role": ClassLabel(names=list(ROLES)), "content": Value("string")}
    nested = saved("nested", [{"messages": [says(0, "a"), says(1, "no")]}], messages=List(message))
    assert samples_of(load(nested).train) == expected


def test_a_column_of_stored_images_is_media_under_any_name(load, tmp_path):
    rows = [ROWS[0] | {"scan": {"bytes": b"x", "path": None}}, ROWS[1] | {"scan": None}]
    assert account(load(save(tmp_path / "d", parquet(rows))).train)["set_aside"] == {"has_media": 1}


def test_lists_of_messages_in_the_cells_of_a_pair_are_messages(load, tmp_path, clean):
    text = io.StringIO()
    cells = [
        [json.dumps([says(role, said)]) for role, said in zip(ROLES, row.values(), strict=True)]
        for row in ROWS
    ]
    csv.writer(text).writerows([("prompt", "completion"), *cells])
    assert samples_of(load(save(tmp_path / "d.csv", text.getvalue())).train) == clean
    asked = [{"prompt": "Write a chat as JSON", "completion": cells[0][1]}]
    report = "".join(load(write_jsonl(tmp_path / "d", asked)).describe())
    assert "completion fields that look like messages, read as text: 1" in report


def test_another_encoding_is_named_and_then_read(load, tmp_path, tokenizer):
    path = save(tmp_path / "d.csv", "text\na café\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"d.csv:2: .*--data-encoding"):
        load(path)
    corpus = load(path, data_encoding="cp1252").train
    assert text_of(corpus[0].ids.tolist(), tokenizer) == "a café</s>"


@pytest.mark.parametrize(
    ("saved_as", "named"),
    [("utf-8-sig", "cp1252"), ("utf-16", "cp1252"), ("utf-16-le",) * 2, ("utf-16-be",) * 2],
)
def test_a_byte_order_mark_decides_and_otherwise_the_named_encoding(
    load, tmp_path, tokenizer, saved_as, named
):
    # The first character is U+4E00, whose zero byte suggests the wrong byte order.
    corpus = load(save(tmp_path / "d", "一二三".encode(saved_as)), data_encoding=named).train
    assert text_of(corpus[0].ids.tolist(), tokenizer) == "一二三</s>"


MANY = "".join(json.dumps({"text": f"line {n}"}) + "\n" for n in range(3000))
DEEP = '{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}"
REFUSED = {
    "empty": ("", "d.csv is empty"),
    "blank": ("\ufeff\n \n", "d.csv is empty"),
    "empty array": ("[ ]", "d.csv is empty"),
    "header only": ("prompt,completion\n", "d.csv is empty"),
    "empty gzip": (gzip.compress(b""), "d.csv is empty"),
    "cut line": (LINES[:-9], r"d.csv:3: not valid JSON.*cut off"),
    "broken first line": ('{"prompt": "a",\n' + LINES, r"d.csv:1: not valid JSON"),
    "python's quotes": ("{'text': 'a'}\n", r"d.csv:1: not valid JSON.*json.dumps"),
    "pandas' columns": ('{"q": {"0": "a"}, "a": {"0": "b"}}', 'orient="records"'),
    "a wrapped list": (json.dumps({"data": ROWS}), "save that list alone"),
    "null in parquet": (parquet([ROWS[0], ROWS[1] | {"completion": None}]), '"completion" is null'),
    "a date beyond all years": (
        parquet([{"text": "a", "when": pyarrow.scalar(2**62, pyarrow.timestamp("ms"))}]),
        "out of range",
    ),
    "a row that says text": ("id,type,body\n1,text,Hi\n2,text,Bye\n", r"\['id', 'type', 'body'\]"),
    "a quote that swallows rows": (
        'prompt\tcompletion\nSay\t"Hi\nq\ta\nHeight?\t6"\n',
        "d.csv:2: .* over 3 lines",
    ),
    "a comma behind one column": ("text\nApples,\n", "d.csv:2: 2 cells under 1"),
    "cut array": (json.dumps(ROWS, indent=1)[:-30], r"d.csv:11: .*cut off"),
    "array without its end": (json.dumps(ROWS)[:-1], "cut off"),
    "bad item on one line": (json.dumps([*ROWS, {"a": 1}]), r"d.csv:1 \(record 4\)"),
    "cut gzip": (gzip.compress(MANY.encode())[:-300], "cut off"),
    "cut zstd": (zstd(MANY)[:-300], "cut off"),
    "cut xz": (lzma.compress(MANY.encode())[:-30], "cut off"),
    "cut bzip2": (bz2.compress(MANY.encode())[:-30], "cut off"),
    "damaged gzip": (gzip.compress(b"")[:10] + b"\xff" * 50, "d.csv is cut off or damaged"),
    "damaged zstd": (zstd(MANY)[:4] + b"\xff" * 50, "d.csv is cut off or damaged"),
    "cut parquet": (parquet(ROWS)[:-20], "cut off"),
    "cut utf-16": (LINES.encode("utf-16")[:-1], "cut off"),
    "cut cell": ('prompt,completion\na,b\nc,"d\ne', "d.csv:3: .*cut off"),
    "unquoted comma": ("prompt,completion\na,b,c\n", "d.csv:2: 3 cells under 2 columns"),
    "short row": ("prompt,completion\na\n", "d.csv:2: 1 cells under 2 columns"),
    "twin columns": ("text,text\na,b\n", "two columns are called 'text'"),
    "twin keys": ('{"text": "a", "text": "b"}', "'text' has two values"),
    "unknown columns": ("q;a\n1;2\n", r"\['q', 'a'\].*--field"),
    "deep": (DEEP, "limit of 64 levels"),
    "very deep": ('{"x":' * 100_000, "limit of 64 levels"),
    "very deep array": ("[" * 100_000, "limit of 64 levels"),
    "spreadsheet": (b"PK\x03\x04abc", "save it as CSV"),
    "pzstd": (struct.pack("<III", 0x184D2A50, 4, len(zstd(LINES))) + zstd(LINES), "by pzstd"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "ids without an index": (
        np.arange(1, 3000, 7, dtype="<u2").tobytes(),
        "not utf-8 text.* binary",
    ),
    "wide ids without an index": (
        np.arange(99, 3000, 7, dtype="<i4").tobytes(),
        "not utf-8 text.* binary",
    ),
    "binary": (bytes(range(1, 256)) + bytes(40), "not utf-8 text.* binary"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_damaged_or_ambiguous_file_is_refused_with_its_cause(load, tmp_path, form):
    content, message = REFUSED[form]
    with pytest.raises(UserError, match=message):
        load(save(tmp_path / "d.csv", content))


@pytest.mark.parametrize("form", ['{"text": "%s"}', '[{"text": "%s"}]', "text,id\n%s,1", "%s"])
def test_a_record_past_the_size_limit_is_refused(load, tmp_path, monkeypatch, form):
    monkeypatch.setattr(records, "MAX_CHARACTERS", 1000)
    with pytest.raises(UserError, match="longer than the limit of 1,000 characters"):
        load(save(tmp_path / "d", form % ("a" * 1500)))


def test_folders_and_globs_give_their_files_in_natural_order(load, tmp_path, clean):
    (tmp_path / "z").mkdir()
    for name, row in zip(("part-2.x", "part-10.x", "z/part-1.x"), ROWS, strict=True):
        write_jsonl(tmp_path / name, [row])
    (tmp_path / "README.md").write_text("Not data")
    (tmp_path / "README_zh.md").write_text("Not data")
    for path in (tmp_path, tmp_path / "*", tmp_path / "**/*.x"):
        corpus = load(path).train
        assert samples_of(corpus) == clean and corpus.source_names == [str(path)]
    assert "README.md" in str(account(load(tmp_path).train)["notes"])
    with pytest.raises(UserError, match="no file matches"):
        load(tmp_path / "*.gz")
    with pytest.raises(UserError, match=r"no such file or folder. Did you mean part-2.x"):
        load(tmp_path / "prat-2.x")


def test_a_fixed_schema_does_not_leak_into_tool_calls(load, tmp_path):
    import datasets

    rows = [{"messages": tool_chat(a), "tools": TOOLS} for a in ({"city": "Oslo"}, {"zip": 1})]
    expected = samples_of(load(write_jsonl(tmp_path / "d.jsonl", rows)).train)
    assert samples_of(load(save(tmp_path / "d.parquet", parquet(rows))).train) == expected
    features = datasets.Features({key: datasets.List(datasets.Json()) for key in rows[0]})
    datasets.Dataset.from_list(rows, features).save_to_disk(tmp_path / "saved")
    assert samples_of(load(tmp_path / "saved").train) == expected


def test_a_saved_data_set_gives_the_split_that_suits_its_flag(load, tmp_path, clean):
    import datasets

    encoded = datasets.Dataset.from_list([{"input_ids": [4, 5, 6], "labels": [-100, -100, 6]}])
    sets = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), validation=encoded)
    sets.save_to_disk(tmp_path, num_shards={"train": 2, "validation": 1})
    data = load(tmp_path, valid_data_path=[tmp_path])
    assert samples_of(data.train) == clean
    assert samples_of(data.valid["validation"]) == [([4, 5, 6], [0, 0, 1])]
    with pytest.raises(UserError, match="has no test split, only train, validation"):
        load(tmp_path, test_data_path=[tmp_path])


def test_a_hub_name_goes_to_the_datasets_library(load, tmp_path, clean, monkeypatch):
    import datasets

    (tmp_path / "repository").mkdir()
    write_jsonl(tmp_path / "repository/train.jsonl", ROWS)
    asked, real = [], datasets.load_dataset

    def from_the_folder(name, config, split):
        asked.append((name, config, split))
        if name == "owner/gone":
            raise FileNotFoundError("no such data set")
        return real(str(tmp_path / "repository"), split=split, cache_dir=tmp_path / "cache")

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for path in ("owner/set", "hf:set:english@train"):
        assert samples_of(load(path).train) == clean
    assert asked == [("owner/set", None, None), ("set", "english", "train")]
    with pytest.raises(UserError, match=r"owner/gone is not a file.*no such data set"):
        load("owner/gone")


def write_indexed(prefix, sequences, boundaries, code=8):
    dtype = {4: "<i4", 8: "<u2"}[code]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(boundaries))
    body = lengths.tobytes() + offsets.tobytes() + np.array(boundaries, "<i8").tobytes()
    prefix.with_suffix(".idx").write_bytes(header + body)
    prefix.with_suffix(".bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())


@pytest.mark.parametrize("code", [4, 8])
@pytest.mark.parametrize("path", ["d", "d.bin", "d.idx", "."])
def test_each_document_of_an_indexed_data_set_is_a_sample(load, tmp_path, path, code):
    write_indexed(tmp_path / "d", [[3, 4], [5], [6, 7]], [0, 2, 3], code)
    assert samples_of(load(tmp_path / path).train) == [([3, 4, 5], [0, 1, 1]), ([6, 7], [0, 1])]


@pytest.mark.filterwarnings("ignore")
def test_the_index_reads_what_megatron_core_writes(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "d.v1.bin"), dtype=np.int32)
    builder.add_document([70_000, 2, 3], [2, 1])
    builder.add_document([4, 5], [2])
    builder.finalize(str(tmp_path / "d.v1.idx"))
    index = MegatronIndex(tmp_path / "d.v1")
    assert [sequence.tolist() for sequence in index] == [[70_000, 2], [3], [4, 5]]
    assert [index.document(n).tolist() for n in range(index.documents)] == [[70_000, 2, 3], [4, 5]]


def test_a_faulty_indexed_data_set_is_refused(load, tmp_path):
    write_indexed(tmp_path / "d", [[3, 4]], [0, 1])
    assert len(load(tmp_path / "d").train) == 1
    write_indexed(tmp_path / "d", [[3, 9999]], [0, 1])
    with pytest.raises(UserError, match="9999 is outside"):
        load(tmp_path / "d")
    for name in ("d.bin", "d.idx"):
        save(tmp_path / name, (tmp_path / name).read_bytes()[:-2])
        with pytest.raises(UserError, match=f"{name} .*cut off"):
            load(tmp_path / "d")
