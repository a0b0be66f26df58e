"""The `gpudcis` command with the fake detector."""

from gpudcis.cli import batch, main
from tests.batch.fakes import FakeDetectorFactory

if __name__ == "__main__":
    batch.detector_factory.set(FakeDetectorFactory())
    main()
