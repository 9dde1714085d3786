import numpy as np
import pytest
import torch

import tensormatch as tm


def test_holds_arrays_without_copying_and_in_order():
    array, named = np.zeros(3), tm.Tensor(torch.ones(2), names="N")
    tensors = tm.TensorMap({"z": array})
    tensors.insert("a", named)
    assert list(tensors) == list(tensors.views()) == ["z", "a"]
    assert tensors["z"].array is array and tensors["a"] is named
    assert len(tensors) == 2 and "a" in tensors and "b" not in tensors
    assert tensors.get("b") is None and tensors.get("b", 7) == 7
    assert "'z': float64[3]" in repr(tensors)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("w", np.ones(1), "already"),
        ("x", None, "None"),
        ("x", "text", "a str"),
        ("x", torch.empty(2, device="meta"), "no values"),
        (3, np.ones(1), "string"),
    ],
)
def test_insert_refuses(key, value, cause):
    tensors = tm.TensorMap({"w": np.zeros(1)})
    with pytest.raises(tm.Error, match=cause):
        tensors.insert(key, value)
    assert list(tensors) == ["w"] and tensors.item("w") == 0


def test_a_missing_key_suggests_near_ones():
    tensors = tm.TensorMap({"layer.weight": np.ones(1)})
    with pytest.raises(KeyError, match=r"did you mean 'layer\.weight'") as caught:
        tensors["layer.wieght"]
    assert isinstance(caught.value, tm.Error)
    with pytest.raises(tm.Error, match="the keys are"):
        tensors["q"]


def test_item_is_live_and_bounded():
    array = np.arange(6).reshape(2, 3).T
    tensors = tm.TensorMap({"x": array})
    assert tensors.item("x", 1) == 3
    array[0, 1] = 9
    assert tensors.item("x", 1) == 9
    assert tensors.item("y", default=None) is None
    with pytest.raises(KeyError):
        tensors.item("y")
    for offset in (-1, 6):
        with pytest.raises(tm.Error, match="out of bounds"):
            tensors.item("x", offset, default=0)
