"""The compiled kernels are built once, and nothing depends on their being there."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pulse_train import UserError
from pulse_train.model.kernels.compiled.library import library, load


def test_ranks_that_build_at_once_leave_one_file_which_serves_without_a_compiler(
    unbuilt, monkeypatch
):
    with ThreadPoolExecutor() as pool:
        assert all(built.rotate for built in pool.map(load, ["AVX2"] * 3))
    assert len(list(unbuilt.iterdir())) == 1
    monkeypatch.setenv("CC", "absent")
    assert load("AVX2").rotate


def test_a_kept_file_that_is_no_library_is_built_again(unbuilt, tmp_path, monkeypatch):
    load("AVX2")
    (good,) = unbuilt.iterdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    damaged = tmp_path / "pulse-train" / "kernels" / good.name
    damaged.parent.mkdir(parents=True)
    damaged.touch()
    assert load("AVX2").rotate
    assert damaged.stat().st_size == good.stat().st_size


def test_a_home_that_cannot_be_written_costs_only_the_build(unbuilt):
    unbuilt.parents[1].touch()
    assert library().remark.startswith("compiled for AVX")


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("absent", "absent is not on PATH"), ("gcc -fno-such", "gcc failed: .*-fno-such")],
)
def test_without_a_compiler_torch_serves_unless_that_is_forbidden(
    unbuilt, monkeypatch, compiler, cause
):
    monkeypatch.setenv("CC", compiler)
    assert library()[:2] == (None, "torch")
    library.cache_clear()
    monkeypatch.setenv("PULSE_TRAIN_KERNELS", "compiled")
    with pytest.raises(UserError, match=cause):
        library()


def test_an_unknown_choice_is_refused(unbuilt, monkeypatch):
    monkeypatch.setenv("PULSE_TRAIN_KERNELS", "fast")
    with pytest.raises(UserError, match="auto, compiled or torch, not 'fast'"):
        library()
