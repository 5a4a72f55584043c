"""docs/flags.md is generated from the configs."""

import re
import runpy
from pathlib import Path

import pytest

from pulse_train.cli import COMMANDS, dispatch

DOCS = Path(__file__).parents[2] / "docs"


def test_the_committed_page_is_current():
    generated = runpy.run_path(str(DOCS / "make_flags.py"))["page"]()
    committed = (DOCS / "flags.md").read_text(encoding="utf-8")
    assert committed == generated, "Run `python docs/make_flags.py`."


@pytest.mark.parametrize("command", COMMANDS)
def test_the_page_has_each_flag_that_help_lists(command, capsys):
    with pytest.raises(SystemExit):
        dispatch([*command.split(), "--help"])
    listed = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    sections = re.split(r"^## ", (DOCS / "flags.md").read_text(encoding="utf-8"), flags=re.M)
    relevant = "".join(each for each in sections if each.startswith((f"{command}\n", "train\n")))
    rows = set(re.findall(r"^- `(--[\w-]+)", relevant, re.MULTILINE))
    assert listed - rows == {"--config"}
