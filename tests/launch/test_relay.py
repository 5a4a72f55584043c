"""Callbacks between the ranks of `nproc` and their caller, on ranks that do not import torch."""

import os
import signal
import time

import pytest

from pulse_train.launch.spawn import run_ranks
from pulse_train.training.callbacks import Callbacks

REPORTS = """
import os, time
from pulse_train.launch.relay import ask_parent, parent_answers
from pulse_train.launch.spawn import send_result
from pulse_train.training.callbacks import RemoteCallbacks

assert parent_answers() == (os.environ["RANK"] == "0")
if parent_answers():
    callbacks = RemoteCallbacks(ask_parent)
    send_result([callbacks.notify({"iteration": step}).name for step in range(4)])
"""


def test_rank_0_gets_the_verdicts_and_the_caller_keeps_the_exception():
    callbacks = Callbacks([lambda entry: [None, True][entry["iteration"]]])
    verdicts = run_ranks(lambda _: ["-c", REPORTS], 2, callbacks.notify)
    assert verdicts == ["GO_ON", "FINISH", "FAILED", "FAILED"]
    with pytest.raises(IndexError):
        callbacks.raise_failure()


@pytest.mark.parametrize("interrupts", [1, 2])
def test_an_interrupt_of_ranks_that_do_not_train_yet_is_a_keyboard_interrupt(interrupts):
    """The second one also ends a callback that hangs."""
    waited = []

    def interrupt(entry):
        for _ in range(interrupts):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)
        waited.append(True)

    with pytest.raises(KeyboardInterrupt):
        run_ranks(lambda _: ["-c", REPORTS + "time.sleep(60)"], 2, interrupt)
    assert bool(waited) == (interrupts == 1)
