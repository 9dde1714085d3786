"""Scores `check_kernel` on kernels that others wrote, beside `torch.testing.assert_close`.

    pip install --no-deps liger-kernel==0.8.7
    python benchmarks/kernels_scores.py [-v] [NAME...]

Without a GPU, Triton's kernels run in its interpreter. A NAME selects the kernels whose names
contain it, and -v prints every report. benchmarks/README.md describes the method.
"""

import inspect
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.

from kernels_liger import liger_faults, liger_subjects
from kernels_others import Subject, other_subjects
from timing import header, row

import tensormatch as tm
from tensormatch.kernels.memory.torch_allocations import GuardedAllocations

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHECKS = "check_kernel", "assert_close", "assert_close at 1e-2"


def ours(subject: Subject, kernel: Callable[..., Any], dtype: str) -> tm.Report:
    arguments = subject.reference, subject.inputs, subject.sizes
    device = None if subject.options.get("backend") == "jax" else DEVICE
    try:
        return tm.check_kernel(kernel, *arguments, dtype=dtype, device=device, **subject.options)
    except tm.MismatchError as error:
        return error.report


def typical_inputs(subject: Subject, dtype: str) -> Iterator[Any]:
    """What a test by hand would pass: standard normal values at the typical sizes."""
    torch.manual_seed(0)
    sizes = {name: n[0] if isinstance(n, list) else n for name, n in subject.sizes.items()}
    known = {**sizes, "dtype": getattr(torch, dtype), "device": DEVICE}
    for value in subject.inputs.values():
        if isinstance(value, str):
            shape = [eval(axis, {}, sizes) for axis in value.split()]
            drawn = torch.randn(shape).to(DEVICE, known["dtype"])
            yield drawn.requires_grad_(subject.options.get("grad", False))
        elif callable(value):
            yield value(*(known[name] for name in inspect.signature(value).parameters)).to(DEVICE)
        else:
            yield value


def results(subject: Subject, function: Callable[..., Any], dtype: str) -> list[torch.Tensor]:
    """The outputs and gradients at the typical sizes."""
    inputs = list(typical_inputs(subject, dtype))
    if subject.options.get("backend") == "jax":
        import jax.numpy as jnp

        output = function(*(jnp.asarray(x.float().cpu().numpy(), dtype) for x in inputs))
        return [torch.tensor(np.asarray(output, np.float32)).to(getattr(torch, dtype))]
    # With zeros in and around new tensors, a mutant cannot corrupt this process's heap.
    with GuardedAllocations("zero"):
        copies = [torch.zeros_like(x).copy_(x) if torch.is_tensor(x) else x for x in inputs]
        outputs = function(*copies)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        found = [output.detach().clone() for output in outputs]
        if leaves := [x for x in inputs if torch.is_tensor(x) and x.requires_grad]:
            upstream = [torch.randn(output.shape).to(output) for output in outputs]
            found += torch.autograd.grad(outputs, leaves, upstream)
    return found


def theirs(subject: Subject, kernel: Callable[..., Any], dtype: str) -> Iterator[bool]:
    """Whether `assert_close` passes at its default tolerances, and at 1e-2."""
    with np.errstate(all="ignore"):
        actual, expected = (results(subject, f, dtype) for f in (kernel, subject.reference))
    for tolerances in ({}, {"rtol": 1e-2, "atol": 1e-2}):
        try:
            torch.testing.assert_close(actual, expected, **tolerances)
            yield True
        except AssertionError:
            yield False


def score(subject: Subject, verbose: bool, notes: list[str]) -> Counter[Any]:
    """How many right kernels each check passes and how many mutants it catches, over the dtypes."""
    counts: Counter[Any] = Counter()
    for dtype in subject.dtypes:
        for mutation, kernel in {None: subject.kernel, **subject.mutants}.items():
            kind = "right" if mutation is None else "mutants"
            report = ours(subject, kernel, dtype)
            counts[kind] += 1
            for check, passed in zip(
                CHECKS, [report.ok, *theirs(subject, kernel, dtype)], strict=True
            ):
                counts[kind, check] += passed == (mutation is None)
            if verbose or report.ok != (mutation is None):
                notes.append(f"{subject.name}, {dtype}, {mutation or 'unchanged'}: {report}")
    return counts


def cells(counts: Counter[Any]) -> Iterator[str]:
    for kind in ("right", "mutants"):
        for check in CHECKS:
            yield f"{counts[kind, check]} of {counts[kind]}" if counts[kind] else ""


def main(arguments: list[str]) -> None:
    names = [argument for argument in arguments if argument != "-v"] or [""]
    warnings.simplefilter("ignore", RuntimeWarning)  # The interpreter warns of a mutant's NaN.
    notes: list[str] = []
    total: Counter[Any] = Counter()
    header("Kernel", *(f"Passes: {c}" for c in CHECKS), *(f"Catches: {c}" for c in CHECKS))
    for subject in (*liger_subjects(), *other_subjects()):
        if any(name in subject.name for name in names):
            counts = score(subject, "-v" in arguments, notes)
            total.update(counts)
            row([subject.name, *cells(counts)])
    row(["All", *cells(total)])
    for subject in filter(lambda each: any(name in each.name for name in names), liger_faults()):
        (dtype,) = subject.dtypes
        passes = dict(zip(CHECKS[1:], theirs(subject, subject.kernel, dtype), strict=True))
        notes.append(f"{subject.name} (passes {passes}): {ours(subject, subject.kernel, dtype)}")
    print("", *notes, sep="\n\n")


if __name__ == "__main__":
    main(sys.argv[1:])
