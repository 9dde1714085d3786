import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensormatch as tm
from tensormatch import named
from tensormatch.core.names import unify

REFUSALS = [
    ("x.rename('N', '1st', 'W')", "a valid identifier contains only"),
    ("x.rename('N', 'é', 'W')", "a valid identifier contains only"),
    ("x.rename('N', 'C')", "Number of names"),
    ("x.rename('N', 'N', 'W')", "duplicate names"),
    ("x.rename(..., 'A', '...')", "More than one"),
    ("x.rename(Z='A')", "dim 'Z' does not exist"),
    ("x.rename(None, N='A')", "either positional args or keyword args"),
    ("x.refine_names('A', ...)", "is different from"),
    ("x.refine_names(None, ...)", "is more specific than None"),
    ("x.refine_names('N')", "different number of dims"),
    ("x.sum('Z')", "Name 'Z' not found in"),
    ("x.size('Z')", "Name 'Z' not found in"),
    ("x.stride(None)", "Please look up dimensions by name"),
    ("x.cumsum(None)", "Please look up dimensions by name"),
    ("x.sum(['N', None])", "Please look up dimensions by name"),
    ("x.sum('N N')", "more than once"),
    ("x.rename(C=None).align_to('N', 'W')", "All input dims must be named"),
    ("x.align_to('N', 'W')", "Cannot find dim 'C'"),
    ("x.align_to(None, ...)", "cannot contain a None name"),
    ("x.flatten(['N', 'W'], 'F')", "must be consecutive in"),
    ("x.flatten([], 'F')", "cannot be empty"),
    ("x.flatten('W', 'N', 'F')", "start_dim cannot come after end_dim"),
    ("x.flatten(['N', 'C'], 'W')", "duplicate names"),
    ("x.unflatten('W', [('A', 3), ('B', -1)])", "don't multiply up to"),
    ("x.unflatten('W', [('A', 0), ('B', -1)])", "is ambiguous"),
    ("x.unflatten('W', [])", "non-empty"),
    ("x.unflatten(2, (2, 2))", "no names were given for unflattened sizes"),
    ("x + x.rename(W='A')", "do not match"),
    ("x.rename(W=None) + make('C=4')", "Misaligned"),
    ("x @ make('W=4 N=2')", "with duplicate names"),
    ("x @ make('B=2 W=4 K=2')", "do not match"),
    ("x @ make('_=2 N=4 K=2')", "misaligned"),
    ("x.matmul(x.sum())", "at least 1D"),
    ("named.cdist(x, x)", "duplicate names"),
    ("named.cat([x, x[0]])", "must have same number of dimensions"),
    ("named.cat([x.sum(), x.sum()])", "zero-dim"),
    ("named.stack([x, x], 'N')", "duplicate names"),
    ("x[0].masked_fill(x > 0, 1)", "must be less than or equal to"),
    ("x.masked_select(x.rename(W='A') > 0)", "do not match"),
    ("x.gather('C', x.argsort('C').rename(N='A'))", "do not match"),
    ("x.allclose(x.rename(W='A'))", "do not match"),
    ("x.permute('N', 'C')", "every dimension"),
    ("x[:0].min()", "empty"),
    ("x[:0].max('N')", "empty"),
    ("bool(x == 1)", "any"),
    ("named.tensor(x, names='A B D')", "Name mismatch"),
    ("named.einsum('ijk,ijk->ik', x, x.rename(W='A'))", "do not match"),
    ("named.einsum('N C Typo -> N', x)", "Name 'Typo' not found"),
    ("named.einsum('N C W -> Z', x)", "Name 'Z' not found"),
    ("named.einsum('N C -> N', x)", "does not fit"),
    ("x.contract(make('W=1'))", "sizes of 'W'"),
    ("x.contract(make('K=4'))", "no name to contract"),
    ("x.contract(make('W=4'), 'C')", "Name 'C' not found"),
]


@pytest.mark.parametrize(("expression", "phrase"), REFUSALS)
def test_refusals(make, expression, phrase):
    with pytest.raises(tm.Error, match=phrase):
        eval(expression, {"x": make("N=2 C=3 W=4"), "make": make, "named": named})


@pytest.mark.parametrize(
    ("expression", "kind"),
    [
        ("x.rename('N', 1)", TypeError),
        ("tm.Tensor(x, {'N', 'C'})", TypeError),
        ("x.sum(['N', 1])", TypeError),
        ("x.sum(1.0)", TypeError),
        ("x.unflatten('N', (1, 2))", TypeError),
        ("x.sum(2)", IndexError),
        ("x.size(-3)", IndexError),
    ],
)
def test_some_errors_are_also_pythons_own(make, expression, kind):
    with pytest.raises(kind) as caught:
        eval(expression, {"x": make("N=2 C=3"), "tm": tm})
    assert isinstance(caught.value, tm.Error)


def test_at_most_64_named_dimensions():
    with pytest.raises(tm.Error, match="only support up to 64 dims"):
        named.zeros([1] * 65, names=[f"d{at}" for at in range(65)], backend="torch")


def test_renaming(make):
    x = make("N=2 C=3 _=4")
    assert x.rename("A * class").names == ("A", None, "class")
    assert x.rename(..., "W").names == x.refine_names("...", "W").names == ("N", "C", "W")
    assert x.rename("A", ..., "B", "D").names == ("A", "B", "D")
    assert x.rename(N="C", C="N").names == ("C", "N", None)
    assert x.rename(N=None).names == (None, "C", None)
    assert x.has_names() and not x.rename(None).has_names()
    assert x.rename(None).array is x.array and x.names == ("N", "C", None)
    assert x.rename_(N="self") is x and x.rename(self="B").names == ("B", "C", None)
    x.names = None
    assert x.names == (None, None, None)
    x.names = "a b c"
    assert (x.size("b"), x.stride("b"), x.size(), x.dim()) == (3, 4, (2, 3, 4), 3)


def test_aligning(make, backend):
    x = make("N=2 C=3")
    aligned = x.align_to("C", None, "H", "N")
    assert (aligned.names, aligned.shape) == (("C", None, "H", "N"), (3, 1, 1, 2))
    assert aligned.flatten().tolist() == x.t().flatten().tolist()
    assert backend == "jax" or aligned.address == x.address
    assert make("N=2 _=3 C=4").align_to("C ... H").shape == (4, 2, 3, 1)
    assert x.align_as(make("C=9 W=9 N=9")).shape == (3, 1, 2)
    assert x.sum().align_to("N").shape == (1,) and x.sum().align_as(x.sum()).shape == ()


def test_unflatten_takes_an_ordered_dict_or_bare_sizes_without_names(make):
    assert make("F=6").unflatten("F", OrderedDict(A=2, B=3)).names == ("A", "B")
    assert make("_=6").unflatten(0, (2, -1)).shape == (2, 3)


def test_equal_is_strict_about_names(make):
    x = make("N=2 C=3")
    assert named.equal(x, x.clone()) and named.equal(x.array, x.rename(None))
    assert not any(map(x.equal, (x.rename(N=None), x.array, x + 1, x[:1])))


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_the_destination_rule(make):
    x, before = make("N=2 _=3", np.ones(6)), np.ones((2, 3))
    with pytest.raises(tm.Error, match="not the same as the computed output names"):
        x += make("_=2 C=3")
    with pytest.raises(tm.Error, match="Name mismatch"):
        named.neg(make("A=2 _=3"), out=x)
    assert x.names == ("N", None) and (x.numpy() == before).all()
    assert make("_=2 _=3").copy_(make("C=3")).names == (None, "C")
    values, indices = make("_=2"), make("_=2", [0, 0])
    named.max(make("N=2 C=3"), "C", out=(values, indices))
    assert values.names == indices.names == ("N",)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_reshaping_in_place_leaves_other_tensors_alone(make):
    x = make("N=2 C=1")
    other = x.rename(N="B")
    assert x.t_().squeeze_("C").unsqueeze_(1, "K") is x
    assert (x.names, other.names, other.shape) == (("N", "K"), ("B", "C"), (2, 1))
    assert x.resize_(2, 1).names == ("N", "K")
    with pytest.raises(tm.Error, match="Cannot resize named tensor"):
        x.resize_(3, 1)
    with pytest.raises(tm.Error, match="Name mismatch"):
        x.resize_as_(other)
    grown = other.rename(None).resize_as_(make("A=2 B=5"))
    assert (grown.names, grown.shape, other.shape) == (("A", "B"), (2, 5), (2, 1))
    assert grown[0, :2].tolist() == other.flatten().tolist()


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_pickling_and_copying(make, backend, protocol):
    x = make("N=2 _=3")
    for twin in (pickle.loads(pickle.dumps(x, protocol)), copy.deepcopy(x)):
        assert twin.equal(x) and twin.backend == backend and twin.array is not x.array
    assert copy.copy(x).array is x.array and copy.copy(x).names == x.names


NAMES = st.lists(st.sampled_from(["A", "B", "C", None, None]), max_size=4).filter(
    lambda names: all(name is None or names.count(name) == 1 for name in names)
)


@given(NAMES, NAMES)
def test_unify_succeeds_exactly_when_each_name_has_one_place(left, right):
    pairs = {(name, at) for names in (left, right) for at, name in enumerate(names[::-1]) if name}
    if len(pairs) == len(dict(pairs)) == len({at for _, at in pairs}):
        unified = unify(tuple(left), tuple(right))
        assert {(name, at) for at, name in enumerate(unified[::-1]) if name} == pairs
    else:
        with pytest.raises(tm.Error, match=r"do not match|Misaligned"):
            unify(tuple(left), tuple(right))
