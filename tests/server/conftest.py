import pytest

from tests.chromium import browser  # noqa: F401
from tests.server.harness import ServerHarness


@pytest.fixture
def server(tmp_path):
    with ServerHarness(tmp_path) as server:
        yield server
