"""How many threads a scan uses."""

import os

import pytest

from tensormatch.engine.cpu import threads


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, [1]),
        (
            "4:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": 300, "cpu/cpu.cfs_period_us": 100},
            [3],
        ),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, []),
        (None, {}, []),
    ],
)
def test_quotas_come_from_cgroups(tmp_path, membership, files, quotas):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if membership:
        contents["proc/self/cgroup"] = f"5:cpuset:/\n{membership}"
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert threads.cpu_quotas(tmp_path) == quotas


@pytest.mark.parametrize(
    ("setting", "quotas", "count"),
    [("", [], 8), ("", [6, 3], 3), ("2", [3], 2), ("4,1", [], 4), ("64", [], 8), ("0", [], 8)],
)
def test_the_tightest_limit_holds(monkeypatch, setting, quotas, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8), raising=False)
    monkeypatch.setattr(threads, "cpu_quotas", lambda root: quotas)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert threads.cores.__wrapped__() == count
