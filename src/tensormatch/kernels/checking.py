"""`check_kernel`: is my kernel right? It runs the cases, and investigates a failure."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from tensormatch.check.assertions import warn_of, watchers
from tensormatch.check.options import Keywords, parse
from tensormatch.check.signatures import takes_options
from tensormatch.core.progress import progress_bar
from tensormatch.kernels import reporting
from tensormatch.kernels.clues import investigate
from tensormatch.kernels.outputs import GRADIENT
from tensormatch.kernels.runners import runner_for
from tensormatch.kernels.sharing import blind_spot
from tensormatch.kernels.shrinking import smallest
from tensormatch.kernels.specification import specify
from tensormatch.kernels.surveying import Survey, failing_without_gradients, survey
from tensormatch.kernels.trials import MOST_RUNS, Evidence, Harness
from tensormatch.report.kernels import KernelReport
from tensormatch.report.mismatch import MismatchError

__tracebackhide__ = True  # pytest leaves this module's frames out of its tracebacks.


@takes_options(without=["baseline", "map"])
def check_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Mapping[str, Any],
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    *,
    dtype: Any = "float32",
    backend: str = "torch",
    device: Any = None,
    grad: bool = False,
    mutates: str | Iterable[str] = (),
    seed: int = 0,
    **options: Unpack[Keywords],
) -> KernelReport:
    """Assert that a kernel computes what a reference does, with no inputs or tolerance to choose.

    The kernel is judged on up to 60 cases that vary its sizes, values and strides, in guarded
    memory. Its error against the reference in float64 may be a few times what rounding explains,
    unless an option gives another criterion. After a failure, experiments look for clues.

    A kernel may refuse a varied case by raising `AssertionError`, `ValueError` or
    `NotImplementedError`. The report lists that, and the check goes on.

    Args:
        kernel: The function or module under test. It may return a tensor or a container of them.
        reference: A plain, trusted function or module with the same inputs and outputs.
        inputs: The positional arguments of both, by label. A string names the axes of a random
            float tensor, such as ``"H*G S D"``. A callable builds an input from the sizes,
            ``dtype`` and ``device`` that it names as parameters, with the global generators
            seeded. Anything else is used as given.
        sizes: For each name, a typical size, which is varied; or a list of the only sizes allowed,
            the typical one first.
        dtype: The type of the random tensors and of a module's weights, or a list of types.
        backend: ``"torch"``, ``"numpy"`` or ``"jax"``.
        device: Where to put the inputs, in the backend's own spelling.
        grad: Whether to also compare the gradients of the random tensors, of other inputs that
            require grad, and of a module's parameters. Their paths are ``grad.`` and the label or
            the parameter's name.
        mutates: The labels of the inputs that the kernel may overwrite, as the reference does.
            They are compared as outputs. Any other change to an input fails.
        seed: Decides every random value. The same seed gives the same report.

    Returns:
        A `Report` that also has ``cases``, ``runs`` and ``margin``.

    Raises:
        MismatchError: The kernel is wrong, or raised an exception. Its ``report`` also has
            ``clues``, the ``smallest`` failing case, and the arguments that ``repeat`` it.
        Error: An argument is wrong, or the reference fails.

    >>> import numpy as np, tensormatch as tm
    >>> def row_sums(x):
    ...     return x[:, : x.shape[1] // 8 * 8].sum(1)
    >>> try:
    ...     tm.check_kernel(
    ...         row_sums, lambda x: x.sum(1), {"x": "R N"}, {"R": 4, "N": 64}, backend="numpy"
    ...     )
    ... except tm.MismatchError as error:
    ...     print(error.report.clues[0].text)
    right only when N is a multiple of 8: is the last, partial tile mishandled?
    """
    specification = specify(
        kernel,
        reference,
        inputs,
        sizes,
        dtype=dtype,
        grad=grad,
        mutates=mutates,
        seed=seed,
        options=parse(options),
    )
    harness = Harness(specification, runner_for(backend, device, specification))
    with progress_bar("checking the kernel") as bar:
        advance = bar or (lambda done, total: None)
        found = survey(harness, advance)
        passed = not found.telling.trial.failed
        if grad and passed and (inference := failing_without_gradients(harness)):
            harness, found = inference, survey(inference, advance)
        report = reporting.report_of(harness.specification, found)
        if grad and not harness.specification.grad:
            report.notes.append("this is with grad=False; the kernel is right with gradients")
        if not report.ok:
            harness.on_run = lambda runs: advance(runs, MOST_RUNS)
            _investigate(harness, found, report)
    report.runs = harness.runs
    if report.ok:
        # A gradient may rightly vanish, as that of a bias before a norm does.
        outputs = (entry for entry in report.entries if not entry.path.startswith(GRADIENT))
        weak = [(entry.path, entry.weak) for entry in outputs if entry.weak]
        reasons = blind_spot(harness, found.unshared), found.blind_spot, harness.caution
        weak += [("", reason) for reason in reasons if reason]
        if weak:
            warn_of(weak)
        return report
    if not harness.broken and (comparison := reporting.comparison_of(found.telling)) is not None:
        for watcher in watchers:
            watcher(report, comparison)
    crashes = (trial.error for trial in found.trials if trial.failed)
    raise MismatchError(report) from next(filter(None, crashes), None)


def _investigate(harness: Harness, found: Survey, report: KernelReport) -> None:
    """Add the clues and the smallest failing case to the report."""
    shown = found.telling
    try:
        if len(found.trials) > 1 and not harness.broken:  # A refused typical case is the only one.
            with np.errstate(all="ignore"):
                clues = investigate(harness, found.trials, found.telling)
            reporting.add_clues(report, clues)
            if not any(clue.kind == "flaky" for clue in clues):
                shown = smallest(harness, found.telling)
    except Exception:
        if not harness.broken:  # Otherwise an experiment broke it, and no tensor can be read.
            raise
    shown = Evidence(harness.broken) if harness.broken else shown
    reporting.add_smallest(report, harness.specification, shown)
