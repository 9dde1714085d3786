"""Final outputs that are neither tensors nor containers, such as key-value caches."""

from types import SimpleNamespace

import pytest
import torch
from models import nets
from torch import nn

import tensormatch as tm

X = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1, 1, 1, 1], [0, 0, 0, 1]])


def returning(make):
    model = nn.Sequential(nn.Tanh())
    model.register_forward_hook(lambda _, __, x: {"logits": x, "cache": make(x)})
    return model


def cache(x, heads=4):
    """Laid out as in Transformers. With as many heads as tokens, a mask would fit either axis."""
    keys = torch.stack([x * (head + 1) for head in range(heads)], 1)
    return SimpleNamespace(layers=[SimpleNamespace(keys=keys, values=-keys, seen=x.shape[1])])


def cyclic(x):
    box = SimpleNamespace(x=x, library=torch, kind=nn.Linear, owner=nn.LayerNorm(2))
    box.others = [box]
    return box


@pytest.mark.parametrize("make", [cache, nets.Slots, cyclic, lambda x: f"{x.sum():.4f}"])
def test_what_an_object_holds_is_compared(make, tmp_path):
    model, wrong = returning(make), returning(lambda x: make(x * 1.01))
    saved = tm.record(model, X, tmp_path / "run.safetensors")
    for expected in model, saved:
        report = tm.compare_models(returning(make), expected, X)
        assert report.ok and not report.not_compared
        assert tm.compare_models(wrong, expected, X).first_divergence == ""


def test_a_cache_pairs_with_tuples_and_may_be_left_out():
    def legacy(x):
        return [(layer.keys, layer.values) for layer in cache(x).layers]

    model, without = returning(cache), returning(lambda x: None)
    assert tm.compare_models(returning(legacy), model, X).ok
    report = tm.compare_models(without, model, X)
    assert report.ok and "only in expected: the output cache.layers.0.keys" in str(report)


@pytest.mark.parametrize("heads", [2, 4])
@pytest.mark.parametrize("window", [4, 2])
def test_the_mask_covers_the_padding_of_a_cache_and_no_more(heads, window):
    def changed(token):
        def make(x):
            made = cache(x[:, -window:], heads)
            made.layers[0].keys[1, :, token] += 1
            return made

        return returning(make)

    model = returning(lambda x: cache(x[:, -window:], heads))
    assert tm.compare_models(changed(-2), model, X, mask=MASK).ok
    assert not tm.compare_models(changed(-1), model, X, mask=MASK).ok


def test_the_mask_follows_tokens_onto_one_axis():
    def flat(change):
        return nets.chain(lambda x: (x + change[..., None]).flatten(0, 1), lambda x: x.view_as(X))

    assert tm.compare_models(flat(1 - MASK), flat(0 * MASK), X, mask=MASK).ok
    assert tm.compare_models(flat(MASK), flat(0 * MASK), X, mask=MASK).first_divergence == "0"
