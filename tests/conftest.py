from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The directory of real, public data beside the checkout. Tests that use it are skipped if it is absent."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real data is not beside this checkout")
    return directory
