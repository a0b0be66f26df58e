"""Spawns worker processes. It imports only the standard library, so that a command can call it first."""

import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe


class ChildProcess:
    """A worker that imports its libraries and then waits for its configuration on `connection`.

    `visible_gpu`, if given, becomes its `CUDA_VISIBLE_DEVICES`.
    """

    def __init__(self, visible_gpu: str | None = None) -> None:
        self.connection, child_connection = Pipe()
        # Idle OpenMP threads would spin on the cores that other workers need.
        environment = {"OMP_WAIT_POLICY": "passive", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        if visible_gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = visible_gpu
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpudcis.batch.workers.main", str(child_connection.fileno())],
                pass_fds=[child_connection.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=2,
                process_group=0,  # Only the parent handles Ctrl-C.
            )

    def wait_for_exit(self) -> int | None:
        """Return the exit status, or None if the process is still running after 1 s, as on a hung file system."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(1)
        return None

    def close(self) -> None:
        """Kill the process and close its connection."""
        self._process.kill()
        self.connection.close()
        self.wait_for_exit()
