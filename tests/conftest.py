import pytest


@pytest.fixture(autouse=True, scope="session")
def private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PULSE_TRAIN_CACHE", str(tmp_path_factory.mktemp("token-cache")))
        yield
