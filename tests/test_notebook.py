"""`examples/finetune.ipynb` in a real kernel, then interrupts, and a `Trainer` with nproc."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.own_loop import EXAMPLE, assert_equals_built_in, built_in_run, example_arguments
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
OWN_LOOP = """
import runpy

runpy.run_path({example!r})["main"](*{arguments!r})
"""
#: It goes on from the example's checkpoint, and is never closed.
OWN_LOSS = """
import gc, os, signal
import psutil, pytest
from pulse_train import Trainer, UserError

KERNEL, SCALE, RECORDS = os.getpid(), 2, [dict(text="the word of the time")]

def scaled(reply):
    print("the loss runs on a rank")
    return -SCALE * reply.log_probs.mean()

def interrupting(reply):
    os.killpg(KERNEL, signal.SIGINT)
    return scaled(reply)

before = set(psutil.Process().children())
trainer = Trainer({config!r})
ranks = set(psutil.Process().children()) - before
assert (len(ranks), trainer.iteration) == (2, 3)
((sample,),) = trainer.log_probs(RECORDS)
with pytest.raises(UserError, match="records.1."):
    trainer.forward_backward([*RECORDS, dict(nonsense=1)])
with pytest.raises(KeyboardInterrupt):
    trainer.forward_backward(RECORDS, loss=interrupting)
trainer.save()
loss = trainer.forward_backward(RECORDS, loss=scaled).loss
assert loss == pytest.approx(-2 * sample.log_probs[sample.supervised].mean(), rel=1e-5)
assert trainer.optim_step(1e-3).iteration == 4
del trainer
gc.collect()
assert not any(rank.is_running() for rank in ranks)
"""


@pytest.fixture(scope="module")
def executed(tiny, tmp_path_factory):
    """The folder in which it ran, the output of each call of `train`, and that of the last cell."""
    folder, notebook = tmp_path_factory.mktemp("notebook"), nbformat.read(NOTEBOOK, 4)
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags"))
    parameters.source += f"\nMODEL, RECORDS, LR = {tiny['model']!r}, 60, 1e-2"
    for nproc in (1, 2):
        code = INTERRUPTED.format(save=f"interrupted-{nproc}", nproc=nproc)
        notebook.cells.append(nbformat.v4.new_code_cell(code))
    arguments = example_arguments(folder, tiny, nproc=2)
    own_loop = OWN_LOOP.format(example=str(EXAMPLE), arguments=arguments)
    for code in (own_loop, OWN_LOSS.format(config=arguments[0])):
        notebook.cells.append(nbformat.v4.new_code_cell(code))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    cells = [cell for cell in notebook.cells if "result = train(" in cell.source]
    return folder, list(map(text_of, cells)), text_of(notebook.cells[-1])


def text_of(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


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


def test_an_own_loop_with_nproc_ends_in_the_weights_of_train(executed, tiny, tmp_path):
    assert_equals_built_in(executed[0], built_in_run(tmp_path, tiny))


def test_what_a_loss_prints_on_a_rank_appears_in_its_cell(executed):
    assert executed[2].count("the loss runs on a rank") == 2
