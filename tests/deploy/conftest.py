import pytest

from tests.deploy.sandbox import Sandbox


@pytest.fixture
def sandbox(make_host, nvml_library):
    return Sandbox(make_host(), nvml_library)
