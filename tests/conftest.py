import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Converted models stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BERT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def narrow_bfloat16(monkeypatch):
    """The tests' models are so narrow that a CPU would train them in float32."""
    monkeypatch.setattr("bertlib.training.devices._LEAST_BFLOAT16_WIDTH", 0)
