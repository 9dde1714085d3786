"""Every operation, on every backend, against PyTorch's own on plain tensors."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tensormatch as tm
from tensormatch import named
from tensormatch.tensor.ops import table

POINTWISE = (
    "abs neg sign sgn ceil floor round trunc frac reciprocal square sqrt rsqrt exp exp2 expm1 log "
    "log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh deg2rad rad2deg erf "
    "erfc erfinv lgamma digamma sigmoid relu logical_not"
)
COPIES = "isnan isinf isfinite conj clone contiguous detach cpu bool byte char short int half float"
BINARY = (
    "add sub mul div true_divide floor_divide remainder fmod pow atan2 hypot eq ne lt le gt ge "
    "logical_and logical_or logical_xor clamp_min clamp_max"
)
OPERATORS = "+ - * / // % ** == != < <= > >="

# An expression, the result's names, and the same without names where that takes more than
# putting x's positions for 'N', 'C' and 'W'.
CASES = [
    *[(f"x.{name}()", "N C W") for name in f"{POINTWISE} {COPIES}".split()],
    *[(f"x.{name}(y)", "N C W") for name in f"{BINARY} maximum minimum isclose".split()],
    *[(f"y {sign} x", "N C W") for sign in OPERATORS.split()],
    *[(f"2 {sign} x", "N C W") for sign in OPERATORS.split()],
    *[(f"i {sign} 3", "N C W") for sign in ("&", "|", "^", "<<", ">>")],
    *[(f"i.bitwise_{name}(i + 1)", "N C W") for name in ("and", "or", "xor")],
    *[(f"x.{name}('C')", "N W") for name in ("sum", "mean", "prod", "std", "var", "logsumexp")],
    *[(f"x.{name}('W')", "N C") for name in ("min", "max", "median", "nanmedian", "mode")],
    *[(f"x.{name}('W', keepdim=True)", "N C W") for name in ("amin", "amax", "argmin", "argmax")],
    *[(f"x.{name}()", "") for name in ("sum", "mean", "prod", "std", "min", "max", "median")],
    *[(f"x.{name}('C')", "N C W") for name in ("softmax", "log_softmax", "cumsum", "cumprod")],
    *[(f"x.{name}('C')", "N C W") for name in ("logcumsumexp", "cummax", "cummin", "argsort")],
    *[(f"i.{name}('W')", "N C W") for name in ("cummax", "cummin")],
    *[(f"nan.{name}('W').values", "N C") for name in ("median", "nanmedian", "max", "min")],
    *[(f"named.{name}(x, ['N', 'W'])", "C") for name in ("std_mean", "var_mean", "sum", "amax")],
    ("(-x, +x, abs(-x), ~i, i.bitwise_not(), (x + 1).acosh(), x.polygamma(1))", "N C W"),
    ("(x.bfloat16().float(), x.cfloat().real, x.cfloat().imag, x.data)", "N C W"),
    ("(x.to(torch.int32), x.to(i), x.type_as(i), x.type(torch.float16), x.to('cpu'))", "N C W"),
    ("(named.gelu(x), named.gelu(x, approximate='tanh'), named.silu(x))", "N C W"),
    ("(named.threshold(x, 0.5, 3.0), named.dropout(x, 0.5, False), x.round(decimals=1))", "N C W"),
    ("(x.clamp(0.3, 0.6), x.clamp(max=y), x.add(y, alpha=2), x.sub(1, alpha=2))", "N C W"),
    ("[(i - 2).div(2, rounding_mode=mode) for mode in ('trunc', 'floor')]", "N C W"),
    ("(x.addcmul(y, x, value=2), y.addcdiv(x, y), x.max(y), named.min(y, x))", "N C W"),
    ("(named.where(y > 0.5, x, 0), x.where(y > 0.5, y), x.masked_fill(y > 0.5, 2))", "N C W"),
    ("x.masked_select(y > 0.5)", "_"),
    ("(x.std('C', False), x.var('C', correction=2), x.norm(1, 'C'), x.norm(dim='C'))", "N W"),
    ("(x.std(False), x.sum([]), x.norm(), (x > 0).all(), (x > 1).any(), x.argmax())", ""),
    ("((x > 0.2).all('C'), (x > 0.8).any('C'), *x.kthvalue(2, 'C'), i.mode('C').values)", "N W"),
    ("(*x.sort('C'), *i.sort(dim='W', descending=True, stable=True), *x.topk(2, 'W'))", "N C W"),
    ("(*x.topk(1, 'C', largest=False), nan.sort('W', True).values)", "N C W"),
    ("(x.index_fill('W', k, 5), x.index_select('W', k), x.narrow('W', -3, 2))", "N C W"),
    ("(*x.split(3, 'W'), *x.split([1, 2], 'C'), *x.chunk(3, 'W'), *x.chunk(2))", "N C W"),
    ("(x.flip(['C']), x.roll(1, 'W'), x.roll(2), named.cat([x, x], 'C'))", "N C W"),
    ("(x.gather('C', i.to(k)[:, :2]), x.scatter('W', x.argsort('W').to(k)[..., :2], x))", "N C W"),
    ("(x.select('C', -1), *x.unbind('C'), x[:, :1].squeeze(), x[:, :1].squeeze('C'))", "N W"),
    ("x.squeeze('C')", "N C W"),
    ("(x.transpose('N', 'W'), x.swapaxes(0, 2), x.permute('W', 'C', 'N'))", "W C N"),
    ("x.T", "W C N", "x.permute(2, 1, 0)"),
    ("x.permute('C', ...)", "C N W", "x.permute(1, 0, 2)"),
    ("(x.mT, x.movedim('C', -1))", "N W C"),
    ("y.t()", "W C"),
    ("(x.unsqueeze(1), named.stack([x, x], 1))", "N _ C W"),
    ("x.unsqueeze(-1, 'S')", "N C W S", "x.unsqueeze(-1)"),
    ("named.stack([x, x], 'S')", "S N C W", "torch.stack([x, x])"),
    ("(y.expand(2, -1, 4), y.expand_as(x))", "_ C W"),
    ("x.flatten(['C', 'W'], 'F')", "N F", "x.flatten(1)"),
    ("x.flatten('N', 'C', 'F')", "F W", "x.flatten(0, 1)"),
    ("x.T.flatten('W C', 'F')", "F N", "x.permute(2, 1, 0).flatten(0, 1)"),
    ("x.flatten(1)", "N _"),
    ("x.unflatten('W', {'W': -1, None: 2})", "N C W _", "x.unflatten(2, (2, 2))"),
    ("x.diagonal(1, 'N', 'W')", "C _"),
    ("x.diagonal(outdim='D', dim1='N', dim2='C')", "W D", "x.diagonal()"),
    ("(x.reshape(4, 6), x.view((-1, 2)), x.as_strided((2, 2), (5, 1), 3))", "_ _"),
    ("(x @ w, x.matmul(w), named.linear(x, w.t(), w[0]), x.bmm(w.expand(2, 4, 5)))", "N C K"),
    ("(y.mm(w), w[0].addmm(y, w, beta=2, alpha=3), y[:, 0].outer(w[0]))", "C K"),
    ("(y.mv(y[0]), y @ y[0], y[0] @ y.t(), y[:, 0].addmv(y, y[0]))", "C"),
    ("y[0].dot(y[1])", ""),
    ("named.cdist(x, w.t(), 1)", "N C K"),
    ("named.tensordot(x, w, 1)", "N C K"),
    ("named.tensordot(x, y.t(), 'C W')", "N", "torch.tensordot(x, y)"),
    ("(named.einsum('ncw,wk->kn', x, w), named.einsum('b c w, w k -> k b', x, w))", "K N"),
    ("(named.einsum('...w,wk', x, w), named.einsum('...j,jk->...k', [x, w]))", "N C K"),
    ("named.einsum('W N C, K W -> K C', x, w)", "K C", "torch.einsum('ncw,wk->kc', x, w)"),
    ("named.einsum('-> K N', x, w)", "K N", "torch.einsum('ncw,wk->kn', x, w)"),
    ("named.einsum('C ..., C W -> ...', x, y)", "N W", "torch.einsum('ncw,cv->nw', x, y)"),
    ("named.einsum('row col -> col', y.rename(None))", "col", "y.sum(0)"),
    ("x.contract(y.t(), 'W')", "N C", "(x * y).sum(2)"),
    ("named.contract(w, x)", "K N C", "(x @ w).permute(2, 0, 1)"),
    ("named.max_pool1d(x, 3, 2, 1, ceil_mode=True, return_indices=True)", "N C W"),
    ("named.max_pool2d(-x, (2, 2), 1, 1, (1, 2), return_indices=True)", "N C W"),
    ("named.max_pool3d(x[None], 2, padding=1)", "_ N C W"),
    ("named.adaptive_avg_pool2d(x, (2, 3))", "N C W"),
]
WRITES = [
    *[f"x.{name}_()" for name in f"{POINTWISE} zero".split()],
    *[f"x.{name}_(y)" for name in f"{BINARY} copy".split()],
    *["x.fill_(3)", "x.polygamma_(1)", "x.masked_fill_(y > 0.5, 1)", "x.cumsum_('C')"],
    *["x.index_fill_('W', k, 1)", "x.clamp_(max=0.5)", "x.__iadd__(y)", "x.__ipow__(2)"],
    *["named.add(y, 1 * x, out=x)", "named.cumsum(x + 1, 'C', out=x)", "named.exp(-x, out=x)"],
]


class Plain:
    def __getattr__(self, name):
        return getattr(torch if hasattr(torch.Tensor, name) or not hasattr(F, name) else F, name)


@pytest.fixture
def scope(make):
    x = make("N=2 C=3 W=4")
    return {
        "x": x,
        "y": make("C=3 W=4"),
        "w": make("W=4 K=5"),
        "k": make("_=2", [3, 1]),
        "i": (make("N=2 C=3 W=4") * 3).int(),
        "nan": x.masked_fill(x > 0.7, np.nan),
    }


def both(scope, expression, positional=None):
    """The expression on Tensors, and on plain copies in PyTorch."""
    plain = {key: torch.tensor(value.numpy()) for key, value in scope.items()}
    plain["k"] = plain["k"].long()
    if positional is None:
        positional = re.sub(r"'([NCW])'", lambda name: str("NCW".index(name[1])), expression)
    expected = eval(positional, {**plain, "named": Plain(), "torch": torch})
    return eval(expression, {**scope, "named": named, "torch": torch}), expected


def check(result, expected, names, backend):
    if isinstance(expected, tuple | list):
        for pair in zip(result, expected, strict=True):
            check(*pair, names, backend)
        return
    assert (result.backend, result.shape) == (backend, expected.shape)
    assert " ".join(name or "_" for name in result.names) == names
    assert result.dtype == expected.dtype or expected.dtype == torch.int64
    np.testing.assert_allclose(result.numpy(), expected.numpy(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_names_and_values(scope, backend, case):
    expression, names, *positional = case
    check(*both(scope, expression, *positional), names, backend)


@pytest.mark.parametrize("expression", WRITES)
def test_writing_to_a_tensor(scope, backend, expression):
    if backend == "jax":
        with pytest.raises(tm.Error, match="JAX arrays are immutable"):
            both(scope, expression)
        return
    array = scope["x"].array
    result, expected = both(scope, expression)
    assert result is scope["x"] and result.array is array
    check(result, expected, "N C W", backend)


def test_every_operation_has_a_case():
    text = " ".join(case[0] for case in CASES)
    elsewhere = {"allclose", "bernoulli", "cuda", "long", "double", "cdouble"}
    assert {op.name for op in table.OPS.values() if f".{op.name}(" not in text} == elsewhere


def test_wide_casts_and_allclose(make, backend):
    x = make("N=2 C=3")
    assert x.allclose(x + 1e-9) is True and named.allclose(x, x + 1) is False
    if backend != "jax":
        casts = x.long(), x.double(), x.cdouble(), x.to("float64"), x.sum("C", dtype="float64")
        assert [each.dtype for each in casts] == ["int64", "f64", "complex128", "f64", "f64"]


def test_narrow_floats_accumulate_in_float32(backend):
    ones = named.ones(N=1024, dtype="bfloat16", backend=backend)
    assert (ones.sum("N").item(), ones.mean().item(), ones.cumsum("N")[-1].item()) == (
        1024,
        1,
        1024,
    )
    assert ones.sum().dtype == "bfloat16"


@pytest.mark.parametrize(
    ("fill", "arguments", "mean"),
    [
        ("uniform_", (2, 4), 3),
        ("normal_", (5, 0.5), 5),
        ("random_", (10,), 4.5),
        ("random_", (10, 13), 11),
        ("exponential_", (0.5,), 2),
        ("geometric_", (0.25,), 4),
        ("log_normal_", (1, 0.1), 2.73),
        ("bernoulli_", (0.2,), 0.2),
        ("cauchy_", (7, 1e-6), 7),
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_random_fills(backend, fill, arguments, mean):
    np.random.seed(0), torch.manual_seed(0)
    x = named.empty(N=100, C=200, backend=backend)
    assert getattr(x, fill)(*arguments) is x and x.names == ("N", "C")
    assert x.mean().item() == pytest.approx(mean, rel=0.05)


def test_dropout_and_bernoulli(backend):
    np.random.seed(0), torch.manual_seed(0)
    x = named.full(0.25, N=100, C=200, backend=backend)
    for drawn, high in ((named.dropout(x, 0.5), 0.5), (x.bernoulli(), 1)):
        assert drawn.names == ("N", "C") and set(np.unique(drawn.numpy())) == {0, high}
        assert drawn.mean().item() == pytest.approx(0.25, rel=0.05)


def test_generated_docstrings_give_the_purpose_the_parameters_and_the_name_rule():
    assert named.sum.__doc__.splitlines() == [
        "Compute the sum over ``dim``, or over all.",
        "",
        "The call is ``sum(input, dim=None, keepdim=False, *, dtype=None)``, after PyTorch's.",
        table.OPS["sum"].rule.__doc__,
    ]
    assert "``permute(*dims)``" in tm.Tensor.permute.__doc__
    assert "writes the result into this Tensor" in tm.Tensor.add_.__doc__
    assert all(op.rule.__doc__ for op in table.ALL.values())
