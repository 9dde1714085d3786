"""Shares blocks among the cores. A pool of our own is safe beside OpenMP, and after a fork."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from tensormatch.engine import subnormals

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def cores() -> int:
    """How many threads a scan may use.

    That is the least of the process's CPU affinity, its container's CPU quota,
    ``OMP_NUM_THREADS``, and 16, which fill any memory bus.
    """
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [usable or 1, 16, *cpu_quotas(Path("/"))]
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        limits.append(int(asked))
    return min(limits)


def cpu_quotas(root: Path) -> list[int]:
    """The CPU quotas of this process's cgroups and their ancestors, rounded up to whole cores."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # Not Linux.
        return []
    quotas = []
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # Version 2 has one hierarchy.
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            with suppress(OSError, ValueError):  # No such file, or "max" for no quota.
                text = " ".join((root / mount / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas


@cache
def _pool() -> Any:
    from concurrent.futures import ThreadPoolExecutor  # Small checks never pay for this import.

    return ThreadPoolExecutor(max(cores() - 1, 1), thread_name_prefix="tensormatch")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def both(work: Callable[[Item], Result], first: Item, second: Item) -> tuple[Result, Result]:
    """``work`` on each of two items, at the same time if there is a core for it."""
    turns = enumerate([first, second])
    shares = share(lambda items: [(at, work(item)) for at, item in items], turns, min(cores(), 2))
    results = dict(chain.from_iterable(shares))
    return results[0], results[1]


def share(
    work: Callable[[Iterator[Item]], Result], items: Iterator[Item], workers: int
) -> list[Result]:
    """Run ``work`` on up to ``workers`` threads, this one included, over one stream of items.

    Once any of them returns or raises, the others get no more items.
    """
    if workers <= 1:
        return [work(items)]
    lock, stopped = threading.Lock(), False

    def take() -> Item | None:
        with lock:
            return None if stopped else next(items, None)

    @subnormals.kept
    def run() -> Result:
        nonlocal stopped
        try:
            return work(iter(take, None))
        finally:
            stopped = True

    try:
        futures = [_pool().submit(run) for _ in range(workers - 1)]
    except RuntimeError:  # The interpreter is exiting, or no thread can be started.
        futures = []
    try:
        own = run()
    finally:
        # Wait even after an error: the other threads are reading memory that the caller may free.
        started = [future for future in futures if not future.cancel()]
        for future in started:
            future.exception()
    return [own, *(future.result() for future in started)]
