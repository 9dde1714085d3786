"""Scans on an executor's workers, which read their own ranges and send back statistics.

A view of a file travels as its path and offsets. A task can run twice without harm, so an
executor that retries, as Dask does when a worker dies, gives the same result.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import reduce
from typing import NamedTuple, Self, TypeVar

from tensormatch.core.boxes import tiles
from tensormatch.core.errors import Error
from tensormatch.engine import scan, subnormals
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.statistics import Statistics

Item = TypeVar("Item")
Job = tuple[Pair, Plan]

TASK = 1 << 25
"""The values in one task: enough that scheduling it takes a small share of its time."""
_PER_PAIR = 1 << 16
"""Starting on a pair takes as long as scanning this many values."""
_TASKS_AHEAD = 512


class _Task:
    """Jobs that travel together: one part of a large pair, or many small pairs."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.cost = 0
        self.future: Future[list[Statistics]] | None = None
        self.retried = False


class _Started(NamedTuple):
    pair: Pair
    plan: Plan
    places: list[tuple[_Task, int]]
    """The task of each part, and the part's place in it."""


class Cluster:
    """Runs scans on an executor, with `measure` as their `scan.Scanner`.

    As a context manager, it cancels the tasks that have not run when it exits.
    """

    def __init__(self, executor: Executor) -> None:
        if not callable(getattr(executor, "submit", None)):
            raise Error(f"executor must be a concurrent.futures executor, not {executor!r}")
        self._executor = executor
        self._filling = _Task()
        self._running: set[Future[list[Statistics]]] = set()
        self._next: _Started | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        for future in self._running:
            future.cancel()

    def ahead(self, items: Iterable[Item], job_of: Callable[[Item], Job | None]) -> Iterator[Item]:
        """Yield ``items``, having started their jobs well before `measure` needs the results."""
        waiting: deque[tuple[Item, _Started | None]] = deque()
        for item in items:
            job = job_of(item)
            waiting.append((item, self._start(*job) if job and _travels(job[0]) else None))
            while waiting and len(self._running) > _TASKS_AHEAD:
                due, self._next = waiting.popleft()
                yield due
        self._submit()
        while waiting:
            due, self._next = waiting.popleft()
            yield due

    def measure(self, pair: Pair, plan: Plan) -> Statistics:
        if not _travels(pair):
            return scan.measure_here(pair, plan)
        started, self._next = self._next, None
        if started is None or started.pair is not pair or started.plan != plan:
            started = self._start(pair, plan)
        return reduce(Statistics.merge, [self._result(task)[at] for task, at in started.places])

    def _start(self, pair: Pair, plan: Plan) -> _Started:
        places = []
        for part in _parts(pair):
            cost = max(part.actual.size, _PER_PAIR)
            if self._filling.cost + cost > TASK:
                self._submit()
            task = self._filling
            places.append((task, len(task.jobs)))
            task.jobs.append((part, plan))
            task.cost += cost
        return _Started(pair, plan, places)

    def _submit(self) -> None:
        if self._filling.jobs:
            self._send(self._filling)
            self._filling = _Task()

    def _send(self, task: _Task) -> None:
        try:
            task.future = self._executor.submit(measure_all, task.jobs)
        except Exception as error:
            raise _failed(error) from error
        self._running.add(task.future)

    def _result(self, task: _Task) -> list[Statistics]:
        if task.future is None:
            self._submit()
        assert task.future is not None
        self._running.discard(task.future)
        try:
            return task.future.result()
        except Error as error:
            raise Error(f"on a worker: {error}") from error
        except Exception as error:
            if task.retried:
                raise _failed(error) from error
        # Dask's executor fails a task whose worker dies just as it hands over the result.
        task.retried = True
        self._send(task)
        return self._result(task)


@subnormals.kept
def measure_all(jobs: list[Job]) -> list[Statistics]:
    """What a worker runs."""
    return [scan.measure_here(pair, plan) for pair, plan in jobs]


def _travels(pair: Pair) -> bool:
    """Whether to send a pair to workers. Device, sharded and sparse values stay here."""
    sides = pair.actual, pair.expected
    return not any(side.device != "cpu" or side.sharded or side.sparse for side in sides)


def _parts(pair: Pair) -> list[Pair]:
    # Each part of a compressed stream would have to inflate all that comes before it.
    if pair.actual.size <= TASK or pair.actual.sequential or pair.expected.sequential:
        return [pair]
    return [pair.part(box) for box in tiles(pair.shape, TASK)]


def _failed(error: Exception) -> Error:
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Error(f"the executor could not run a scan: {cause}")
