from contextlib import closing

import pytest

from gpudcis.batch import runner
from gpudcis.batch.run_config import create_run_config
from gpudcis.config import Settings
from tests.batch.fakes import FakeDetectorFactory, InlinePool
from tests.batch.harness import BatchHarness


@pytest.fixture
def harness(tmp_path):
    with closing(BatchHarness(tmp_path)) as harness:
        yield harness


@pytest.fixture
def run_batch(harness, monkeypatch):
    """Runs a batch in this process with the fake detector, and returns its `RunSummary`."""
    monkeypatch.setenv("FAKE_DETECTOR_CALLS", harness.environment["FAKE_DETECTOR_CALLS"])
    monkeypatch.setattr(runner, "LocalPool", InlinePool)

    def run_batch(*inputs, model=None, threshold=0.5, mpp=None, roi=None, retry_failed=False, **settings):
        options = {"model": model, "threshold": threshold, "mpp": mpp, "roi": roi}
        config = create_run_config(Settings(**settings), detector_factory=FakeDetectorFactory(), **options)
        batch_runner = runner.BatchRunner(harness.output_directory, config, retry_failed=retry_failed)
        return batch_runner.run_batch(inputs or [harness.inbox])

    return run_batch
