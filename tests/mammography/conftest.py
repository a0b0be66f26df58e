from importlib.util import find_spec

import pytest
from threadpoolctl import threadpool_limits

collect_ignore_glob = [] if find_spec("curvelets") else ["test_*.py"]


@pytest.fixture(autouse=True, scope="module")
def _limit_blas_threads():
    with threadpool_limits(1):
        yield
