"""Each stated limit, in a process with a cap on its memory and its processor time."""

import gzip
import json
import resource
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from pulse_train import TrainConfig, UserError
from pulse_train.checkpoint.format import Checkpoint
from pulse_train.cli import dispatch
from pulse_train.config.data import RecordOptions
from pulse_train.data.formats.conversation import BadRecord
from pulse_train.data.readers import json_text
from pulse_train.data.readers.datasets_file import DatasetRegistry
from pulse_train.data.readers.file_reader import FileReader
from pulse_train.data.readers.files import DataFile
from pulse_train.data.store.prepared import _manifests
from pulse_train.data.store.token_store import TokenStore
from pulse_train.interop.deepspeed_config import read_user_config
from pulse_train.interop.parsing import parse
from pulse_train.limits import check_template, load_json
from tests.support.ranks import on_ranks

#: Beyond what the imports have taken. Processor time does not grow with the machine's load.
MEMORY, SECONDS = 1 << 30, 30
MEGA = 1_000_000


def capped(function, *arguments):
    return on_ranks(1, _under_caps, function, arguments, timeout=600)[0]


def _under_caps(function, arguments):
    # Arrow's usual allocator reserves a gigabyte on first use. The other takes what it needs.
    pyarrow.allocate_buffer(1 << 20)
    pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    return function(*arguments)


def read_yaml(path):
    return parse(TrainConfig, ["--config", path], "train")


def read_template(path):
    check_template(Path(path).read_text(), path)


def count_records(path):
    reader = FileReader(DataFile(path, Path(path)), RecordOptions(), lambda names: "text" in names)
    count = 0
    for record in reader:
        if isinstance(record.value, str):
            json_text.parse(record.value)
        count += 1
    return count


def aliases(form, first="[x, x]"):
    """Each line has nine times the values of the line before."""
    lines = [f"k{n}: &k{n} " + form % ", ".join([f"*k{n - 1}"] * 9) for n in range(1, 12)]
    return "\n".join([f"k0: &k0 {first}", *lines])


def nested(depth):
    return "[" * depth + "]" * depth


DEEP, LARGE = "limit of 64 levels", "larger than the limit"
PAST_A_LIMIT = {
    "yaml aliases": (read_yaml, lambda: aliases("[%s]"), "50,000 values"),
    "yaml merges": (read_yaml, lambda: aliases("{<<: [%s]}", "{a: 1}"), "50,000 values"),
    "yaml long aliases": (read_yaml, lambda: aliases("[%s]", "x" * 100_000), "characters"),
    "yaml cycle": (read_yaml, lambda: "data_path: &a [*a]", DEEP),
    "yaml brackets": (read_yaml, lambda: f"data_path: {nested(5000)}", DEEP),
    "yaml 65 levels": (read_yaml, lambda: f"data_path: {nested(64)}", DEEP),
    "yaml depth by aliases": (
        read_yaml,
        lambda: "k0: &k0 []\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(99)),
        DEEP,
    ),
    "deepspeed brackets": (read_user_config, lambda: f'{{"a": {nested(5000)}}}', DEEP),
    "deepspeed 65 levels": (read_user_config, lambda: f'{{"a": {nested(64)}}}', DEEP),
    "json brackets": (load_json, lambda: nested(100_000), DEEP),
    "json 65 levels": (load_json, lambda: nested(65), DEEP),
    "toml brackets": (DatasetRegistry, lambda: f"a = {nested(5000)}", DEEP),
    "toml dots": (DatasetRegistry, lambda: "a." * 100_000 + "a = 1", DEEP),
    "toml size": (DatasetRegistry, lambda: "# a\n" * MEGA, LARGE),
    "template brackets": (read_template, lambda: f"{{{{ {nested(5000)} }}}}", DEEP),
    "template blocks": (read_template, lambda: "{% if x %}" * 65 + "{% endif %}" * 65, DEEP),
    "template size": (read_template, lambda: "{{ x }}" * 40_000, LARGE),
    "long line": (count_records, lambda: "a" * 65 * MEGA, "64,000,000 characters"),
    "array values": (count_records, lambda: '[{"a": [' + "[]," * 20 * MEGA, "4,000,000 values"),
    "blank lines": (count_records, lambda: "a\n" + "\n" * 50 * MEGA, "1,000,000 blank lines"),
    "table cells": (count_records, lambda: "text,id\na,1\n" + "," * 60 * MEGA, "4,000,000 values"),
    "table row of many lines": (
        count_records,
        lambda: "text,id\n" + "a,1\n" * 70_000 + ('"' + "a" * MEGA + '\n",') * 70,
        "64,000,000 characters",
    ),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_by_name(tmp_path, case):
    read, content, message = PAST_A_LIMIT[case]
    file = tmp_path / "input"
    file.write_text(content())
    with pytest.raises(UserError, match=f"input.*{message}"):
        capped(read, str(file))
    file.unlink()


@pytest.mark.parametrize("read", [read_yaml, read_user_config, load_json])
def test_a_huge_file_given_as_a_config_is_not_read(tmp_path, read):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(8 << 30)
    with pytest.raises(UserError, match=f"weights is {LARGE}"):
        capped(read, str(tmp_path / "weights"))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("checkpoint.json", Checkpoint),
        ("store.json", TokenStore),
        ("prepared-0-of-1.json", _manifests),
    ],
)
def test_a_huge_manifest_is_not_read(tmp_path, name, read):
    with (tmp_path / name).open("wb") as file:
        file.truncate(8 << 30)
    with pytest.raises(UserError, match=f"{name} is {LARGE}"):
        capped(read, tmp_path)


@pytest.mark.parametrize(
    ("command", "name", "content", "message"),
    [
        ("data inspect", "config.json", nested(100_000), DEEP),
        ("data inspect", "config.json", "[" + "[]," * 5 * MEGA + "[]]", "4,000,000 values"),
        ("data inspect", "config.json", None, LARGE),
        ("data inspect", "tokenizer.json", None, LARGE),
        ("data inspect", "chat_template.jinja", f"{{{{ {nested(5000)} }}}}", DEEP),
        ("data inspect --template model/own.jinja", "own.jinja", None, LARGE),
        ("chat --prompt hello --tools model/tools.json", "tools.json", None, LARGE),
    ],
    ids=range(7),
)
def test_the_commands_hold_a_models_files_to_the_limits(
    tiny, tmp_path, monkeypatch, command, name, content, message
):
    """Without a `content`, the file has 8 GiB."""
    monkeypatch.chdir(tmp_path)
    with (shutil.copytree(tiny["model"], tmp_path / "model") / name).open("w") as file:
        if content:
            file.write(content)
        else:
            file.truncate(8 << 30)
    Path("data.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    words = [*command.split(), "--model", "model"]
    if command.startswith("data"):
        words += ["--data-path", "data.jsonl"]
    with pytest.raises(UserError, match=message):
        capped(dispatch, words)


def test_a_json_line_with_too_many_values_is_a_bad_record(tmp_path):
    (tmp_path / "data").write_text('{"text": "a", "more": [' + "[]," * 20 * MEGA + "[]]}\n")
    with pytest.raises(BadRecord, match="4,000,000 values"):
        capped(count_records, str(tmp_path / "data"))


@pytest.mark.parametrize("line", [b"\n", b"a\n", b" "])
@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_five_compressed_gigabytes_of_nothing_are_refused(tmp_path, codec, line):
    block = line * (50 * MEGA // len(line))
    packed = gzip.compress(block) if codec == "gzip" else pyarrow.compress(block, codec)
    (tmp_path / "data").write_bytes(bytes(packed) * 100)
    with pytest.raises(UserError, match=r"data.* the limit of"):
        capped(count_records, str(tmp_path / "data"))


def struct_of_depth(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


TABLE_CELLS = {
    "64,000,000 characters": lambda: "a" * 65 * MEGA,
    "4,000,000 values": lambda: [0] * 5 * MEGA,
    DEEP: lambda: struct_of_depth(70),
}


@pytest.mark.parametrize(
    ("form", "message"),
    # Arrow itself writes no more than 64 levels.
    [("parquet", each) for each in TABLE_CELLS] + [("arrow", e) for e in TABLE_CELLS if e != DEEP],
)
def test_a_table_past_a_limit_is_refused(tmp_path, form, message):
    table, file = pyarrow.table({"text": [None, TABLE_CELLS[message]()]}), str(tmp_path / "data")
    if form == "parquet":
        pyarrow.parquet.write_table(table, file, store_schema=False)
    else:
        with pyarrow.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
    with pytest.raises(UserError, match=f"data.*{message}"):
        capped(count_records, file)


def test_a_small_parquet_file_of_many_long_rows_is_read_in_modest_memory(tmp_path):
    column = pyarrow.DictionaryArray.from_arrays([0] * 200, ["a" * 8 * MEGA])
    table, file = pyarrow.table({"text": column}), str(tmp_path / "data")
    pyarrow.parquet.write_table(table, file, store_schema=False, dictionary_pagesize_limit=1 << 30)
    assert capped(count_records, file) == 200


@pytest.mark.parametrize(
    "content",
    [
        lambda: json.dumps({"text": "a, [b]: {c}\n" * 4_500_000}),
        lambda: json.dumps([{"text": "a, [b]: {c}\n" * 4_500_000}]),
        lambda: json.dumps({"weights": [0.5] * 3_999_000}),
        lambda: "text,id\n" + "a,1\n" + "a" * 63 * MEGA + ",2\n",
    ],
    ids=["line", "array", "numbers", "table"],
)
def test_the_largest_record_is_read_in_modest_memory(tmp_path, content):
    file = tmp_path / "data.csv"
    file.write_text(content())
    assert capped(count_records, str(file)) in (1, 2)
    file.unlink()


def test_the_largest_config_is_read_in_modest_memory(tmp_path):
    paths = [f"data/{number}.jsonl" for number in range(49_900)]
    (tmp_path / "run.yaml").write_text("model: m\ndata_path:\n- " + "\n- ".join(paths))
    assert capped(read_yaml, str(tmp_path / "run.yaml")).data_path == paths


def test_the_keys_that_yaml_merges_in_are_settings(tmp_path):
    text = "usual: &usual {lr: 0.5, seed: 3}\n<<: [*usual, {seed: 4, epochs: 2}]\nmodel: m\nlr: 0.1"
    (tmp_path / "run.yaml").write_text(text)
    config = read_yaml(str(tmp_path / "run.yaml"))
    assert (config.lr, config.seed, config.epochs) == (0.1, 3, 2)
