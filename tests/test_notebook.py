"""`examples/finetune.ipynb` in a real kernel, and then interrupts of that kernel."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.runs import column

NOTEBOOK = Path(__file__).parents[1] / "examples" / "finetune.ipynb"
#: Jupyter's interrupt is this signal to the kernel's process group.
INTERRUPTED = """
import dataclasses, os, signal

seen = []

def interrupt(entry):
    seen.append(entry)
    if entry["iteration"] == 1:
        os.killpg(os.getpid(), signal.SIGINT)

changed = dataclasses.replace(config, save="{save}", nproc={nproc})
result = train(changed, train_data=data["train"], valid_data=data["test"], callbacks=[interrupt])
assert not result.finished
assert seen == result.history != []
"""


@pytest.fixture(scope="module")
def executed(tiny, tmp_path_factory):
    """The folder in which it ran, and the output of each call of `train`."""
    folder, notebook = tmp_path_factory.mktemp("notebook"), nbformat.read(NOTEBOOK, 4)
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags"))
    parameters.source += f"\nMODEL, RECORDS, LR = {tiny['model']!r}, 60, 1e-2"
    for nproc in (1, 2):
        code = INTERRUPTED.format(save=f"interrupted-{nproc}", nproc=nproc)
        notebook.cells.append(nbformat.v4.new_code_cell(code))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    cells = [cell for cell in notebook.cells if "result = train(" in cell.source]
    return folder, ["".join(output.get("text", "") for output in cell.outputs) for cell in cells]


def test_the_notebook_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, 4).cells)


def test_the_notebook_trains(executed):
    first, *_, last = column(executed[0] / "runs" / "notebook", "loss", "eval.jsonl")
    assert last < first - 1


def test_each_run_shows_a_bar_in_its_cell_and_no_log_lines(executed):
    assert len(executed[1]) == 3
    for output in executed[1]:
        assert re.search(r"\r *\d+%\|.*\| [1-9]\d*/\d+ .*loss \d", output)
        assert "validation loss at iteration 0" in output
        assert "consumed samples" not in output


@pytest.mark.parametrize("nproc", [1, 2])
def test_an_interrupt_saves_and_stops(executed, nproc):
    save = executed[0] / f"interrupted-{nproc}"
    record = json.loads((save / "run.json").read_text())
    assert (record["status"], record["reason"], record["iteration"]) == ("stopped", "SIGINT", 2)
    assert (save / "checkpoints" / "iter_0000002").is_dir()
