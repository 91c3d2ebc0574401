import pytest

from tests.released.versions import RELEASES, Version


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    return {
        name: Version.unpack(commit, tmp_path_factory.mktemp("release"))
        for name, commit in RELEASES.items()
    }


@pytest.fixture(params=RELEASES)
def release(request, unpacked):
    """Each release in turn."""
    return unpacked[request.param]


@pytest.fixture
def first_release(unpacked):
    """The release that controls make altered copies of."""
    return unpacked["0.1.0"]
