import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Converted models stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BERT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
