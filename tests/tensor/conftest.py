from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensormatch as tm

HOST = jax.devices("cpu")[0]
CONVERT = {"numpy": np.array, "torch": torch.tensor, "jax": partial(jnp.asarray, device=HOST)}


@pytest.fixture(params=CONVERT)
def backend(request):
    return request.param


@pytest.fixture
def make(backend):
    """``make("N=2 C=3 _=4")``: seeded floats between 0.1 and 0.9. ``_`` is unnamed."""
    rng = np.random.default_rng(0)

    def build(dims, values=None):
        terms = [word.split("=") for word in dims.split()]
        shape = [int(size) for _, size in terms]
        if values is None:
            values = rng.uniform(0.1, 0.9, shape).astype("float32")
        array = CONVERT[backend](np.reshape(values, shape))
        return tm.Tensor(array, [None if name == "_" else name for name, _ in terms])

    return build
