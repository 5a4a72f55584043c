import platform
import shutil

import pytest
import torch

from pulse_train.model.kernels.compiled import library


def skip_unless_buildable(instructions):
    """A failed build is no reason to skip: only a machine that cannot have one is."""
    able = {"AVX512": ["AVX512", "AVX2"], "AVX2": ["AVX2"]}
    if instructions not in able.get(torch.backends.cpu.get_cpu_capability(), []):
        pytest.skip(f"needs {instructions}")
    if platform.system() != "Linux" or not shutil.which("gcc"):
        pytest.skip("needs Linux and gcc")


@pytest.fixture(params=["AVX512", "AVX2", "torch"])
def kernels(request, monkeypatch):
    """Runs the test on each set of CPU kernels."""
    functions = None
    if request.param != "torch":
        skip_unless_buildable(request.param)
        functions = library.load(request.param)
    monkeypatch.setattr(library, "library", lambda: library.Library(functions, request.param, ""))
    return request.param


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    """A machine that can build the kernels, and has not. Gives the folder that will keep them."""
    skip_unless_buildable("AVX2")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a home"))
    monkeypatch.delenv("PULSE_TRAIN_KERNELS", raising=False)
    library.library.cache_clear()
    yield tmp_path / "a home" / "pulse-train" / "kernels"
    library.library.cache_clear()
