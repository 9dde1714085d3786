"""Plants one fault of a known kind in a random tensor, under rounding noise."""

import ml_dtypes
import numpy as np

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
KINDS = (
    *("transposed", "scaled", "offset", "shifted", "reversed"),
    *("reordered", "reinterpreted", "rounded", "saturated", "unwritten"),
    *("strided", "index_overflow"),
)


def random_shape(rng):
    rank = rng.integers(1, 5)
    most = {1: 20000, 2: 400, 3: 60, 4: 24}[rank]
    return tuple(
        int(np.exp(rng.uniform(np.log(64 if rank == 1 else 5), np.log(most)))) for _ in range(rank)
    )


def random_values(rng, shape):
    values = rng.standard_normal(shape) if rng.random() < 0.7 else rng.random(shape)
    return values * rng.choice([0.1, 1, 1, 10])


def _constant(rng, shape):
    """One value, or nearly, as the gains of a norm are."""
    spread = rng.choice([0, 0, 1e-3, 1e-2])
    return rng.choice([0, 1, 1, -2.5, 1e-3]) * (1 + spread * rng.standard_normal(shape))


def _sparse(rng, shape):
    values = rng.standard_normal(shape) if rng.random() < 0.7 else np.ones(shape)
    return values * (rng.random(shape) < rng.choice([0.02, 0.1, 0.3]))


def _heavy_tailed(rng, shape):
    if rng.random() < 0.5:
        return np.exp(2 * rng.standard_normal(shape)) * rng.choice([-1, 1], shape) / 64
    return rng.standard_normal(shape) * np.where(rng.random(shape) < 0.01, 10, 0.01)


def _few_levels(rng, shape):
    """The values of an 8-bit type."""
    values = rng.standard_normal(shape)
    if rng.random() < 0.5:
        return values.astype(ml_dtypes.float8_e4m3fn).astype(float)
    return np.rint(values * 30).clip(-127, 127)


VALUES = {
    "normal": random_values,
    "constant": _constant,
    "sparse": _sparse,
    "heavy-tailed": _heavy_tailed,
    "8-bit": _few_levels,
}


def criteria(rng, expected):
    """Options that range from tight to loose."""
    info = ml_dtypes.finfo(expected.dtype)
    size = float(np.sqrt(np.mean(expected.astype(float) ** 2))) or 1.0
    return {
        "default": {},
        "tight": {"rtol": 2 * float(info.eps), "atol": 2 * float(info.smallest_subnormal)},
        "loose": {"rtol": rng.choice([0, 0.03, 0.1]), "atol": size * rng.choice([0.03, 0.1, 0.5])},
    }


def noisy(rng, values, dtype):
    """As another kernel would round the same results: up to a step away."""
    step = float(ml_dtypes.finfo(dtype).eps)
    return values * (1 + rng.uniform(-0.4, 0.4, values.shape) * step)


def plant(rng, kind, dtype, values=random_values):
    """Actual and expected, which is drawn from ``values``."""
    shape = random_shape(rng)
    while len(shape) == 1 and kind in ("transposed", "reordered", "strided"):
        shape = random_shape(rng)
    if kind == "transposed" and rng.random() < 0.4:
        shape = (min(shape[-2:]),) * 2 if len(shape) == 2 else (*shape[:-2], shape[-1], shape[-1])
    axis = int(rng.integers(len(shape)))
    if kind == "reordered":
        shape = (*shape[:axis], shape[axis] // 2 * 2 + 2, *shape[axis + 1 :])
    if kind == "index_overflow":
        shape = (int(rng.integers(35, 70)), int(rng.integers(500, 1000)) * 2 + 1)
    true = values(rng, shape)
    with np.errstate(all="ignore"):
        if kind in ("reinterpreted", "unwritten") or rng.random() < 0.5:
            faulty = _FAULTS[kind](rng, noisy(rng, true, dtype), axis, dtype)
        else:
            faulty = noisy(rng, _FAULTS[kind](rng, true.copy(), axis, dtype), dtype)
        return np.asarray(faulty).astype(dtype), true.astype(dtype)


def _along(rng, x, axis, low, high):
    """One number, or one for each index of ``axis``."""
    each = x.ndim > 1 and rng.random() < 0.4
    shape = [n if each and i == axis else 1 for i, n in enumerate(x.shape)]
    return rng.uniform(low, high, shape)


def _transposed(rng, x, axis, dtype):
    while (order := rng.permutation(x.ndim)).tolist() == list(range(x.ndim)):
        pass
    return x.transpose(order).reshape(x.shape) if rng.random() < 0.5 else x.transpose(order)


def _scaled(rng, x, axis, dtype):
    named = [-1, 2, 0.125, x.shape[axis] ** -0.5, 1.05]
    return x * (rng.choice(named) if rng.random() < 0.4 else _along(rng, x, axis, 1.1, 3))


def _offset(rng, x, axis, dtype):
    return x + _along(rng, x, axis, 0.05, 2) * x.std() * rng.choice([-1, 1])


def _shifted(rng, x, axis, dtype):
    return np.roll(x, rng.choice([-3, -2, -1, 1, 2, 3, 4]), axis)


def _reordered(rng, x, axis, dtype):
    order = np.arange(x.shape[axis])
    way = rng.integers(4)
    if way < 2:
        order = order.reshape((2, -1) if way else (-1, 2)).T.ravel()
    elif way == 2:
        i, j = rng.choice(len(order), 2, replace=False)
        order[[i, j]] = j, i
    else:
        order = rng.permutation(order)
    return x.take(order, axis)


def _reinterpreted(rng, x, axis, dtype):
    if rng.random() < 0.5:
        words = x.astype(dtype).view(f"u{np.dtype(dtype).itemsize}")
        return words.byteswap().view(dtype)
    if dtype is np.float32:
        return x.astype(np.float16).view(ml_dtypes.bfloat16).astype(np.float32)
    return x.astype(np.float16 if dtype is ml_dtypes.bfloat16 else ml_dtypes.bfloat16).view(dtype)


def _rounded(rng, x, axis, dtype):
    narrower = {
        np.float32: [np.float16, ml_dtypes.bfloat16, 13, 16],
        np.float16: [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, 16],
        ml_dtypes.bfloat16: [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, 20],
    }[dtype]
    way = narrower[rng.integers(len(narrower))]
    if isinstance(way, int):  # So many low bits of a float32 are dropped.
        return (x.astype(np.float32).view(np.uint32) >> way << way).view(np.float32)
    return x.astype(way).astype(np.float32)


def _saturated(rng, x, axis, dtype):
    bound = np.quantile(abs(x[x != 0]) if x.any() else 1, rng.uniform(0.5, 0.93))
    way = rng.integers(3)
    if way == 2:
        return np.where(abs(x) > bound, np.copysign(np.inf, x), x)
    return x.clip(-bound if way else None, bound)


def _unwritten(rng, x, axis, dtype):
    box = [slice(None)] * x.ndim
    for cut in {axis, int(rng.integers(x.ndim))}:
        start = int(rng.integers(x.shape[cut] - 1))
        box[cut] = slice(start, int(rng.integers(start + 2, x.shape[cut] + 1)))
    x[tuple(box)] = rng.choice([0, 0, np.nan, 7.5, -1])
    return x


def _strided(rng, x, axis, dtype):
    """Rows that are read, or written, a little too far apart."""
    columns = x.shape[-1]
    stride = columns + int(rng.integers(1, columns))
    offsets = np.arange(x.size) // columns * stride + np.arange(x.size) % columns
    memory = np.zeros(offsets[-1] + 1)
    if rng.random() < 0.5:
        memory[: x.size] = x.ravel()
        return memory[offsets].reshape(x.shape)
    memory[offsets] = x.ravel()
    return memory[: x.size].reshape(x.shape)


def _index_overflow(rng, x, axis, dtype):
    """Offsets that wrap around: of the loads after 15 bits, or of the stores after 16."""
    offsets = np.arange(x.size)
    if x.size < 2**16 + 64 or rng.random() < 0.5:
        return x.ravel()[offsets % 2**15].reshape(x.shape)
    memory = np.zeros(x.size)
    memory[offsets % 2**16] = x.ravel()
    return memory.reshape(x.shape)


_FAULTS = {
    "strided": _strided,
    "index_overflow": _index_overflow,
    "transposed": _transposed,
    "scaled": _scaled,
    "offset": _offset,
    "shifted": _shifted,
    "reversed": lambda rng, x, axis, dtype: np.flip(x, axis),
    "reordered": _reordered,
    "reinterpreted": _reinterpreted,
    "rounded": _rounded,
    "saturated": _saturated,
    "unwritten": _unwritten,
}


def noise(rng, dtype, values=random_values):
    """Actual and expected with no cause to find: errors of any size, dense or sparse."""
    shape = (
        random_shape(rng) if rng.random() < 0.7 else tuple(rng.integers(1, 6, rng.integers(1, 4)))
    )
    true = values(rng, shape)
    size = float(ml_dtypes.finfo(dtype).eps) ** rng.uniform(-0.1, 1)
    errors = rng.standard_normal(shape) if rng.random() < 0.5 else rng.uniform(-2, 2, shape)
    errors *= size * (abs(true) if rng.random() < 0.5 else abs(true).mean())
    if rng.random() < 0.4:
        errors *= rng.random(shape) < 10 ** rng.uniform(-3, -0.5)
    actual = true + errors if rng.random() < 0.9 else values(rng, shape)
    return actual.astype(dtype), true.astype(dtype)


def _block_factors(rng, x):
    rows, columns = rng.choice([1, 8, 32]), rng.choice([16, 32])
    factors = 1 + rng.choice([0.1, 0.2]) * rng.uniform(
        -1, 1, (len(x) // rows, x.shape[1] // columns)
    )
    return x * np.kron(factors, np.ones((rows, columns))) * rng.choice([1, 1.5, 100])


_UNKNOWN = [
    _block_factors,
    lambda rng, x: np.tanh(x),
    lambda rng, x: x / (1 + np.exp(-1.7 * x)),  # Nearly a ReLU.
    lambda rng, x: 1.5 * np.sign(x) * abs(x) ** 1.2,
]


def unknown_fault(rng, dtype, values=random_values):
    """Actual and expected with a fault that no cause describes, though some come close."""
    true = values(rng, (32 * int(rng.integers(2, 6)), 32 * int(rng.integers(2, 6))))
    fault, unit = _UNKNOWN[rng.integers(len(_UNKNOWN))], np.sqrt(np.mean(true**2)) or 1
    with np.errstate(all="ignore"):
        return (fault(rng, true / unit) * unit).astype(dtype), true.astype(dtype)


def first_cause(report):
    """The kind of the first cause, if that is verified."""
    causes = report.entries[0].causes
    return causes[0].kind if causes and causes[0].verified else None
