"""Every operation, tied to its name rule and to its code for NumPy and JAX.

PyTorch needs no entry of its own: an operation has the name and parameters of PyTorch's.
A new operation also needs a summary in ``docstrings.py``, and a run of ``scripts/write_stubs.py``.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from tensormatch.tensor.ops import contraction, rules
from tensormatch.tensor.ops.dispatch import Op, Rule
from tensormatch.tensor.ops.portable import copies, pointwise, pooling, products, reductions, shapes

Code = dict[str, Callable[..., Any]]


def _pairs(words: str) -> dict[str, str]:
    """``"abs neg=negative"`` as ``{"abs": "abs", "neg": "negative"}``."""
    return {word.split("=")[0]: word.split("=")[-1] for word in words.split()}


def _from(source: ModuleType | Callable[[str], Any], words: str) -> Code:
    """The code for each word, from a module or a factory, which may know it by another name."""
    find = vars(source).__getitem__ if isinstance(source, ModuleType) else source
    return {name: find(key) for name, key in _pairs(words).items()}


CASTS = _pairs(
    "bool byte=uint8 char=int8 short=int16 int=int32 long=int64 half=float16 bfloat16 "
    "float=float32 double=float64 cfloat=complex64 cdouble=complex128"
)
"""The methods that convert to a dtype, each with that dtype."""
_CONVERSIONS = {name: copies.converter(to) for name, to in (CASTS | _pairs("cpu cuda")).items()}
_UNARY = (
    _from(
        pointwise.unary,
        "abs neg=negative ceil floor trunc square sqrt exp exp2 expm1 log log2 log10 "
        "log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh deg2rad rad2deg "
        "logical_not bitwise_not=invert",
    )
    | _from(pointwise.special, "erf erfc erfinv lgamma=gammaln digamma")
    | _from(pointwise, "sign sgn=sign round frac reciprocal rsqrt sigmoid relu threshold polygamma")
)
_BINARY = _from(
    pointwise.binary,
    "mul=multiply true_divide floor_divide remainder fmod atan2 hypot eq=equal ne=not_equal "
    "lt=less le=less_equal gt=greater ge=greater_equal logical_and logical_or logical_xor "
    "bitwise_and bitwise_or bitwise_xor",
) | _from(pointwise, "add sub div pow addcmul addcdiv clamp clamp_min clamp_max")

_FAMILIES: dict[Rule, Code] = {
    rules.keeps: _UNARY
    | _CONVERSIONS
    | _from(pointwise.unary, "isnan isinf isfinite conj")
    | _from(pointwise, "gelu silu")
    | _from(copies, "clone contiguous detach to type type_as bernoulli dropout")
    | _from(pooling, "adaptive_avg_pool2d")
    | {f"max_pool{rank}d": pooling.max_pool(rank) for rank in (1, 2, 3)},
    rules.unifies: _BINARY
    | _from(pointwise.binary, "maximum minimum")
    | _from(pointwise, "isclose"),
    rules.chooses: _from(pointwise, "where"),
    rules.fills_masked: _from(pointwise, "masked_fill"),
    rules.lists: _from(pointwise, "masked_select allclose"),
    rules.along: _from(reductions, "softmax log_softmax cumsum cumprod logcumsumexp")
    | _from(reductions, "sort argsort topk")
    | _from(reductions.running, "cummax=maximum cummin=minimum")
    | _from(shapes, "index_fill narrow split chunk"),
    rules.along_several: _from(shapes, "flip roll"),
    rules.reduces: _from(reductions, "sum mean prod logsumexp norm kthvalue mode")
    | _from(reductions.reducer, "all any")
    | _from(reductions.spread, "std var")
    | {f"{name}_mean": reductions.spread(name, with_mean=True) for name in ("std", "var")}
    | {"median": reductions.middle(skip_nan=False), "nanmedian": reductions.middle(skip_nan=True)},
    rules.extremes: _from(reductions.extreme, "min max")
    | _from(reductions.reducer, "amin amax argmin argmax"),
    rules.removes: _from(shapes, "select unbind"),
    rules.squeezes: _from(shapes, "squeeze"),
    rules.unsqueezes: _from(shapes, "unsqueeze"),
    rules.stacks: _from(shapes, "stack"),
    rules.concatenates: _from(shapes, "cat"),
    rules.transposes: _from(shapes, "transpose"),
    rules.reverses: _from(shapes, "t"),
    rules.permutes: _from(shapes, "permute"),
    rules.moves: _from(shapes, "movedim"),
    rules.expands: _from(shapes, "expand"),
    rules.expands_as: _from(shapes, "expand_as"),
    rules.flattens: _from(shapes, "flatten"),
    rules.unflattens: _from(shapes, "unflatten"),
    rules.diagonals: _from(shapes, "diagonal"),
    rules.gathers: _from(shapes, "gather"),
    rules.scatters: _from(shapes, "scatter"),
    rules.selects: _from(shapes, "index_select"),
    rules.unnamed: _from(shapes, "reshape view as_strided"),
    contraction.multiplies: _from(products, "matmul mm bmm mv dot"),
    contraction.multiplies_and_adds: _from(products, "addmm addmv"),
    contraction.pairs: _from(products, "outer"),
    contraction.measures: _from(products, "cdist"),
    contraction.projects: _from(products, "linear"),
    contraction.tensordots: _from(products, "tensordot"),
    contraction.einsums: _from(products, "einsum"),
}

_ALIASES = _pairs(
    "absolute=abs negative=neg arcsin=asin arccos=acos arctan=atan arcsinh=asinh arccosh=acosh "
    "arctanh=atanh arctan2=atan2 subtract=sub multiply=mul divide=div clip=clamp concat=cat "
    "concatenate=cat swapaxes=transpose swapdims=transpose moveaxis=movedim fix=trunc "
    "not_equal=ne less=lt less_equal=le greater=gt greater_equal=ge"
)
_ALSO_IN_PLACE = (
    _UNARY | _BINARY | _pairs("masked_fill index_fill scatter cumsum cumprod addmm addmv")
)
_ONLY_IN_PLACE: dict[Rule, Code] = {
    rules.keeps: _from(
        copies,
        "fill zero uniform normal random cauchy exponential geometric log_normal "
        "bernoulli=bernoulli_fill",
    ),
    rules.unifies: _from(copies, "copy"),
}

OPS = {
    name: Op(name, rule, code) for rule, each in _FAMILIES.items() for name, code in each.items()
}
"""Methods of `Tensor`, if they have an ``input``, and functions of `named`."""
for _op in OPS.values():
    if _op.portable.__module__ == reductions.__name__:
        _op.portable = reductions.taking_scalars(_op.portable)
OPS |= {alias: OPS[name] for alias, name in _ALIASES.items()}

IN_PLACE = {
    f"{name}_": Op(f"{op.name}_", op.rule, op.portable, in_place=True)
    for name, op in OPS.items()
    if op.name in _ALSO_IN_PLACE
} | {
    f"{name}_": Op(f"{name}_", rule, code, in_place=True)
    for rule, each in _ONLY_IN_PLACE.items()
    for name, code in each.items()
}
"""Methods that write their result into the Tensor, which adopts its names if it has none."""

ALL = OPS | IN_PLACE

RESHAPING_IN_PLACE = (
    "squeeze",
    "unsqueeze",
    "transpose",
    "swapaxes",
    "swapdims",
    "t",
    "as_strided",
)
"""Operations whose form with an underscore replaces the Tensor's own array and names."""

ONLY_METHODS = (*_CONVERSIONS, "to", "type", "type_as")
FORWARDED = (
    "rename",
    "refine_names",
    "align_to",
    "align_as",
    "contract",
    "equal",
    "is_floating_point",
    "is_complex",
    "is_signed",
)
"""Methods of `Tensor` itself that are also functions of `named`."""

ARITHMETIC = _pairs(
    "add sub=subtract mul=multiply truediv=divide floordiv=floor_divide mod=remainder pow matmul "
    "and=bitwise_and or=bitwise_or xor=bitwise_xor lshift=left_shift rshift=right_shift"
)
"""Python's binary operators, and NumPy's ufunc for each."""
COMPARISONS = _pairs("eq=equal ne=not_equal lt=less le=less_equal gt=greater ge=greater_equal")
UNARY_OPERATORS = ("neg", "pos", "abs", "invert")
OPERATORS = (
    {name: Op(name, rules.unifies, None, "input other") for name in ARITHMETIC | COMPARISONS}
    | {"matmul": Op("matmul", contraction.multiplies, None, "input other")}
    | {
        f"i{name}": Op(name, rules.unifies, in_place=True)
        for name in ARITHMETIC
        if name != "matmul"
    }
)
"""By their names in `operator`. Each framework carries them out by its own ``+`` or ``+=``."""

CONTRACT = Op("einsum", contraction.contracts, parameters="input other dims")
CONTRACT.portable = products.einsum

UNKNOWN = Op("", rules.unnamed)
"""The stand-in for any function of a framework that has no name rule."""
