"""Operations that contract dimensions."""

from __future__ import annotations

from typing import Any

from tensormatch.core.errors import Error
from tensormatch.tensor.ops.portable import Array, as_float


def matmul(xp: Any, input: Array, other: Array) -> Array:
    return xp.matmul(input, other)


def _of_ranks(xp: Any, name: str, left: Array, right: Array, *ranks: int) -> Array:
    if (left.ndim, right.ndim) != ranks or left.shape[:-2] != right.shape[:-2]:
        raise Error(
            f"{name} takes a {ranks[0]}D and a {ranks[1]}D tensor and does not broadcast, but got "
            f"the shapes {left.shape} and {right.shape}; use matmul"
        )
    return xp.matmul(left, right)


def mm(xp: Any, input: Array, mat2: Array) -> Array:
    return _of_ranks(xp, "mm", input, mat2, 2, 2)


def bmm(xp: Any, input: Array, mat2: Array) -> Array:
    return _of_ranks(xp, "bmm", input, mat2, 3, 3)


def mv(xp: Any, input: Array, vec: Array) -> Array:
    return _of_ranks(xp, "mv", input, vec, 2, 1)


def dot(xp: Any, input: Array, tensor: Array) -> Array:
    return _of_ranks(xp, "dot", input, tensor, 1, 1)


def _added(xp: Any, input: Array, product: Array, beta: complex, alpha: complex) -> Array:
    if beta == 0:  # The addend is then ignored, its NaNs too.
        return alpha * product
    return beta * xp.broadcast_to(input, product.shape) + alpha * product


def addmm(
    xp: Any, input: Array, mat1: Array, mat2: Array, *, beta: complex = 1, alpha: complex = 1
) -> Array:
    return _added(xp, input, mm(xp, mat1, mat2), beta, alpha)


def addmv(
    xp: Any, input: Array, mat: Array, vec: Array, *, beta: complex = 1, alpha: complex = 1
) -> Array:
    return _added(xp, input, mv(xp, mat, vec), beta, alpha)


def linear(xp: Any, input: Array, weight: Array, bias: Array = None) -> Array:
    product = xp.matmul(input, weight.T)
    return product if bias is None else product + bias


def outer(xp: Any, input: Array, vec2: Array) -> Array:
    return _of_ranks(xp, "outer", input[..., None], vec2[None], 2, 2)


def cdist(xp: Any, x1: Array, x2: Array, p: float = 2) -> Array:
    gaps = as_float(x1)[..., :, None, :] - x2[..., None, :, :]
    return xp.linalg.vector_norm(gaps, axis=-1, ord=p)


def tensordot(xp: Any, a: Array, b: Array, dims: Any = 2) -> Array:
    return xp.tensordot(a, b, dims)


def einsum(xp: Any, equation: str, *operands: Any) -> Array:
    """Einstein summation, in letters or in names: ``"batch in, in out -> batch out"``.

    In an equation of names, each operand's dimensions are found by name, in whatever order they
    lie, and ``"-> batch out"`` alone takes the operands' own names. In an equation of letters,
    the dimensions that one letter joins must agree in name, and the result keeps those names.
    """
    # Planning an order costs more than a small product, and saves far more on a large one.
    return xp.einsum(equation, *operands, optimize=sum(each.size for each in operands) > 4096)
