"""`pytest -m gpu` runs these tests on a GPU. The whole suite runs them on its emulation."""

import pytest


@pytest.fixture(autouse=True, scope="module")
def on_the_gpus_kernels():
    # Not before now, when the suite has settled whether a GPU is visible.
    from tests.gpu.device import gpu_kernels

    with gpu_kernels():
        yield


@pytest.fixture
def whole_model():
    from tests.gpu.device import large_tiles

    with large_tiles():
        yield
