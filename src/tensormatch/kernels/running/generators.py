"""Saves, seeds and restores the global random generators of Python, NumPy and PyTorch."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]


@contextmanager
def forked_generators(device: Any = None, seed: int | None = None) -> Iterator[Callable[[], bool]]:
    """Put the global generators back afterwards, so that two runs in a row draw the same numbers.

    Yields a test of whether any numbers have been drawn.

    Args:
        device: A PyTorch device, whose own generator is included.
        seed: What to seed the generators with first, from 0 to 2**32 - 1.
    """
    generators = list(_generators(device))
    saved = [generator.get_state() for generator in generators]

    def states() -> list[bytes]:
        return [_as_bytes(generator.get_state()) for generator in generators]

    try:
        if seed is not None:
            for generator in generators:
                generator.seed(seed)
        start = states()
        yield lambda: states() != start
    finally:
        for generator, state in zip(generators, saved, strict=True):
            generator.set_state(state)


def _generators(device: Any) -> Iterator[_Generator]:
    yield _Generator(random.getstate, random.setstate, random.seed)
    yield _Generator(lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.seed)
    if (torch := sys.modules.get("torch")) is None:
        return
    host = torch.default_generator  # `torch.manual_seed` would seed every device too.
    yield _Generator(host.get_state, host.set_state, host.manual_seed)
    if isinstance(device, torch.device) and device.type not in ("cpu", "meta"):
        module = getattr(torch, device.type, None)
        if module is not None and hasattr(module, "get_rng_state"):

            def set_state(state: Any) -> None:
                module.set_rng_state(state, device)

            def seed(number: int) -> None:
                set_state(torch.Generator(device).manual_seed(number).get_state())

            yield _Generator(lambda: module.get_rng_state(device), set_state, seed)


def _as_bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if hasattr(state, "numpy") else pickle.dumps(state)
