"""Write the stubs through which editors and mypy see the operations in the table."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

from tensormatch import Tensor, named
from tensormatch.tensor.ops import methods, table

PACKAGE = Path(__file__).parents[1] / "src" / "tensormatch"
HEADER = "# Written by scripts/write_stubs.py from tensor/ops/table.py. Do not edit.\n"
HOMES = {"Tensor": "tensor", "TensorMeta": "meta", "vmap": "vmap"}
PORTABLE = "from tensormatch.tensor.ops.portable import Dim, Dims, Selection, Sizes\n"
KEYWORD = inspect.Parameter.KEYWORD_ONLY


def stub(name, code, result, receiver=None):
    """A declaration from an operation's portable code. A method loses its ``receiver``."""
    signature = inspect.signature(code)
    parameters = [
        each.replace(default=each.default if each.default is each.empty else ...)
        for each in list(signature.parameters.values())[1:]
        if each.name != receiver
    ]
    if receiver is None:
        parameters.append(inspect.Parameter("out", KEYWORD, default=..., annotation="Any"))
    text = str(inspect.Signature(parameters))[1:-1].replace("'", "").replace("Ellipsis", "...")
    returns = "Array" if name.endswith("_") else signature.return_annotation
    text = ", ".join(filter(None, [receiver and "self", text]))
    text = f"({text}) -> {returns.replace('Array', result)}"
    text = re.sub(r"\b(Array|Operand)\b", "Any", text)
    if receiver:  # In the class, these words are methods.
        text = re.sub(r"\b(bool|float|int)\b", r"builtins.\1", text)
    return f"def {name}{text}: ..."


def forwarded(name):
    signature = inspect.signature(getattr(Tensor, name))
    _, *parameters = signature.parameters.values()
    text = ", ".join(
        re.sub(r"(:.*?)( = .*|$)", r": Any\2", str(parameter)) for parameter in parameters
    )
    returns = "bool" if signature.return_annotation is bool else "Tensor"
    return f"def {name}(input: Any, /, {text}) -> {returns}: ..."


def operations():
    ops = table.ALL | {f"{n}_": table.OPS[n] for n in table.RESHAPING_IN_PLACE}
    lines = [
        stub(name, op.portable, "Self", receiver="input")
        for name, op in sorted(ops.items())
        if methods.has_method(op)
    ]
    binary = [f"{side}{name}" for name in table.ARITHMETIC for side in ("", "r", "i")]
    lines += [
        f"def __{name}__(self, other: Any) -> Self: ..."
        + ("  # type: ignore[override]" if name in ("eq", "ne") else "")
        for name in (*binary, *table.COMPARISONS)
        if hasattr(Tensor, f"__{name}__")
    ]
    lines += [f"def __{name}__(self) -> Self: ..." for name in table.UNARY_OPERATORS]
    return f"""{HEADER}
import builtins
from collections.abc import Sequence
from typing import Any, Self

from tensormatch.tensor.base import TensorBase
{PORTABLE}
class Operations(TensorBase):
""" + "".join(f"    {line}\n" for line in lines)


def functions():
    lines = [
        stub(name, op.portable, "Tensor")
        for name, op in sorted(table.OPS.items())
        if name not in table.ONLY_METHODS
    ] + [forwarded(name) for name in table.FORWARDED]
    declared = [line.split("(")[0].removeprefix("def ") for line in lines]
    imports = [
        f"from tensormatch.tensor.{HOMES.get(name, 'creation')} import {name} as {name}\n"
        for name in named.__all__
        if name not in declared
    ]
    return f"""{HEADER}
from collections.abc import Sequence
from typing import Any

{"".join(sorted([*imports, PORTABLE], key=lambda line: line.split()[1]))}
""" + "".join(f"{line}\n" for line in lines)


def stubs():
    return {PACKAGE / "tensor" / "operations.pyi": operations(), PACKAGE / "named.pyi": functions()}


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)
        subprocess.run([sys.executable, "-m", "ruff", "format", "-q", path], check=True)
