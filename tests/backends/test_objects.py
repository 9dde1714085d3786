"""The walk opens whatever holds tensors, and nothing that an array means is dropped."""

import collections
import dataclasses
import datetime
import enum
import io
import random
import threading
from decimal import Decimal
from functools import cached_property
from types import SimpleNamespace

import dask.array
import jax
import numpy as np
import pandas
import pytest
import torch
import xarray
from flax import nnx
from PIL import Image
from scipy import stats
from torch.utils import _pytree

import tensormatch as tm

# The two sides share whichever arrays a test is not about.
pytestmark = pytest.mark.filterwarnings("ignore:.*its own memory:tensormatch.WeakCheckWarning")
X = np.arange(1.0, 7).reshape(2, 3)


def failures(actual, expected, **options):
    report = tm.compare(actual, expected, **options)
    assert tm.all_close(actual, expected, **options) is report.ok
    return sorted(entry.path for entry in report.entries if not entry.ok)


class Scaled:
    def __init__(self, values, scale):
        self.values, self.scale = values, scale


class InJax(Scaled):
    pass


class InTorch(Scaled):
    pass


class Careless(Scaled):
    def __eq__(self, other):
        return True


jax.tree_util.register_pytree_node(
    InJax, lambda s: ([s.values], s.scale), lambda s, v: InJax(*v, s)
)
_pytree.register_pytree_node(InTorch, lambda s: ([s.values], s.scale), lambda v, s: InTorch(*v, s))


@dataclasses.dataclass
class Layer:
    values: np.ndarray
    given: dataclasses.InitVar

    def __post_init__(self, given):
        self.scale = given

    @cached_property
    def total(self):
        return self.values.sum()


class Packed(torch.Tensor):
    """A wrapper subclass, as torchao builds them."""

    def __new__(cls, values, scale, shape=(2, 6)):
        return torch.Tensor._make_wrapper_subclass(cls, shape)

    def __init__(self, values, scale, shape=None):
        self.values_, self.scale = torch.tensor(values), scale

    def __tensor_flatten__(self):
        return ["values_"], self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Measured(Scaled):
    def __array__(self, dtype=None, copy=None):
        return self.values


KINDS = [Scaled, InJax, InTorch, Careless, Layer, Packed, Measured]
SCALES = [2, 3, 2.5, "a", "b", None, {"k": 1}, {"j": 1}, {}, (1, "a"), (2, "a"), X, -X, len, max]


@pytest.mark.parametrize("kind", KINDS)
def test_every_part_of_an_object_counts(kind):
    assert len(failures(kind(X, 2), kind(-X, 2))) == 1
    for one in SCALES:
        for other in SCALES:
            same = tm.all_close({"o": kind(X.copy(), one)}, {"o": kind(X, other)})
            assert same is (one is other), (one, other)


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_compared_is_what_is_saved(kind, tmp_path):
    tm.save({"o": kind(X, 2)}, tmp_path / "o.npz")
    saved = tm.load(tmp_path / "o.npz")
    assert not failures({"o": kind(X, 2)}, saved)
    assert failures({"o": kind(-X, 2)}, saved)


def test_a_wrappers_own_shape_counts():
    assert failures(Packed(X, 2, (2, 6)), Packed(X, 2, (2, 5))) == ["@shape"]


def test_a_cached_property_and_a_reference_back_are_no_difference():
    used, fresh = Layer(X, 2), Layer(X.copy(), 2)
    assert used.total == 21
    used.owner, fresh.owner = [used], [fresh]
    tm.assert_equal(used, fresh)


def test_tensors_set_on_a_dict_or_a_subclass_count():
    class Batch(dict):
        pass

    class Codes(torch.nn.Parameter):
        pass

    def pair(scale):
        batch, codes = Batch(x=X), Codes(torch.ones(2))
        batch.mask, codes.state = X * scale, SimpleNamespace(absmax=X * scale)
        return {"batch": batch, "codes": codes}

    assert not failures(pair(1), pair(1))
    assert failures(pair(1), pair(2)) == ["batch.mask", "codes@state.absmax"]


@pytest.mark.parametrize(
    ("base", "items"),
    [
        (dict, {"a": 1.0}),
        (collections.UserDict, {"a": 1.0}),
        (list, [1.0]),
        (collections.UserList, [1.0]),
        (collections.deque, [1.0]),
    ],
)
@pytest.mark.parametrize("unit", [1, X])
def test_attributes_of_a_builtin_containers_subclass_count(base, items, unit):
    one, same, other = (type("Sub", (base,), {})(items) for _ in range(3))
    one.scale, same.scale, other.scale = unit, unit * 1, unit * 2
    assert not failures(one, same) and failures(one, other) == ["scale"]


def test_lists_of_tensors_and_numbers_beside_the_values_count():
    def pair(scale):
        batch = type("Batch", (dict,), {})(x=X)
        codes = torch.ones(2).as_subclass(type("Codes", (torch.Tensor,), {}))
        batch._masks, codes.scale = [X * scale], scale / 2
        return {"batch": batch, "codes": codes}

    assert not failures(pair(1), pair(1))
    assert failures(pair(1), pair(2)) == ["batch._masks.0", "codes@scale"]


def test_a_mappings_own_storage_is_no_attribute(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    with np.load(tmp_path / "a.npz") as one, np.load(tmp_path / "a.npz", allow_pickle=True) as two:
        for mapping in (two, collections.ChainMap({"x": X}), collections.UserDict(x=X), {"x": X}):
            assert not failures(one, mapping)


HIDDEN = {
    "closure": lambda v: (lambda weight: lambda x: x * weight)(X * v),
    "captured dict": lambda v: (lambda config: lambda: config)({"scale": v}),
    "set on a function": lambda v: with_attributes(lambda: 0, scale=v),
    "set on text": lambda v: with_attributes(type("Token", (str,), {})("a"), weight=v),
    "default": lambda v: lambda x, scale=v: x * scale,
    "method": lambda v: (X * v).dot,
    "values": lambda v: {"a": X + v * 1e-3}.values(),
    "exception": lambda v: ValueError(torch.ones(5000).index_fill(0, torch.tensor(2500), v)),
    "random": random.Random,
    "numpy": np.random.default_rng,
    "torch": lambda v: torch.Generator().manual_seed(v),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_numbers_that_no_attribute_shows_count(kind):
    one, same, other = (Scaled(X.copy(), HIDDEN[kind](v)) for v in (1, 1, 2))
    assert not failures(one, same) and failures(one, other)


def test_two_train_states_match_though_their_functions_are_made_anew():
    import optax
    from flax.linen import Dense
    from flax.training.train_state import TrainState

    def state(scale=1, rate=0.1, features=2):
        return TrainState.create(
            apply_fn=Dense(features).apply, params={"w": X * scale}, tx=optax.adam(rate)
        )

    assert not failures(state(), state())
    assert failures(state(), state(scale=2)) == ["params.w"]
    assert failures(state(), state(rate=0.2)) and failures(state(), state(features=3))


def test_flax_variables_stand_for_their_values():
    def model(seed, rate=0.1):
        return nnx.Sequential(
            nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(rate, rngs=nnx.Rngs(seed))
        )

    state = nnx.state(model(0))
    assert not failures(state, nnx.to_pure_dict(state))
    assert failures(state, nnx.state(model(1))) == ["layers.1.rngs.key"]
    assert not failures(model(0), model(0))
    assert failures(model(0), model(0, rate=0.2))


def test_a_transformers_cache_is_compared_by_layer():
    from transformers import DynamicCache

    def cache(scale):
        made = DynamicCache()
        made.update(torch.ones(1, 2, 3, 4), torch.ones(1, 2, 3, 4) * scale, 0)
        return made

    assert not failures(cache(1), cache(1))
    assert failures(cache(1), cache(2)) == ["layers.0.values"]


def test_images_keep_their_mode_palette_and_frames():
    picture = Image.fromarray(np.arange(12, dtype=np.uint8).reshape(2, 2, 3) * 20)
    indexed = picture.quantize(4)
    negative = indexed.copy()
    negative.putpalette([255 - level for level in indexed.getpalette()])
    assert not failures(indexed, indexed.copy()) and not failures(picture, np.asarray(picture))
    assert failures(negative, indexed) == ["@palette"]
    assert failures(Image.frombytes("HSV", (2, 2), picture.tobytes()), picture) == ["@mode"]
    movie = io.BytesIO()
    indexed.save(movie, "GIF", save_all=True, append_images=[negative])
    with pytest.raises(tm.Error, match="2 frames"):
        tm.compare(Image.open(movie), indexed)


def test_units_and_coordinates_count():
    class Quantity(np.ndarray):
        unit = property(lambda self: self._unit)

    meters, feet = X.view(Quantity), X.copy().view(Quantity)
    meters._unit, feet._unit = "m", "ft"
    assert failures(meters, feet) == ["@unit"]
    field = xarray.DataArray([1.0, 2.0], {"lat": ("x", [0.0, 5.0])}, "x", attrs={"units": "K"})
    assert not failures(field, field.copy())
    assert failures(field.assign_attrs(units="C"), field) == ["@units"]
    assert failures(field.assign_coords(lat=("x", [0.0, 6.0])), field) == ["@coords.lat"]


@pytest.mark.parametrize("dtype", ["Int64", "UInt32", "category"])
@pytest.mark.parametrize("kind", [pandas.array, pandas.Index])
def test_nullable_integers_stay_exact(kind, dtype):
    def make(*values):
        return kind(pandas.array(values, "Int64").astype(dtype))

    assert not failures(make(10**8, None), make(10**8, None))
    assert failures(make(10**8, None), make(10**8 + 5, None))
    assert failures(make(1, None), make(1, 0))


def test_an_exception_in_array_names_the_path():
    class Broken:
        def __array__(self, dtype=None, copy=None):
            raise KeyError("closed")

    with pytest.raises(tm.Error, match=r"^a\.0: cannot read this Broken: KeyError"):
        tm.compare({"a": [Broken()]}, {"a": [X]})
    tm.assert_equal({"a": Broken(), "b": 1}, {"a": X, "b": 1}, exclude="a")


def test_coordinates_that_no_variable_uses_count():
    def dataset(last, **variables):
        return xarray.Dataset(variables, coords={"y": [1, last]})

    assert not failures(dataset(2, a=("x", X[0])), dataset(2, a=("x", X[0])))
    assert not failures(dataset(2, a=("x", X[0])), {"a": X[0]})
    assert failures(dataset(2, a=("x", X[0])), dataset(3, a=("x", X[0]))) == ["@coords.y"]
    assert failures(dataset(2), dataset(3)) and not failures(dataset(2), dataset(2))


def test_two_arrays_of_one_class_need_the_same_tensors():
    codes = type("Codes", (torch.Tensor,), {})
    scaled, bare = torch.ones(2).as_subclass(codes), torch.ones(2).as_subclass(codes)
    scaled.scale = torch.ones(1)
    assert failures(scaled, bare) == failures(bare, scaled) == ["@scale"]
    assert not failures(scaled, torch.ones(2))


def test_a_subclass_in_a_file_has_its_attributes_compared_with_those_in_memory(tmp_path):
    def scaled(scale):
        codes = torch.ones(2).as_subclass(Tagged)
        codes.scale = torch.ones(1) * scale
        return {"w": codes}

    torch.save(scaled(1), tmp_path / "a.pt")
    assert not failures(tm.load(tmp_path / "a.pt"), scaled(1))
    assert failures(tm.load(tmp_path / "a.pt"), scaled(2)) == ["w@scale"]


class Tagged(torch.Tensor):
    pass


def test_an_arrays_private_numbers_count_but_not_its_handles():
    class Codes:
        def __init__(self, scale):
            self._scale, self._cursor, self.lock = scale, iter([]), threading.Lock()

        def __array__(self, dtype=None, copy=None):
            return X

    assert not failures(Codes(-X), Codes(-X))
    assert failures(Codes(-X), Codes(2 * X)) == ["@_scale"]


def test_unrelated_objects_differ_though_their_attributes_agree():
    parameters = torch.zeros(2), torch.ones(2)
    normal = torch.distributions.Normal(*parameters)
    assert failures(normal, torch.distributions.Laplace(*parameters)) == ["@class"]
    assert not failures(Scaled(X, 2), Layer(X, 2))


def test_a_decimal_attribute_needs_a_partner():
    priced = SimpleNamespace(x=X, price=Decimal("1.5"))
    assert not failures(priced, SimpleNamespace(x=X, price=Decimal("1.50")))
    assert failures(priced, SimpleNamespace(x=X)) == ["price"]


Mode = enum.Enum("Mode", {"A": "a"})
NEITHER_TEXT_NOR_CODE = {
    "random": lambda: random.Random(0),
    "numpy": lambda: np.random.default_rng(0),
    "torch": torch.Generator,
    "date": lambda: datetime.date(2020, 1, 2),
    "enum": lambda: Mode.A,
    "storage": lambda: torch.ones(2).untyped_storage(),
    "exception": lambda: ValueError("lost"),
    "polynomial": lambda: np.polynomial.Polynomial([1, 2]),
}


@pytest.mark.parametrize("kind", NEITHER_TEXT_NOR_CODE)
def test_any_attribute_but_text_and_code_needs_a_partner(kind):
    kept, same = (SimpleNamespace(x=X, held=NEITHER_TEXT_NOR_CODE[kind]()) for _ in range(2))
    assert not failures(kept, same)
    assert failures(kept, SimpleNamespace(x=X)) and failures(SimpleNamespace(x=X), kept)


@pytest.mark.parametrize("held", ["a", None, {"a"}, ["a"], len, Scaled, torch.float16])
def test_text_and_code_are_only_listed(held):
    assert not failures(SimpleNamespace(x=X, held=held), SimpleNamespace(x=X))


@pytest.mark.parametrize("base", [int, float])
def test_attributes_of_a_numbers_subclass_count(base):
    one, same, other = (type("Sub", (base,), {})(3) for _ in range(3))
    one.scale, same.scale, other.scale = 1, 1, 2
    assert not failures(one, same) and not failures(one, 3)
    assert failures(one, other) == ["@scale"]
    assert failures([one, one], [same, other]) == ["1@scale"]


@pytest.mark.parametrize("hold", [lambda held: held, lambda held: [held], lambda v: Scaled(X, v)])
def test_a_huge_range_is_refused(hold):
    with pytest.raises(tm.Error, match="limit of 16,777,216 values"):
        tm.compare(hold(range(2**24 + 1)), hold(range(2**24 + 1)))


SETTINGS = {
    "float": float,
    "decimal": Decimal,
    "date": lambda v: datetime.date(2020, 1, v),
    "set": lambda v: {v},
    "range": lambda v: range(v, 5, v),
}


class Bag(dict):
    pass


class Coded(torch.Tensor):
    pass


def with_attributes(holder, **attributes):
    vars(holder).update(attributes)
    return holder


@pytest.mark.parametrize("make", [lambda: Bag(x=X), lambda: torch.ones(2).as_subclass(Coded)])
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_subclasses_setting_needs_an_equal_partner(make, kind):
    one, same, other = (with_attributes(make(), held=SETTINGS[kind](v)) for v in (1, 1, 2))
    assert not failures(one, same) and not failures(with_attributes(make(), held="a"), make())
    assert failures(one, other) and failures(one, make()) and failures({"a": make()}, {"a": one})


def test_a_plain_dict_has_no_place_for_a_setting():
    assert not failures(with_attributes(Bag(x=X), held=2.0), {"x": X})


def test_a_dict_of_numbers_on_a_tensor_subclass_counts():
    one, other = (torch.ones(2).as_subclass(Coded) for _ in range(2))
    one.qparams, other.qparams = {"scale": 0.5}, {"scale": 0.25}
    assert failures(one, other) == ["@qparams.scale"]


def test_save_names_the_class_of_an_attribute_that_it_refuses(tmp_path):
    with pytest.raises(tm.Error, match="'day' is of type date"):
        tm.save(SimpleNamespace(x=X, day=datetime.date(2020, 1, 2)), tmp_path / "a.npz")


@pytest.mark.parametrize("wrap", [torch.clone, torch.nn.Parameter])
def test_an_array_on_a_plain_tensor_counts_where_both_have_it(wrap, tmp_path):
    one, same, other = (
        {"w": with_attributes(wrap(torch.ones(2)), scale=torch.tensor([v]))} for v in (1, 1, 2)
    )
    assert not failures(one, same) and failures(one, other) == ["w@scale"]
    assert not failures(one, {"w": wrap(torch.ones(2))})
    tm.save(one, tmp_path / "a.npz")
    assert not failures(one, tm.load(tmp_path / "a.npz"))


class Chunked:
    chunks = (1, 3)

    def __init__(self, scale):
        self.store, self.scale, self.shape, self.dtype = X.copy(), scale, X.shape, X.dtype
        self._reads = random.random()

    def __getitem__(self, box):
        return self.store[box]

    def __array__(self, dtype=None, copy=None):
        return self.store


class Gappy:
    def __init__(self, limit):
        self.values = np.ma.masked_greater(X, limit)

    def __array__(self, dtype=None, copy=None):
        return self.values


def partitioned(value):
    """A parameter as DeepSpeed's ZeRO-3 leaves it between two uses."""
    notes = {"ds_id": random.random(), "ds_tensor": torch.ones(2) * value, "item": lambda: value}
    return with_attributes(torch.nn.Parameter(torch.empty(0)), **notes)


def two_tailed(count):
    return stats.ttest_1samp([-1.0, 1.0] * count, 0)


BESIDE_THE_VALUES = {
    "a chunked array's scale": Chunked,
    "a mask from __array__": Gappy,
    "Dask's mask": lambda v: dask.array.from_array(np.ma.masked_greater(X, v), 2),
    "SciPy's degrees of freedom": two_tailed,
    "a Flax variable's metadata": lambda v: nnx.Param(X, scale=v),
    "an empty Dataset's attrs": lambda v: xarray.Dataset(attrs={"gain": v}),
    "DeepSpeed's partition": partitioned,
    "a name like DeepSpeed's": lambda v: with_attributes(torch.ones(2), ds_factor=v),
    "a name of DeepSpeed's": lambda v: with_attributes(torch.ones(2), padding_size=v),
    "a dict's items": lambda v: SimpleNamespace(x=X, held={"w": np.eye(99)[40 + v :][:20]}.items()),
}


@pytest.mark.filterwarnings("ignore::tensormatch.WeakCheckWarning")
@pytest.mark.parametrize("kind", BESIDE_THE_VALUES)
def test_a_number_beside_the_values_counts(kind):
    one, same, other = ({"x": X, "held": BESIDE_THE_VALUES[kind](v)} for v in (2, 2, 3))
    assert not failures(one, same)
    assert failures(one, other)


def test_what_only_says_how_an_array_is_kept_is_no_difference():
    assert not failures(nnx.Param(X, layout="rows"), nnx.Param(X, layout="columns"))
    assert not failures(dask.array.from_array(X, 1), dask.array.from_array(X, 2))
    assert not failures(Chunked(2), X)
    masked = np.ma.masked_greater(X, 2)
    assert not failures(dask.array.from_array(masked, 2), np.ma.array(masked.filled(), mask=X > 2))


@pytest.mark.parametrize("renames", [{"^q": "prior"}, {r"^q\.": "prior."}])
def test_unrelated_objects_differ_after_a_rename(renames):
    parameters = torch.zeros(2), torch.ones(2)
    expected = {"prior": torch.distributions.Normal(*parameters)}
    assert tm.all_close({"q": expected["prior"]}, expected, rename_keys=renames)
    wrong = {"q": torch.distributions.Laplace(*parameters)}
    assert not tm.all_close(wrong, expected, rename_keys=renames)
    assert not tm.all_close(expected, wrong, rename_keys=renames)
