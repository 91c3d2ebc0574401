import pytest

from tests.planning.models import EIGHT_B, PLAIN, write_model


@pytest.fixture(autouse=True)
def hub_cache(monkeypatch, tmp_path):
    """An empty Hugging Face cache, and no way to the Hub or to a daemon."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("GPULEDGER_SOCKET", str(tmp_path / "none.sock"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / "hub"


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """0.38 GiB of weights, and 0.375 GiB of cache for a request."""
    return write_model(tmp_path_factory.mktemp("models") / "small", PLAIN)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """14.97 GiB of weights, and 4 GiB of cache for a request."""
    return write_model(tmp_path_factory.mktemp("models") / "large", EIGHT_B, shards=4)
