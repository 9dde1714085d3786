import random

import numpy as np
import pytest

import tensormatch as tm


def test_basic_indexing_and_iteration(make):
    x = make("N=2 C=3 W=4")
    assert x[0].names == ("C", "W") and x[..., 1:, 0].names == ("N", "C")
    assert x[:, None, -1].names == ("N", None, "W") and x[0, 0, 0].names == ()
    assert [row.names for row in x] == [("C", "W")] * len(x)
    assert x[0, 0, 0].item() in x and 7 not in x


def test_indexing_by_name(make):
    x = make("N=2 C=3 W=4")
    assert x[{"W": slice(1, 3), "N": 1}].equal(x[1, :, 1:3])
    assert x[{"C": [2, 0]}].names == x.names and x[{}].equal(x)
    for key, phrase in (({"Z": 0}, "not found"), ({"N": 0, 0: 1}, "more than once"), ("N", "name")):
        with pytest.raises(tm.Error, match=phrase):
            x[key]


def test_index_arrays_bring_their_names(make):
    table, tokens = make("V=5 D=4"), make("N=2 T=3", np.arange(6) % 5)
    assert table[tokens].names == ("N", "T", "D")
    assert table[table > 0.5].names == (None,) and table[table[:, 0] > 0.5].names == ("V", "D")
    with pytest.raises(tm.Error, match="do not match"):
        table[make("D=5") > 0]


def test_an_index_out_of_range_is_never_clamped(make):
    x = make("N=2 C=3")
    with pytest.raises(IndexError):
        x[..., 3]
    with pytest.raises(IndexError):
        x.select("N", -3)
    with pytest.raises((IndexError, RuntimeError)):
        x.index_select("C", make("_=1", [3]))


def test_assignment(make, backend):
    x, row = make("N=2 C=3"), make("C=3")
    if backend == "jax":
        with pytest.raises(tm.Error, match="immutable"):
            x[0] = row
        return
    x[{"N": 1}] = row
    x[x < 0.3] = 0
    x[0, 0].fill_(9)
    assert x[1].equal(row.masked_fill(row < 0.3, 0)) and x[0, 0] == 9
    with pytest.raises(tm.Error, match="do not match"):
        x[0] = row.rename("W")


def test_random_keys_never_give_wrong_names(make):
    """Each name has a size of its own, so a name in the wrong place shows in the shape."""
    sizes = {"A": 2, "B": 3, "C": 4, "D": 5, "I": 6, None: 1}
    x, index = make("A=2 B=3 C=4 D=5"), make("I=6", [0, 1] * 3)
    parts, rng = [0, slice(None), slice(None), None, index, index], random.Random(0)
    for _ in range(60):
        key = rng.choices(parts, k=rng.randint(1, 4))
        if rng.random() < 0.5:
            key.insert(rng.randint(0, len(key)), ...)
        result = x[tuple(key)]
        assert tuple(sizes[name] for name in result.names) == result.shape, key
