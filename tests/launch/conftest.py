import shutil
from pathlib import Path

import pytest

from tests.launch.hosts import AWKWARD, two_hosts
from tests.support.runs import run


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as both:
        yield both


@pytest.fixture
def workplace(tiny, tmp_path):
    """A working directory and settings whose paths, relative and absolute, are hard to quote."""
    folder = tmp_path / AWKWARD
    shutil.copytree(tiny["model"], folder / "the model")
    shutil.copy(tiny["data_path"][0], folder / "it's.jsonl")
    paths = {"model": "the model", "data_path": ["it's.jsonl"], "save": folder / '"saved"'}
    return Path(folder), tiny | paths


@pytest.fixture(scope="session")
def unbroken(tiny, tmp_path_factory):
    """The run of `tiny` on two ranks that no launcher started."""
    return run(tmp_path_factory.mktemp("unbroken"), tiny, ranks=2)
