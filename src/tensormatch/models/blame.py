"""From the first output that diverges to the module whose code is at fault.

The two differ when a parent computes between its children: a wrong attention scale first shows in
the projection that follows it.
"""

import math
from dataclasses import replace
from itertools import takewhile

from tensormatch.models.keys import INPUT, Key, lineage
from tensormatch.models.measuring import Meter
from tensormatch.models.noise import JUMP, Noise
from tensormatch.models.pairing import SIDES, Paired, Pairing
from tensormatch.models.runs import Output, Run


def blame(
    pair: Paired, objection: str, pairing: Pairing, meter: Meter, noise: Noise
) -> tuple[str, str]:
    """The module's path, and the reason."""
    module = pairing.path(pair)
    suspects = _unpaired_before(pair, pairing)
    doubt = f"; just before it, {suspects[0]} ran without a partner" if suspects else ""
    # A graph's node that absorbed the module before it has that module's input, not its own.
    for callee in [] if suspects and pairing.inferred else lineage(module)[1:]:
        if _input_diverges(callee, pair, pairing, meter, noise):
            callers = [path for path in lineage(callee)[:-1] if path in pairing.expected.paths]
            reason = f"what it passes to {callee} is already wrong; at {module}, {objection}"
            return callers[-1], reason + doubt
    return module, objection + doubt


def _unpaired_before(pair: Paired, pairing: Pairing) -> list[Key]:
    """Each side's previous output, if it was not compared, and not just handed on."""
    found = []
    for side in SIDES:
        outputs, own = getattr(pairing, side).outputs, getattr(pair, side)
        *earlier, last = [None] + [o for o in outputs if o.position < own.position]
        if last and last.key.module != own.key.module and last.key in pairing.unpaired(side):
            handed_on = earlier[-1] and earlier[-1].view is last.view
            found += [] if handed_on or last.key.part else [last.key]
    return found


def _input_diverges(
    module: str, pair: Paired, pairing: Pairing, meter: Meter, noise: Noise
) -> bool:
    keys = (
        _input(pairing.actual, module, pair.actual),
        _input(pairing.expected, module, pair.expected),
    )
    of_actual, of_expected = (
        pairing.actual.inputs.get(keys[0]),
        pairing.expected.inputs.get(keys[1]),
    )
    if of_actual is None or of_expected is None:
        return _sample_diverges(keys, pairing, meter, noise)
    if of_actual.view.shape != of_expected.view.shape:
        return False
    measure = meter.measure(Paired(of_actual, of_expected))
    trial = replace(noise)
    trial.meet(measure)
    return trial.objection(measure) is not None


def _sample_diverges(keys: tuple[Key, Key], pairing: Pairing, meter: Meter, noise: Noise) -> bool:
    """A sample misses the few large values that may set the noise, so earlier samples count too."""

    def error(actual: Key, expected: Key) -> float:
        of_actual, of_expected = pairing.actual.sample(actual), pairing.expected.sample(expected)
        if of_actual is None or of_expected is None or of_actual.shape != of_expected.shape:
            return 0.0
        return of_actual.error_against(of_expected, meter.rows(expected, of_expected.shape))

    calls = pairing.expected.samples or pairing.expected.inputs
    before = (error(key, key) for key in takewhile(keys[1].__ne__, calls))
    return error(*keys) > max(noise.limit, JUMP * max(filter(math.isfinite, before), default=0))


def _input(run: Run, module: str, during: Output) -> Key:
    """For the input of the call of ``module`` that was running when an output was made."""
    calls = (o.key.call for o in run.modules.get(module, ()) if o.position >= during.position)
    return Key(module, next(calls, 0), INPUT)
