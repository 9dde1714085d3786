"""`Reference`: runs the trusted function in float64, in the case's type, and on nudged inputs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.kernels.cases import Case
from tensormatch.kernels.fills import Fills
from tensormatch.kernels.inputs import Inputs, Source, raised
from tensormatch.kernels.runners.runner import Arrays, Outputs, Runner, widened_type
from tensormatch.kernels.running.generators import forked_generators
from tensormatch.kernels.specification import Specification

FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]


class Truth(NamedTuple):
    """What the reference gives for one case."""

    exact: Outputs
    """In float64."""
    baseline: Outputs
    """In the case's type. It has the types that the kernel must return, and honest errors."""
    is_random: bool
    """Whether the reference drew from a global generator, or was seen to draw from its own."""


class Reference:
    def __init__(self, specification: Specification, runner: Runner, source: Source) -> None:
        self._specification, self._runner, self._source = specification, runner, source
        self._fills = Fills()

    def truth(self, case: Case, inputs: Inputs) -> Truth:
        """Raises `Error` if the reference fails."""
        baseline, drew = self._run(case, inputs, inputs.arrays, None)
        exact = self.exact(case, inputs)
        if self._runner.draws(case.dtype, lambda: self._run(case, inputs, inputs.arrays, None)):
            exact, drew = self.exact(case, inputs), True
        exact = self._fills.restored(exact, (case.dtype, FLOAT64), baseline)
        return Truth(exact, baseline, drew)

    def exact(self, case: Case, inputs: Inputs) -> Outputs:
        return self._run(case, inputs, inputs.arrays, FLOAT64)[0]

    def single(self, case: Case, inputs: Inputs) -> Outputs:
        return self._run(case, inputs, inputs.arrays, FLOAT32)[0]

    def nudged(self, case: Case, inputs: Inputs, amount: float, draw: int) -> Outputs:
        """The exact results for inputs that are off by a share of up to ``amount``."""
        arrays = self._source.nudged(inputs, amount, draw, FLOAT64)
        return self._run(case, inputs, arrays, FLOAT64)[0]

    def favoring(
        self, case: Case, inputs: Inputs, indices: np.ndarray, amount: float
    ) -> Iterator[list[Outputs]]:
        """Pairs of exact results for inputs that are nudged toward choosing ``indices``."""
        for pair in self._source.favoring(inputs, indices, amount):
            yield [self._run(case, inputs, arrays, FLOAT64)[0] for arrays in pair]

    def rounded(self, case: Case, inputs: Inputs, amount: float, draw: int) -> Outputs:
        """Like `nudged`, and what the backward pass reads of the forward one is off by as much."""
        arrays = self._source.nudged(inputs, amount, draw, FLOAT64)
        return self._run(case, inputs, arrays, FLOAT64, saved_error=amount / 2)[0]

    def narrow_and_single(
        self, case: Case, inputs: Inputs, amount: float, draw: int
    ) -> tuple[Outputs, Outputs]:
        """The results for the same nudged inputs, computed in the case's type and in float32."""
        runner = self._runner
        arrays = {
            path: runner.cast(array, runner.dtype_of(inputs.arrays[path]))
            for path, array in self._source.nudged(inputs, amount, draw, FLOAT64).items()
        }
        narrow, single = (self._run(case, inputs, arrays, wide)[0] for wide in (None, FLOAT32))
        return narrow, self._fills.restored(single, (case.dtype, FLOAT32), narrow)

    def _run(
        self, case: Case, inputs: Inputs, arrays: Arrays, wide: DType | None, saved_error: float = 0
    ) -> tuple[Outputs, bool]:
        runner, source = self._runner, self._source
        copies = {
            path: runner.cast(array, widened_type(runner.dtype_of(array), wide))
            for path, array in arrays.items()
        }
        call = source.call(case, inputs, copies, of_kernel=False, wide=wide)
        call = call._replace(saved_error=saved_error)
        try:
            with (
                forked_generators(runner.device, source.run_seed(case)) as drew,
                np.errstate(all="ignore"),
            ):
                outputs, is_random = runner.call(self._specification.reference, call), drew()
        except Exception as error:
            raise Error(self._failure(case, wide, error)) from error
        return self._fills.restored(outputs, (case.dtype, wide)) if wide else outputs, is_random

    def _failure(self, case: Case, wide: DType | None, error: Exception) -> str:
        how = "" if wide is None else f" when run in {wide}"
        text = f"the reference fails{how} at {case}: {raised(error)}"
        typical, listed = self._specification.typical, self._specification.listed
        varied = case.resized_axes(typical)
        if varied and varied[0] not in listed:
            name = varied[0]
            text += f"; to allow only some sizes, list them, as in {name!r}: [{typical[name]}, ...]"
        return text
