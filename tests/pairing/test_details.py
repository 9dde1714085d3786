"""One rule says what needs a partner, whether a value is in memory, a pickle or a snapshot."""

import argparse
import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import itertools
import pickle
import random
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import h5py
import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributed.optim import _apply_optimizer_in_backward

import tensormatch as tm
from tensormatch.pytest_plugin.snapshot_values import rebuilt, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Mode = enum.Enum("Mode", {"A": "1", "B": "2"})


class Bag(dict):
    pass


class Row(list):
    pass


class Coded(torch.Tensor):
    pass


class Kept(np.ndarray):
    def __reduce_ex__(self, protocol):
        maker, arguments, state = super().__reduce__()
        return maker, arguments, (state, vars(self))


@dataclasses.dataclass
class Layer:
    x: torch.Tensor


class Relu:
    pass


class Gelu:
    pass


def on(holder, name, held):
    setattr(holder, name, held)
    return holder


def ones():
    return torch.ones(2)


HOLDERS = {
    "object": lambda: argparse.Namespace(x=ones()),
    "dataclass": lambda: Layer(ones()),
    "dict subclass": lambda: Bag(x=ones()),
    "OrderedDict": lambda: collections.OrderedDict(x=ones()),
    "list subclass": lambda: Row([ones()]),
    "list of numbers": lambda: Row([1.0, 2.0]),
    "tensor subclass": lambda: ones().as_subclass(Coded),
    "array subclass": lambda: np.ones(2).view(Kept),
    "tensor": ones,
    "parameter": lambda: torch.nn.Parameter(ones()),
}
PLAIN_FORMS = {
    "dict subclass": dict,
    "OrderedDict": dict,
    "list subclass": list,
    "list of numbers": list,
    "tensor subclass": lambda tensor: ones(),
    "array subclass": np.array,
}
DROPPING = ("tensor", "parameter")
CONTAINERS = ("dict subclass", "OrderedDict", "list subclass", "list of numbers")
ARRAYS = (
    "NumPy scalar",
    "tensor",
    "array",
    "list of tensors",
    "object with a tensor",
    "bytes",
    "generator",
)
PICKLES = {"pickle", "torch.save", "snapshot of a file"}
NUMBERS = {
    "float": float,
    "bool": lambda v: v == 1,
    "huge int": lambda v: v << 1100,
    "NumPy scalar": np.float32,
    "tensor": lambda v: ones() * v,
    "array": lambda v: np.full(2, v),
    "list": lambda v: [v, 3],
    "mixed list": lambda v: ["a", v],
    "list of tensors": lambda v: [ones()] * v,
    "dict": lambda v: {"name": "a", "k": v},
    "longer dict": lambda v: dict.fromkeys("jk"[:v], 1),
    "labels": lambda v: {0: "cat", v: "dog"},
    "nested labels": lambda v: {v: {"names": ["cat"]}},
    "date": lambda v: datetime.date(2020, 1, v),
    "moment": lambda v: datetime.datetime(2020, 1, v, tzinfo=datetime.UTC),
    "duration": datetime.timedelta,
    "decimal": Decimal,
    "fraction": lambda v: fractions.Fraction(v, 3),
    "set": lambda v: {v, 7},
    "set of tuples": lambda v: frozenset([(v, "a")]),
    "slice": slice,
    "range": lambda v: range(v, 5),
    "deque": lambda v: collections.deque([v]),
    "bytes": lambda v: bytes([255, v]),
    "enum": lambda v: Mode(str(v)),
    "partial": lambda v: functools.partial(max, v),
    "keyword": lambda v: functools.partial(sorted, reverse=v),
    "object": lambda v: SimpleNamespace(scale=v),
    "object with a tensor": lambda v: SimpleNamespace(scale=ones() * v),
    "dict subclass": lambda v: on(Bag(name="a"), "scale", v),
    "random": random.Random,
    "generator": np.random.default_rng,
}
TEXT = {
    "str": str,
    "None": lambda v: [None, "a"][v - 1],
    "words": lambda v: ["a"] * v,
    "bytes of text": lambda v: b"a" * v,
    "dict of text": lambda v: {"name": str(v)},
    "set of text": lambda v: {str(v)},
    "path": lambda v: Path(str(v)),
    "class": lambda v: [Relu, Gelu][v - 1],
    "empty object": lambda v: [Relu, Gelu][v - 1](),
    "dtype": lambda v: [torch.float16, torch.float32][v - 1],
    "NumPy dtype": lambda v: np.dtype(f"i{v}"),
}


def pickled(value, path):
    path.write_bytes(pickle.dumps(value, 5))
    return tm.load(path)


def saved(value, path):
    torch.save(value, path)
    return tm.load(path)


def snapshot(value, path):
    write(value, path.with_suffix(".safetensors"), "test")
    return rebuilt(tm.load(path.with_suffix(".safetensors")))


ROUTES = {
    "memory": lambda value, path: value,
    "pickle": pickled,
    "torch.save": saved,
    "snapshot": snapshot,
    "snapshot of a file": lambda value, path: snapshot(saved(value, path), path),
}


def failures(actual, expected):
    return {entry.path for entry in tm.compare(actual, expected).entries if not entry.ok}


def check(holder, kind, name, routes, folder):
    make, held = HOLDERS[holder], (NUMBERS | TEXT)[kind]
    others = {"same": on(make(), name, held(1)), "changed": on(make(), name, held(2))}
    others |= {"lost": make(), "plain": PLAIN_FORMS.get(holder, lambda _: _)(others["same"])}
    should_fail = {"changed"} | ({"lost"} if kind in NUMBERS and holder not in DROPPING else set())
    if kind in ARRAYS and holder in CONTAINERS:
        should_fail.add("plain")
    value = {"h": on(make(), name, held(1))}
    one = ROUTES[routes[0]](value, folder / "one.pt")
    for change, other in others.items():
        in_memory = failures(value, {"h": other})
        assert bool(in_memory) is (change in should_fail), (change, in_memory)
        two = ROUTES[routes[1]]({"h": other}, folder / f"{change}.pt")
        found = failures(one, two)
        assert found == failures(two, one), change
        if holder in DROPPING and change == "lost" and PICKLES.issuperset(routes):
            assert bool(found) is (kind in NUMBERS)
        else:
            assert found == in_memory, change


@pytest.mark.parametrize("kind", NUMBERS | TEXT)
def test_each_way_to_hold_a_value_gives_one_verdict(kind, tmp_path):
    choices = random.Random(kind)
    pairs = list(itertools.combinations_with_replacement(ROUTES, 2))
    for at, holder in enumerate(choices.sample(list(HOLDERS), 5)):
        (folder := tmp_path / str(at)).mkdir()
        check(holder, kind, choices.choice(["held", "_held"]), choices.choice(pairs), folder)


def test_what_is_set_on_a_tensor_follows_its_renames_and_filters():
    one, other = ({"w": on(ones(), "scale", scale), "b": 1} for scale in (0.5, 0.25))
    assert not tm.all_close(one, other, include="w") and tm.all_close(one, other, exclude="w")
    renamed = {"kernel": one["w"], "b": 1}
    assert not tm.all_close(renamed, other, rename_keys={"^kernel$": "w"})


def test_a_state_dict_drops_a_modules_attributes_but_not_the_module(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LeakyReLU())
    whole = saved({"module": model, "loss": torch.nn.HuberLoss()}, tmp_path / "a.pt")
    report = tm.compare(whole, model.state_dict(), rename_keys={r"^module\.": ""})
    assert {entry.path for entry in report.entries if not entry.ok} == {
        "loss.training",
        "loss.delta",
    }


def test_what_frameworks_note_on_a_parameter_is_no_difference():
    def managed(rank):
        weight = torch.nn.Parameter(torch.ones(2, 2))
        torch._dynamo.mark_dynamic(weight, rank)
        _apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": rank + 1})
        layer = torch.nn.ParameterDict({"weight": weight, "bias": ones() * rank})
        vars(weight).update(ds_id=rank, main_grad=ones() * rank, module=layer)
        return weight

    tm.assert_equal(managed(0), managed(1))


def test_a_module_that_is_set_on_a_tensor_counts():
    one, other = (on(ones(), "observer", torch.nn.LeakyReLU(slope)) for slope in (0.1, 0.2))
    assert failures(one, other) == {"@observer.negative_slope"}


def test_an_open_hdf5_file_is_judged_as_a_loaded_one(tmp_path):
    def opened(name, **attrs):
        file = h5py.File(tmp_path / name, "w")
        file["x"], file["group/w"] = np.arange(2), np.ones(2)
        file["x"].make_scale()
        file["group/w"].dims[0].attach_scale(file["x"])
        file["group/w"].attrs.update(attrs, note=name)
        file.flush()
        return file

    one, same = opened("one", scale=1), opened("same", scale=1)
    assert not failures(one, same) and not failures(one, {"x": [0, 1], "group.w": np.ones(2)})
    for other in (opened("changed", scale=2), opened("lost")):
        assert failures(one, other) == {"group.w@scale"}
    assert failures(one, tm.load(tmp_path / "changed")) == {"group.w@scale"}


class Scaler:
    def __init__(self, scale):
        self.scale = scale


class WithKeywords(Scaler):
    def __getnewargs_ex__(self):
        return (), {"kind": "linear"}


class WithSetter(Scaler):
    def __reduce__(self):
        return type(self), (None,), vars(self), None, None, Scaler.__init__


class WithTwoTables(Scaler):
    def __getstate__(self):
        return {"layer": self.scale}, {"layer": 0.0}


@dataclasses.dataclass(frozen=True)
class Trial:
    lr: float


def hooked(value):
    layer = torch.nn.Identity()
    layer.register_forward_hook(functools.partial(torch.add, other=ones() * value))
    return layer


PICKLED = {
    "keywords for __new__": WithKeywords,
    "a state setter": WithSetter,
    "a state of two dicts": WithTwoTables,
    "an object as a key": lambda value: {Trial(value): ones()},
    "a forward hook": hooked,
    "a mask over objects": lambda value: np.ma.array(["a", 1], object, mask=[0, value == 1]),
    "SciPy's result": lambda value: stats.linregress([0, 1, 2], [0, value, 1]),
}


@pytest.mark.parametrize("store", [pickled, saved])
@pytest.mark.parametrize("kind", PICKLED)
def test_each_way_to_pickle_a_number_counts(kind, store, tmp_path):
    one, same, other = (
        store({"x": ones(), "held": PICKLED[kind](value)}, tmp_path / f"{at}.pt")
        for at, value in enumerate((1.0, 1.0, 2.0))
    )
    assert not failures(one, same)
    assert failures(one, other)


def test_a_function_in_a_cloudpickle_has_its_captured_values_compared(tmp_path):
    def stored(rate, name):
        (tmp_path / name).write_bytes(cloudpickle.dumps({"decay": lambda step: rate**step}))
        return tm.load(tmp_path / name)

    assert not failures(stored(0.9, "a.pkl"), stored(0.9, "b.pkl"))
    assert failures(stored(0.9, "c.pkl"), stored(0.8, "d.pkl"))


def test_the_order_of_named_layers_counts_in_a_pickled_module(tmp_path):
    layers = [("fc", torch.nn.Linear(3, 3)), ("act", torch.nn.ReLU())]

    def saved(name, pairs):
        torch.save(torch.nn.Sequential(collections.OrderedDict(pairs)), tmp_path / name)
        return tm.load(tmp_path / name)

    original = saved("original.pt", layers)
    assert tm.compare(saved("same.pt", layers), original).ok
    assert not tm.compare(saved("reordered.pt", layers[::-1]), original).ok
    renamed = saved("renamed.pt", [("up", layers[0][1]), layers[1]])
    assert tm.compare(renamed, original, rename_keys={"^up": "fc"}).ok


def test_a_pickled_module_needs_no_partner_for_a_hook_that_is_only_code(tmp_path):
    plain, watched = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    watched.load_state_dict(plain.state_dict())
    watched.register_forward_hook(print)
    assert not failures(saved(watched, tmp_path / "a.pt"), saved(plain, tmp_path / "b.pt"))


def test_equal_attributes_are_compared_again_if_a_rename_swaps_their_tensors():
    def pair(first, second):
        return {"a": on(ones(), "scale", first), "b": on(ones(), "scale", second)}

    swap = [("^a", "c"), ("^b", "a"), ("^c", "b")]
    assert tm.all_close(pair(1, 2), pair(2, 1), rename_keys=swap)
    assert not tm.all_close(pair(1, 2), pair(1, 2), rename_keys=swap)
