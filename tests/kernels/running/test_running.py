import random

import numpy as np
import pytest
import torch
from torch import nn

from tensormatch.kernels.running.generators import forked_generators
from tensormatch.kernels.running.torch_widening import widened


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_generators_are_seeded_and_put_back_after_an_exception():
    with forked_generators():
        following = draw()
    with forked_generators(seed=1) as drew:
        assert not drew()
        seeded = draw()
        assert drew()
    with pytest.raises(KeyError), forked_generators(seed=1):
        assert draw() == seeded
        raise KeyError
    assert draw() == following != seeded


def test_casts_and_new_tensors_stay_wide():
    x = torch.tensor([1 + 2**-40], dtype=torch.float64)
    with widened(torch.float64):
        total = torch.zeros(1)
        total += x.float().bfloat16()
        weights = x.softmax(0, dtype=torch.float32)
        codes = x.to(torch.float8_e4m3fn)
    assert total.item() == x.item()
    assert (weights.dtype, codes.dtype) == (torch.float64, torch.float8_e4m3fn)
    assert torch.get_default_dtype() is torch.float32


def test_a_narrow_module_runs_wide_without_a_copy():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).bfloat16()
    x = torch.randn(3, 8)
    with widened(torch.float32):
        found = model(x)
    assert model[0].weight.dtype is torch.bfloat16
    assert torch.equal(found, model.float()(x))


def test_writes_reach_a_narrow_tensor_through_its_views():
    cache = torch.zeros(2, 2, dtype=torch.bfloat16)
    with widened(torch.float32):
        cache[0] += torch.ones(2)
    assert cache.tolist() == [[1, 1], [0, 0]]


def test_bits_are_those_of_the_type_that_the_code_asked_for():
    with widened(torch.float64):
        bits = torch.ones(2, dtype=torch.float64).float().view(torch.int32)
    assert bits.tolist() == [0x3F800000] * 2
