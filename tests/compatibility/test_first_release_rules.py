"""A run that began under release 0.1.0's rules resumes under today's, and is told what differs.

That release stopped the run in `recorded/ca6de1f-blend` with `COMMAND --exit-interval 2`. It took
the weights of a blend for shares of the samples, and gave a scheduler defaults of its own.
"""

import shutil

import pytest

from pulse_train import UserError
from tests.compatibility.releases import RECORDED, pulse_train
from tests.support.megatron import write_index
from tests.support.runs import column

COMMAND = (
    "train --model /proc/self/cwd/base --lora-rank 1 --save run --data-path 1 short 1 long "
    "--seq-length 31 --epochs 1 --global-batch-size 2 --deepspeed-config ds.json"
)


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(RECORDED / "ca6de1f-blend", tmp_path / "stored")
    shutil.copytree(RECORDED / "ca6de1f/stored/base", folder / "base")
    return folder


@pytest.mark.parametrize(
    "command", [COMMAND, "train --config run/config.yaml"], ids=["flags", "config.yaml"]
)
def test_a_blend_and_a_scheduler_get_todays_meanings_with_one_notice(stored, command):
    first = pulse_train(stored, f"{command} --exit-interval 3")
    assert "Resuming after step 2" in first
    assert "now shares of the tokens, so epoch 1 starts over" in first
    assert "now means what it means to DeepSpeed" in first
    assert "0.1.0" not in pulse_train(stored, f"{command} --exit-interval 0")
    assert (stored / "run/model/adapter_model.safetensors").exists()
    # With equal shares of the tokens, an epoch has the 135 of `long` and as many of `short`.
    assert column(stored / "run", "tokens")[:2] == [64, 53]
    assert sum(column(stored / "run", "tokens")[2:]) == pytest.approx(2 * 135, abs=7)


def test_other_files_in_the_blend_are_still_refused(stored):
    write_index(stored / "short", [[7] * 5] * 12)
    with pytest.raises(UserError, match=r"Changed since .*: the data"):
        pulse_train(stored, COMMAND)
