"""What the benchmark scripts share: timing, and a Markdown table."""

import compileall
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import tensormatch


def best(call: Callable[[], object], seconds: float = 1.0, runs: int = 3) -> float:
    """The shortest time of one call, over at least ``runs`` calls and about ``seconds``.

    A failed assertion counts as a result, and its message is built.
    """
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        try:
            call()
        except AssertionError as error:
            str(error)
        times.append(time.perf_counter() - start)
    return min(times)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def ratio(peer: float, ours: float) -> str:
    return f"{peer / ours:.{0 if peer >= 10 * ours else 1}f}x"


def header(*titles: str) -> None:
    row(titles)
    row("---" for _ in titles)


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def compile_package() -> None:
    """An installed package has its bytecode, as the peers do, but a checkout may have none."""
    compileall.compile_dir(Path(tensormatch.__file__).parent, quiet=1)
