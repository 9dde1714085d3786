"""Tensors on a GPU are explained there. Without one, PyTorch's host tensors stand in."""

import pytest
import torch

import tensormatch as tm
from tensormatch.backends import view_of
from tensormatch.backends.torch_tensors import TorchView
from tensormatch.engine import scan

FAULTS = [
    ("scaled", lambda x: x * 2),
    ("offset", lambda x: x + torch.arange(600).to(x)),
    ("transposed", lambda x: x.T.contiguous()),
    ("transposed", lambda x: x.view(600, 6, 100).transpose(0, 1).reshape(600, 600)),
    ("shifted", lambda x: x.roll(2, 1)),
    ("reversed", lambda x: x.flip(1)),
    ("reordered", lambda x: x[torch.randperm(600)]),
    ("reinterpreted", lambda x: x.view(torch.float16)),
    ("rounded", lambda x: x.to(torch.float8_e4m3fn).to(x)),
    ("saturated", lambda x: x.clamp(-1, 1)),
    ("saturated", lambda x: x.where(x < 2, torch.inf)),
    ("unwritten", lambda x: x * (torch.arange(600) < 100).to(x)),
    ("unwritten", lambda x: x.tril()),
]


@pytest.fixture
def on_device(monkeypatch):
    if torch.cuda.is_available():
        return lambda tensor: tensor.cuda()
    plain = TorchView.__init__

    def posing(self, tensor, *arguments):
        plain(self, tensor, *arguments)
        self.gpu, self.device, self.data = True, "cuda:0", tensor

    monkeypatch.setattr(TorchView, "__init__", posing)
    monkeypatch.setattr(scan, "_device_engine", lambda: None)
    return lambda tensor: TorchView(tensor, view_of(tensor).dtype)


@pytest.mark.parametrize(("share", "reads"), [(0, 0), (1, 2)])
def test_each_side_is_read_at_most_once_for_noise(on_device, monkeypatch, share, reads):
    take, taken = TorchView.take, []
    monkeypatch.setattr(TorchView, "take", lambda *both: taken.append(1) or take(*both))
    expected = torch.randn(600, 600, generator=torch.Generator().manual_seed(0))
    actual = expected + share * expected.flip(0).roll(99) / 8
    actual[5, 5] += 0.1
    assert not tm.compare(on_device(actual), on_device(expected)).ok
    assert len(taken) == reads


@pytest.mark.parametrize(("kind", "fault"), FAULTS)
def test_causes_are_verified_on_the_device(on_device, monkeypatch, kind, fault):
    passes = scan.passes

    def only_on_device(pair, criterion):
        assert all(view.gpu or view.device == "cpu" for view in pair[:3] if view)
        return passes(pair, criterion)

    monkeypatch.setattr(scan, "passes", only_on_device)
    expected = torch.randn(600, 600, generator=torch.Generator().manual_seed(0)).bfloat16()
    (entry,) = tm.compare(on_device(fault(expected)), on_device(expected)).entries
    assert (entry.causes[0].kind, entry.causes[0].verified) == (kind, True)
