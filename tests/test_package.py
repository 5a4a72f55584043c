"""Installed as users install it, the package trains outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import flags

ROOT = Path(__file__).parents[1]


def call(*words, **options):
    return subprocess.check_output(list(map(str, words)), text=True, timeout=300, **options).strip()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(tiny, tmp_path, source):
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        pytest.skip("needs a git checkout")
    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-build-isolation", "--no-index"],
    )
    wanted, commit = f"git+{ROOT.as_uri()}", call("git", "rev-parse", "HEAD", cwd=ROOT)
    if source == "wheel":
        call(*pip, "wheel", *offline, "--wheel-dir", tmp_path, wanted)
        (wanted,), commit = tmp_path.glob("*.whl"), None
    site = tmp_path / "site"
    call(*pip, "install", *offline, "--target", site, wanted)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = call(sys.executable, "-c", "import megatron_patches as m; print(m.__file__)", **outside)
    assert Path(where).is_relative_to(site)
    sources = [{file.name for file in top.glob("pulse_train/**/*.[ch]")} for top in (site, ROOT)]
    assert sources[0] == sources[1] != set()
    call(
        sys.executable,
        site / "bin" / "pulse-train",
        "train",
        *flags(tiny),
        "--save",
        "run",
        **outside,
    )
    assert (tmp_path / "run" / "model" / "chat_template.jinja").exists()
    assert (
        json.loads((tmp_path / "run" / "run.json").read_text())["starts"][0]["git_commit"] == commit
    )
