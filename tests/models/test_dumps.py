"""Mappings of tensors that were saved from a port."""

import pytest
import torch
from torch import nn

import tensormatch as tm


class Classifier(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.body, self.head, self.last = nn.Linear(8, 8), nn.Linear(8, 20), last

    def forward(self, x):
        return self.last(self.head(self.body(x)))


@pytest.mark.parametrize("last", [nn.Softmax(-1), lambda logits: logits.softmax(-1)])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_dump_that_ends_before_a_softmax_is_told_which_name_to_use(last, recorded):
    torch.manual_seed(0)
    model, x = Classifier(last).requires_grad_(False), torch.randn(4, 8)
    expected = tm.record(model, x) if recorded else model
    logits = model.head(hidden := model.body(x))
    report = tm.compare_models({"h": hidden, "logits": logits}, expected, x)
    assert "'logits' is the output of head" in report.reason
    assert report.reason.endswith("to end there on purpose, name it 'head'")
    assert tm.compare_models({"h": hidden, "head": logits}, expected, x).ok
    report = tm.compare_models({"h": hidden, "logits": torch.randn(4, 20)}, expected, x)
    assert not report.ok and "name it" not in str(report)
