import os

import pytest

from gpudcis.batch.workers.planning import plan_thread_count, plan_workers
from gpudcis.config.batch import BatchSettings
from gpudcis.utils.resources import GIB, ResourceLimits, read_resource_limits

DEFAULTS = BatchSettings()
CGROUP_V2 = {"proc/self/cgroup": "0::/job/step", "job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
    "cpu,cpuacct/cpu.cfs_quota_us": "300000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("files", "memory_file"), [(CGROUP_V2, "job/step/memory.max"), (CGROUP_V1, "memory/memory.limit_in_bytes")]
)
def test_affinity_and_cgroups_limit_resources(tmp_path, monkeypatch, files, memory_file):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert read_resource_limits(tmp_path).cpu_count == 8
    for name, text in {**files, memory_file: str(GIB)}.items():
        path = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert read_resource_limits(tmp_path) == ResourceLimits(3, GIB)


@pytest.mark.parametrize("cpu_count", [1, 2, 3, 16, 64])
@pytest.mark.parametrize("memory_gib", [2, 9, 256])
def test_plan_uses_all_cpus_within_memory(cpu_count, memory_gib):
    limits = ResourceLimits(cpu_count, memory_gib * GIB)
    worker_count = len(plan_workers(limits, DEFAULTS, []))
    assert worker_count == 1 or worker_count * 4 <= memory_gib
    assert plan_thread_count(limits, DEFAULTS, 1) == cpu_count
    assert cpu_count <= worker_count * plan_thread_count(limits, DEFAULTS, worker_count) <= 3 * cpu_count


def test_gpu_gets_second_worker_if_memory_allows():
    gpu_memory_bytes = [80 * GIB, 12 * GIB, 24 * GIB]
    assert plan_workers(ResourceLimits(16, 128 * GIB), DEFAULTS, gpu_memory_bytes) == [0, 1, 2, 0, 2]
    assert plan_workers(ResourceLimits(16, 16 * GIB), DEFAULTS, gpu_memory_bytes) == [0, 1, 2]
