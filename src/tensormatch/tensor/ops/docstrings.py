"""The docstrings of the methods and functions that are generated from the table.

Each has the operation's summary from this file, its parameters from its portable code, and the
first paragraph of its name rule's docstring.
"""

import functools
import inspect

from tensormatch.tensor.ops import table
from tensormatch.tensor.ops.dispatch import Op, Rule

_OF_EACH_VALUE = {
    "abs": "absolute value",
    "neg": "negation",
    "ceil": "ceiling",
    "floor": "floor",
    "trunc": "integer part",
    "frac": "fractional part",
    "square": "square",
    "sqrt": "square root",
    "rsqrt": "reciprocal square root",
    "reciprocal": "reciprocal",
    "exp": "exponential",
    "exp2": "base-2 exponential",
    "log": "natural logarithm",
    "log2": "base-2 logarithm",
    "log10": "base-10 logarithm",
    "logical_not": "logical negation",
    "bitwise_not": "bitwise complement",
    "erf": "error function",
    "erfc": "complementary error function",
    "erfinv": "inverse error function",
    "lgamma": "logarithm of the absolute gamma function",
    "digamma": "digamma function",
    "polygamma": "``n``-th derivative of the digamma function",
    "sign": "sign",
    "sgn": "sign, or for a complex number the direction,",
    "conj": "complex conjugate",
    "sigmoid": "logistic sigmoid",
    "relu": "rectified linear unit",
    "gelu": "Gaussian error linear unit",
    "silu": "sigmoid linear unit",
} | {
    f"{inverse}{name}{hyperbolic}": f"{inverse_word}{hyperbolic_word}{word}"
    for name, word in (("sin", "sine"), ("cos", "cosine"), ("tan", "tangent"))
    for inverse, inverse_word in (("", ""), ("a", "inverse "))
    for hyperbolic, hyperbolic_word in (("", ""), ("h", "hyperbolic "))
}
_FORMULAS = {
    "expm1": "exp(input) - 1",
    "log1p": "log(1 + input)",
    "add": "input + alpha * other",
    "sub": "input - alpha * other",
    "mul": "input * other",
    "div": "input / other",
    "true_divide": "input / other",
    "floor_divide": "input // other",
    "remainder": "input % other",
    "pow": "input ** exponent",
    "hypot": "sqrt(input**2 + other**2)",
    "eq": "input == other",
    "ne": "input != other",
    "lt": "input < other",
    "le": "input <= other",
    "gt": "input > other",
    "ge": "input >= other",
    "logical_and": "bool(input) & bool(other)",
    "logical_or": "bool(input) | bool(other)",
    "logical_xor": "bool(input) ^ bool(other)",
    "bitwise_and": "input & other",
    "bitwise_or": "input | other",
    "bitwise_xor": "input ^ other",
    "maximum": "max(input, other)",
    "minimum": "min(input, other)",
    "clamp_min": "max(input, min)",
    "clamp_max": "min(input, max)",
    "addcmul": "input + value * tensor1 * tensor2",
    "addcdiv": "input + value * tensor1 / tensor2",
    "isclose": "abs(input - other) <= atol + rtol * abs(other)",
    "where": "input if condition else other",
}
_OVER_DIMS = {
    "sum": "the sum",
    "mean": "the mean",
    "prod": "the product",
    "logsumexp": "the logarithm of the sum of exponentials",
    "norm": "the ``p``-norm",
    "all": "whether every value is true",
    "any": "whether any value is true",
    "std": "the standard deviation",
    "var": "the variance",
    "std_mean": "the standard deviation and the mean",
    "var_mean": "the variance and the mean",
    "amin": "the smallest value",
    "amax": "the largest value",
    "argmin": "the index of the smallest value",
    "argmax": "the index of the largest value",
}
_SELECTIONS = {
    "min": "smallest value",
    "max": "largest value",
    "median": "lower median",
    "nanmedian": "lower median, ignoring NaNs",
}
_DISTRIBUTIONS = {
    "uniform": "uniform",
    "normal": "normal",
    "log_normal": "log-normal",
    "cauchy": "Cauchy",
    "exponential": "exponential",
    "geometric": "geometric",
    "random": "discrete uniform",
}
_SUMMARIES = {
    **{name: f"Compute the {what} of each value." for name, what in _OF_EACH_VALUE.items()},
    **{name: f"Compute ``{formula}``, value by value." for name, formula in _FORMULAS.items()},
    **{name: f"Compute {what} over ``dim``, or over all." for name, what in _OVER_DIMS.items()},
    **{
        name: f"Find the {what}: of all, or along ``dim`` with its index."
        for name, what in _SELECTIONS.items()
    },
    **{name: f"Convert the values to {dtype}." for name, dtype in table.CASTS.items()},
    **{name: f"Draw values from a {what} distribution." for name, what in _DISTRIBUTIONS.items()},
    **{
        f"max_pool{rank}d": f"Take the maximum of each {rank}D window over the last dimensions."
        for rank in (1, 2, 3)
    },
    "adaptive_avg_pool2d": "Average the last two dimensions down to ``output_size``.",
    "deg2rad": "Convert each angle from degrees to radians.",
    "rad2deg": "Convert each angle from radians to degrees.",
    "round": "Round each value to ``decimals`` places, with ties to even.",
    "threshold": "Replace each value that is at most ``threshold`` with ``value``.",
    "clamp": "Limit each value to the range from ``min`` to ``max``.",
    "fmod": "Compute the remainder of ``input / other``, with the sign of ``input``.",
    "atan2": "Compute the angle of each point with y = ``input`` and x = ``other``.",
    "isnan": "Test whether each value is NaN.",
    "isinf": "Test whether each value is infinite.",
    "isfinite": "Test whether each value is finite.",
    "allclose": "Test whether all values are close, as `isclose` defines it.",
    "masked_fill": "Replace the values where ``mask`` is true with ``value``.",
    "masked_select": "Collect the values where ``mask`` is true into one dimension.",
    "cpu": "Move the values to the CPU.",
    "cuda": "Move the values to a CUDA device.",
    "to": "Convert to a dtype, move to a device, or both.",
    "type": "Convert the values to ``dtype``, or without one, give the name of the type.",
    "type_as": "Convert the values to the dtype of ``other``.",
    "clone": "Copy the values into new memory.",
    "contiguous": "Put the values in row-major order, with a copy only if that needs one.",
    "detach": "Give the same values, cut off from gradients.",
    "copy": "Take the values of ``src``.",
    "fill": "Set every value to ``value``.",
    "zero": "Set every value to zero.",
    "bernoulli": "Draw zeros and ones, where the chance of a one is ``p`` or the input's value.",
    "dropout": "Zero each value with the probability ``p``, and scale the rest by ``1 / (1 - p)``.",
    "softmax": "Exponentiate the values, and scale them to a sum of 1 along ``dim``.",
    "log_softmax": "Compute the logarithm of `softmax` along ``dim``.",
    "cumsum": "Compute the running sum along ``dim``.",
    "cumprod": "Compute the running product along ``dim``.",
    "cummax": "Compute the running maximum along ``dim``, with its indices.",
    "cummin": "Compute the running minimum along ``dim``, with its indices.",
    "logcumsumexp": "Compute the logarithm of the running sum of exponentials along ``dim``.",
    "sort": "Sort along ``dim``, and give the values with their indices.",
    "argsort": "Give the indices that sort the values along ``dim``.",
    "topk": "Find the ``k`` largest or smallest values along ``dim``, with their indices.",
    "kthvalue": "Find the ``k``-th smallest value along ``dim``, with its index.",
    "mode": "Find the most frequent value along ``dim``, with its index.",
    "index_fill": "Replace the slices at ``index`` along ``dim`` with ``value``.",
    "index_select": "Take the slices at ``index`` along ``dim``.",
    "gather": "Take, for each entry of ``index``, the value at that position along ``dim``.",
    "scatter": "Put each value of ``src`` at the position along ``dim`` that ``index`` gives.",
    "narrow": "Take ``length`` slices along ``dim``, from ``start`` on.",
    "select": "Take the slice at ``index`` along ``dim``.",
    "unbind": "Give every slice along ``dim``, as a tuple.",
    "split": "Cut along ``dim`` into parts of the given size or sizes.",
    "chunk": "Cut along ``dim`` into at most ``chunks`` parts of nearly equal size.",
    "cat": "Join tensors along the existing dimension ``dim``.",
    "stack": "Join tensors along a new dimension at ``dim``.",
    "flip": "Reverse the order of the values along ``dims``.",
    "roll": "Shift the values along ``dims``, and wrap them around at the end.",
    "squeeze": "Remove the dimensions of size 1: all of them, or those in ``dim``.",
    "unsqueeze": "Insert a dimension of size 1 at ``dim``.",
    "transpose": "Swap two dimensions.",
    "t": "Transpose a matrix.",
    "permute": "Put the dimensions in the given order. ``...`` stands for all the others.",
    "movedim": "Move the dimensions ``source`` to the positions ``destination``.",
    "expand": "Broadcast to ``size``, in which -1 keeps a dimension's own size.",
    "expand_as": "Broadcast to the shape of ``other``.",
    "flatten": 'Merge consecutive dimensions into one: ``x.flatten(["H", "W"], "F")``.',
    "unflatten": 'Split a dimension into several: ``x.unflatten("F", {"H": 2, "W": 3})``.',
    "diagonal": "Take the diagonal of ``dim1`` and ``dim2``, as a new last dimension.",
    "reshape": "Give the same values another shape, with a copy only if that needs one.",
    "view": "Give the same memory another shape or dtype.",
    "as_strided": "View the storage with the given size, strides and offset.",
    "matmul": "Multiply matrices or vectors, with broadcasting over the leading dimensions.",
    "mm": "Multiply two matrices.",
    "bmm": "Multiply two batches of matrices.",
    "mv": "Multiply a matrix by a vector.",
    "dot": "Compute the dot product of two vectors.",
    "outer": "Compute the outer product of two vectors.",
    "addmm": "Compute ``beta * input + alpha * (mat1 @ mat2)``.",
    "addmv": "Compute ``beta * input + alpha * (mat @ vec)``.",
    "linear": "Compute ``input @ weight.T + bias``.",
    "cdist": "Compute the ``p``-norm distance from each row of ``x1`` to each row of ``x2``.",
    "tensordot": "Multiply two tensors, and sum over the dimensions ``dims``.",
    "einsum": 'Sum products by an equation in letters, or in names: ``"N C, C K -> N K"``.',
}


def of_operation(op: Op, as_method: bool) -> str:
    """The docstring of an operation's method, or of its function in `named`."""
    summary = _SUMMARIES[op.name.removesuffix("_")]
    parameters = [each for each in _parameters(op) if not (as_method and each == "input")]
    lines = [summary, "", f"The call is ``{op.name}({', '.join(parameters)})``, after PyTorch's."]
    if op.in_place:
        lines.append("It writes the result into this Tensor, which JAX's arrays do not allow.")
    return "\n".join([*lines, _rule_for_names(op.rule)])


def of_operator(op: Op) -> str:
    """The docstring of a binary operator, such as ``__add__``."""
    return f"Apply the array's own operator ``{op.name}``.\n\n{_rule_for_names(op.rule)}"


def _parameters(op: Op) -> list[str]:
    # `inspect.signature`, for every operation, would take longer than the rest of the import.
    function = inspect.unwrap(op.portable)
    given = inspect.getargs(function.__code__)
    defaults = op.defaults | (function.__kwdefaults__ or {})
    words = [f"{name}={defaults[name]!r}" if name in defaults else name for name in given.args[1:]]
    positional, keywords = words[: len(op.places)], words[len(op.places) :]
    if given.varargs or keywords:
        positional.append(f"*{given.varargs or ''}")
    return positional + keywords


@functools.cache
def _rule_for_names(rule: Rule) -> str:
    return inspect.cleandoc(rule.__doc__ or "").partition("\n\n")[0]
