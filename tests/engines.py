"""Runs a scan on a chosen engine, whatever the size of the job."""

from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch

from tensormatch.backends import view_of
from tensormatch.backends.torch_tensors import TorchView
from tensormatch.engine import scan
from tensormatch.engine.cpu import host
from tensormatch.engine.cpu.jit.compiled_loop import compiled_loop
from tensormatch.engine.cpu.jit.policy import WORDS
from tensormatch.engine.cpu.numpy_loop import numpy_loop
from tensormatch.engine.pair import Pair

ENGINES = ["numpy", "numba", "triton"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@cache
def numba_loop(traits, method):
    if not traits.compilable:
        return numpy_loop(traits)
    return compiled_loop(WORDS if method == "same" else traits, method, compile=True)


def on_device(array):
    """A view for the Triton engine, with the array's strides: on a GPU, or interpreted."""
    view = view_of(array)
    order = np.argsort(array.strides, kind="stable")[::-1].tolist()
    stored = np.array(array.transpose(order), order="C")
    raw = torch.from_numpy(stored.reshape(-1).view(np.uint8)).to(DEVICE)
    tensor = raw.view(getattr(torch, view.dtype.name)).reshape(stored.shape)
    tensor = tensor.permute(np.argsort(order).tolist())
    return TorchView(tensor, view.dtype).replace(gpu=True, data=tensor)


def run(engine, actual, expected, criterion, mask=None):
    """The quick verdict, and the statistics."""
    make = on_device if engine == "triton" else view_of
    pair = Pair(make(actual), make(expected), None if mask is None else make(mask))
    with scanning_with(engine):
        return scan.passes(pair, criterion), scan.measure(pair, criterion)


@contextmanager
def scanning_with(engine):
    if engine == "triton":
        pytest.importorskip("triton")
    chosen = numba_loop if engine == "numba" else lambda traits, method: numpy_loop(traits)
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(host, "loop_for", lambda traits, method, size: chosen(traits, method))
        yield
