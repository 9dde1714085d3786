"""No number in a pickle escapes a comparison, whatever holds it."""

import argparse
import array
import collections
import datetime
import decimal
import enum
import fractions
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
from backends.test_objects import Packed
from formats.writers import not_matching, refused

import tensormatch as tm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Point = collections.namedtuple("Point", "x y")
Empty = collections.namedtuple("Empty", "")
Mode = enum.Enum("Mode", {"A": "1", "B": "2"})


class Slots:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


class Appended(np.ndarray):
    def __reduce_ex__(self, protocol):
        maker, arguments, state = super().__reduce__()
        return maker, arguments, (*state, self.scale)


class Paired(np.ndarray):
    def __reduce_ex__(self, protocol):
        maker, arguments, state = super().__reduce__()
        return maker, arguments, (state, vars(self))


class Table(dict):
    def __reduce__(self):
        return Table, (self.scale,), None, None, iter(self.items())


def scaled(value, scale):
    value.scale = scale
    return value


def aliased(v):
    one, two = [torch.ones(1)], [torch.zeros(1)]
    return argparse.Namespace(first=one, second=two, third=[one, two][v - 1])


def module(**attributes):
    made = torch.nn.LayerNorm(2)
    vars(made).update(attributes)
    return made


AS_IN_MEMORY = {
    "jax": lambda v: jnp.full((2, 3), v, "bfloat16"),
    "key": jax.random.key,
    "masked": lambda v: np.ma.array([1.0, v], mask=[1, 0]),
    "mask": lambda v: np.ma.array([[1.0, 2], [3, 4]], mask=[[0, v - 1], [0, 0]]).T,
    "masked record": lambda v: np.ma.array([(1, v)] * 2, "f4,i2", mask=[(1, 0), (0, 0)]),
    "record": lambda v: np.array([(1, [2, v])], [("a", ">f4"), ("b", "i2", 2)]),
    "recarray": lambda v: np.rec.array([(1.0, v)], names="a,b"),
    "one record": lambda v: np.array([(1, v)], "f4,i4")[0],
    "record of objects": lambda v: np.array([(v, "x")], [("a", "O"), ("b", "O")]),
    "date": lambda v: np.array([v], "M8[2D]"),
    "duration": lambda v: np.timedelta64(v, "s"),
    "axes": lambda v: (np.arange(24.0) * v).reshape(2, 3, 4).transpose(1, 2, 0),
    "array": lambda v: array.array("f", [1, v]),
    "deque": lambda v: collections.deque([v, 3.0], 5),
    "range": lambda v: range(v, 4),
    "set": lambda v: {v, 7},
    "frozenset": lambda v: frozenset([(v, "a")]),
    "namespace": lambda v: argparse.Namespace(lr=v / 10, name="run"),
    "slots": Slots,
    "fraction": lambda v: fractions.Fraction(v, 3),
    "aliased": aliased,
    "wrapper": lambda v: Packed(np.ones(2) * v, 1),
    "wrapper's shape": lambda v: Packed(np.ones(2), 1, (2, v)),
    "wrapper's attribute": lambda v: Packed(np.ones(2), {"block": [1, v], "mode": Mode.A}),
    "wrapper's enum": lambda v: Packed(np.ones(2), Mode(str(v))),
    "NumPy keys": lambda v: {np.int64(0): 1, np.int64(v): 2, np.str_("a"): 3},
    "tuple keys": lambda v: {(np.int64(v), "a"): 1, (2,): 1},
    "bytes": lambda v: bytes([255, v]),
    "labels": lambda v: {0: "cat", v: "dog"},
    "ordered labels": lambda v: collections.OrderedDict({v / 2: ["cat"]}),
    "enum": lambda v: Mode(str(v)),
    "words": lambda v: ["a"] * v,
    "decimal": lambda v: decimal.Decimal(v),
    "tensor keys": lambda v: {torch.ones(2000).index_fill(0, torch.tensor(999), v): 1},
    "day": lambda v: datetime.date(2020, 1, v),
    "named tuple": lambda v: Point(1, v),
    "empty named tuple": lambda v: Point(Empty(), v),
    "named tuples": lambda v: Point(Point(torch.ones(2) * v, "text"), None),
}
ONLY_IN_FILES = {
    "frame": lambda v: pandas.DataFrame({"a": [1, v], "b": [0.5, 1]}),
    "scipy": lambda v: scipy.sparse.csr_array(np.eye(2) * v),
    "nested": lambda v: torch.nested.nested_tensor([torch.ones(1), torch.ones(2) * v]),
    "generator": np.random.default_rng,
    "storage": lambda v: torch.full((2,), v).storage(),
    "date key": lambda v: {datetime.date(2020, 1, v): 1},
    "set key": lambda v: {frozenset([v / 2]): 1},
    "appended state": lambda v: scaled(np.ones(2).view(Appended), v),
    "paired state": lambda v: scaled(np.ones(2).view(Paired), v),
    "subclass's values": lambda v: scaled(np.full(2, v).view(Paired), 1),
    "dict's argument": lambda v: scaled(Table(w=torch.ones(1)), v),
    "one more list": lambda v: module(**{"tables": [torch.ones(1)]} if v == 2 else {}),
    "named like a hook": lambda v: module(_scale_hook=v, _metadata=v),
    "eps": lambda v: module(eps=v),
    "one more attribute": lambda v: module(**{"scale": 2.0} if v == 2 else {}),
    "attribute": lambda v: module(sizes=[{"a": 1}, {"a": 1, "b": 2}][v - 1]),
    "activation": lambda v: torch.nn.Sequential([torch.nn.ReLU, torch.nn.Tanh][v - 1]()),
}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", AS_IN_MEMORY | ONLY_IN_FILES)
def test_a_change_in_any_object_fails(kind, protocol):
    make = (AS_IN_MEMORY | ONLY_IN_FILES)[kind]
    for name, value in (("a", 1), ("same", 1), ("b", 2)):
        torch.save({"step": 1, "x": make(value)}, f"{name}.pt", pickle_protocol=protocol)
    report = tm.compare(tm.load("a.pt"), tm.load("same.pt"))
    assert report.ok and set(report.not_compared.values()) <= {"dict"}
    assert not_matching("a.pt", "b.pt") and not_matching("b.pt", "a.pt")
    if kind in AS_IN_MEMORY:
        assert not not_matching("b.pt", {"step": 1, "x": make(2)})
        assert not_matching("a.pt", {"step": 1, "x": make(2)})


def test_an_array_of_an_unknown_dtype_never_passes():
    torch.save({"x": np.zeros(2, "V2")}, "a.pt")
    refused("a.pt", "dtype that cannot be read")


@pytest.mark.parametrize("protocol", [0, 1, 2, 4])
def test_a_bare_pickle(protocol):
    state = {"np": np.arange(3), "torch": torch.nn.Parameter(torch.arange(6.0).view(2, 3).T)}
    Path("a.pkl").write_bytes(pickle.dumps(state, protocol))
    tm.assert_equal(tm.load("a.pkl"), state)
    Path("a.pkl").write_bytes(pickle.dumps(state, protocol) * 2)
    refused("a.pkl", "appended")


def test_attributes_follow_renames():
    torch.save({"module": module(table=torch.ones(2))}, "a.pt")
    torch.save(module(table=torch.zeros(2)), "b.pt")
    for sides in (("a.pt", "b.pt"), ("b.pt", "a.pt")):
        assert not_matching(*sides, rename_keys={r"^module\.": ""}) == {"table"}
    Path("map.toml").write_text('format = 1\n[[rule]]\nactual = "module.{*}"\nexpected = "{*}"')
    assert not_matching("a.pt", "b.pt", map="map.toml") == {"module.table"}


@pytest.mark.parametrize("item", [b"N", b"]", b"\x8f", b"K\1"])
def test_entries_are_limited_while_the_pickle_is_read(item, monkeypatch):
    monkeypatch.setattr("tensormatch.formats.limits.PICKLE_MEMORY", 1 << 20)
    Path("a.pkl").write_bytes(b"\x80\4](" + item * 100_000 + b"this is never reached")
    refused("a.pkl", "more than the limit of 1 MiB")


def test_a_decimal_on_one_side_only_fails():
    torch.save({"step": 1, "price": decimal.Decimal("1.5")}, "a.pt")
    assert not_matching("a.pt", {"step": 1}) == {"price"}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("held", [1 << 1100, [1, -1 << 1100], {1, 2}], ids=["int", "list", "set"])
def test_numbers_that_no_tensor_holds_may_not_be_lost(held, protocol):
    kept = {"w": torch.ones(2), "state": held}
    torch.save(kept, "kept.pt", pickle_protocol=protocol)
    torch.save({"w": torch.ones(2)}, "lost.pt")
    assert tm.all_close(tm.load("kept.pt"), kept)
    assert tm.all_close(tm.load("kept.pt"), tm.load("kept.pt"))
    assert not tm.all_close(tm.load("lost.pt"), tm.load("kept.pt"))
    assert not tm.all_close(tm.load("kept.pt"), tm.load("lost.pt"))


@pytest.mark.parametrize("held", [{1, 2}, frozenset([(0.5, "a")]), b"\0\1", slice(3)])
def test_numbers_in_an_attribute_may_not_be_lost(held):
    kept, lost = argparse.Namespace(w=np.ones(2), pruned=held), argparse.Namespace(w=np.ones(2))
    assert tm.all_close(kept, argparse.Namespace(**vars(kept)))
    assert not tm.all_close(lost, kept) and not tm.all_close(kept, lost)


def test_a_pickled_object_differs_from_one_of_another_class():
    kinds = torch.distributions.Normal, torch.distributions.Laplace
    normal, laplace = ({"prior": kind(torch.zeros(2), 1.0)} for kind in kinds)
    torch.save(normal, "normal.pt")
    assert tm.all_close(normal, tm.load("normal.pt"))
    assert not tm.all_close(laplace, tm.load("normal.pt"))
    assert not tm.all_close(tm.load("normal.pt"), laplace)


@pytest.mark.parametrize("holder", [argparse.Namespace, module])
@pytest.mark.parametrize(
    "held",
    [Mode.A, ValueError("a"), datetime.date(2020, 1, 2), np.random.default_rng(0)],
    ids=lambda held: type(held).__name__,
)
def test_a_pickled_attribute_that_is_no_text_may_not_be_lost(holder, held):
    torch.save(holder(step=1, held=held), "kept.pt")
    torch.save(holder(step=1, name="run", folder=Path("runs")), "lost.pt")
    torch.save(holder(step=1), "bare.pt")
    assert not not_matching("kept.pt", "kept.pt") and not not_matching("lost.pt", "bare.pt")
    assert not_matching("kept.pt", "lost.pt") and not_matching("lost.pt", "kept.pt")
    if holder is module:
        tm.assert_equal(tm.load("kept.pt"), module().state_dict())
