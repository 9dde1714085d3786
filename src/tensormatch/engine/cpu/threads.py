"""Shares blocks among the cores. A pool of our own is safe beside OpenMP, and after a fork."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def cores() -> int:
    """The cores that this process may use, up to the 16 that fill any memory bus."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, 16)


@cache
def _pool() -> Any:
    from concurrent.futures import ThreadPoolExecutor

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

    def run() -> Result:
        nonlocal stopped
        try:
            return work(iter(take, None))
        finally:
            stopped = True

    try:
        helpers = [_pool().submit(run) for _ in range(workers - 1)]
    except RuntimeError:  # The interpreter is exiting, or no thread can be started.
        helpers = []
    try:
        mine = run()
    finally:
        # Wait even after an error: the helpers are reading memory that the caller may free.
        started = [helper for helper in helpers if not helper.cancel()]
        for helper in started:
            helper.exception()
    return [mine, *(helper.result() for helper in started)]
