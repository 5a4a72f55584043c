import pytest

from benchmarks.kill_and_resume import IN_BACKGROUND, survive


@pytest.mark.parametrize(("nproc", "kills"), [(1, 2), (2, 1)])
def test_a_run_that_is_killed_at_random_moments_ends_bit_equal(tiny, tmp_path, nproc, kills):
    # It checks the checkpoints after each kill, and the end against the unbroken run.
    moments = survive(tmp_path, tiny, nproc, kills, seed=0)
    assert (moments.total(), moments[IN_BACKGROUND]) == (kills, 1)
