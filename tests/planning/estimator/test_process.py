"""The memory in a run's summary, against the peak of its process."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests.support.models import make_model
from tests.support.ranks import on_ranks
from tests.support.runs import train_on_rank


def estimate_and_peak(settings):
    """Both in GiB."""
    with redirect_stdout(io.StringIO()) as printed:
        train_on_rank(settings)
    estimate = re.search(r"estimated memory of a rank: ([\d.]+)", printed.getvalue())
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return float(estimate[1]), int(peak[1]) / 2**20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """43 million parameters, so that a copy of their state is over a quarter of the peak."""
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 6}
    return str(
        make_model(
            tmp_path_factory.mktemp("model"), "llama2", max_position_embeddings=8192, **sizes
        )
    )


@pytest.mark.parametrize(
    "flags",
    [{"save_interval": 1}, {"seq_length": 8192}],
    ids=["with a copy for saves", "with sequences that the data cannot fill"],
)
def test_the_summary_is_near_the_peak_of_the_process(tiny, model, tmp_path, flags):
    settings = tiny | flags | {"model": model, "save": tmp_path}
    settings |= {"train_iters": 2, "global_batch_size": 2, "valid_data_path": []}
    ((estimate, peak),) = on_ranks(1, estimate_and_peak, settings)
    # The summary rounds to a tenth of a GiB.
    assert estimate == pytest.approx(peak, abs=0.15 * peak + 0.05)
