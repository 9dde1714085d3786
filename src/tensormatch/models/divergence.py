"""Goes through two recordings in the order of running, and writes down what it finds."""

import math
from dataclasses import replace

from tensormatch.check.assertions import full_report
from tensormatch.check.entries import side_of
from tensormatch.check.options import Options
from tensormatch.check.reporting import severity
from tensormatch.core.errors import Error
from tensormatch.models.keys import INPUT, Key, lineage
from tensormatch.models.measuring import Measure, Meter
from tensormatch.models.noise import Noise
from tensormatch.models.pairing import Output, Paired, Run, pair_up, spellings
from tensormatch.report.layers import Layer, ModelReport
from tensormatch.report.model import Entry, Status
from tensormatch.report.words import counted, number


def report_on(actual: Run, expected: Run, options: Options) -> ModelReport:
    meter = Meter(options)
    pairs = pair_up(actual, expected, meter.distance)
    _require_pairs(actual, expected, pairs, options)
    report = ModelReport([], not_compared=actual.opaque | expected.opaque, msg=options.msg)
    noise = Noise()
    culprits: list[Entry] = []
    for pair in pairs:
        measure = meter.measure(pair)
        noise.meet(measure.case.types)
        objection = noise.objection(measure)
        if objection is None:
            if not culprits:
                noise.admit(measure)
            report.entries.append(_entry(pair, measure, None))
        elif culprits:
            report.entries.append(_entry(pair, measure, objection))
        else:
            culprits.append(_explained(pair, measure, noise))
            module = _path(pair, expected)
            report.first_divergence, report.reason = module, objection
            if callee := _wrongly_called(pair, actual, expected, meter, noise):
                report.first_divergence = next(
                    path for path in reversed(lineage(callee)[:-1]) if path in expected.paths
                )
                report.reason = (
                    f"what it passes to {callee} is already wrong; at {module}, {objection}"
                )
        report.layers.append(_layer(pair, _path(pair, expected), measure, objection is not None))
    if options.mask is not None and not meter.masked:
        raise Error("no output starts with the axes of the mask")

    report.noise, report.precision = noise.level, noise.band.name
    unpaired = _unpaired("missing", expected, actual, pairs, options)
    unpaired += _unpaired("unexpected", actual, expected, pairs, options)
    report.entries = culprits + sorted(report.entries + unpaired, key=severity, reverse=True)
    report.notes += _advice(report, actual, expected, pairs)
    return report


def _require_pairs(actual: Run, expected: Run, pairs: list[Paired], options: Options) -> None:
    keys = [output.key for output in actual.outputs + expected.outputs]
    if not keys:
        raise Error("include and exclude leave nothing to compare")
    for glob, matches, _ in options.overrides or ():
        if not any(matches(name) for key in keys for name in spellings(key)):
            raise Error(f"the override for {glob!r} matches no layer")
    if not pairs or (any(k.module for k in keys) and not any(p.expected.key.module for p in pairs)):
        mine, theirs = ([*filter(None, run.modules)][:3] for run in (actual, expected))
        raise Error(
            f"no layer is in both models: actual has {mine or 'none'} and expected "
            f"{theirs or 'none'}; pair them with rename_keys, or use compare for the outputs alone"
        )


def _path(pair: Paired, expected: Run) -> str:
    """Where two modules were fused, the one whose name the graph has kept."""
    return (pair.expected if expected.inferred else pair.actual).key.module


def _wrongly_called(
    pair: Paired, actual: Run, expected: Run, meter: Meter, noise: Noise
) -> str | None:
    """The outermost of the running modules whose input had diverged before it began."""
    for module in lineage(_path(pair, expected))[1:]:
        sides = _input(actual, module, pair.actual), _input(expected, module, pair.expected)
        if sides[0] and sides[1] and sides[0].view.shape == sides[1].view.shape:
            measure = meter.measure(Paired(sides[0], sides[1]))
            trial = replace(noise)
            trial.meet(measure.case.types)
            # A module that was excluded, or given a looser tolerance, may be where this came from.
            if not measure.explicit and trial.objection(measure):
                return module
    return None


def _input(run: Run, module: str, during: Output) -> Output | None:
    """The input of the call of ``module`` that was running when an output was made."""
    calls = (o.key.call for o in run.modules.get(module, ()) if o.position >= during.position)
    return run.inputs.get(Key(module, next(calls, 0), INPUT))


def _layer(pair: Paired, path: str, measure: Measure, diverges: bool) -> Layer:
    tally = measure.tally
    rel_l2 = measure.rel_l2 if measure.rel_l2 < math.inf else None
    nonfinite = bool(tally and tally.nonfinite_mismatched)
    return Layer(path, str(pair.expected.key), rel_l2, nonfinite, diverges)


def _entry(pair: Paired, measure: Measure, objection: str | None) -> Entry:
    case, tally = measure
    entry = Entry(str(pair.expected.key), actual=side_of(case.actual))
    entry.expected = side_of(case.expected)
    for problem, difference in case.differences.items():
        entry.fail(problem, difference)
    if objection is not None and not case.differences:
        entry.fail("values", objection)
    if tally is not None:
        entry.count, entry.nan_matched = tally.count, tally.nan_matched
        entry.mismatched = entry.nonfinite_mismatched = tally.nonfinite_mismatched
        entry.max_abs, entry.cosine = tally.max_abs, tally.cosine
        entry.rel_l2 = measure.rel_l2 if measure.rel_l2 < math.inf else None
    if objection is None:
        entry.agreement = "close" if entry.max_abs else "identical"
    return entry


def _explained(pair: Paired, measure: Measure, noise: Noise) -> Entry:
    """With where and why, under a tolerance that the noise meets and the fault misses."""
    case, tally = measure
    options = case.options._replace(include=None, exclude=None, rename_keys=None)
    if not measure.explicit and tally and tally.count and all(t.grid for t in case.types):
        # Under half the error, so that by the triangle inequality some value has to miss it.
        rtol = math.sqrt(noise.limit * min(tally.rel_l2, 1)) / 2.5
        atol = rtol * tally.expected_norm / math.sqrt(tally.count)
        if tally.nonfinite_mismatched:
            rtol, atol = noise.limit, noise.limit * tally.peak
        options = options._replace(rtol=float(f"{rtol:.2g}"), atol=float(f"{atol:.2g}"))
    [entry] = full_report(case.actual, case.expected, options).entries
    entry.path = str(pair.expected.key)
    if not measure.explicit:
        entry.passes_with = None  # It would speak for this layer alone.
    return entry


def _unpaired(
    status: Status, run: Run, other: Run, pairs: list[Paired], options: Options
) -> list[Entry]:
    """Ports fuse and drop inner modules freely, but a final output has to be there."""
    side = "expected" if status == "missing" else "actual"
    taken = {getattr(pair, side).key for pair in pairs}
    finals = run.modules.get("", [])
    # An export lists the outputs that its author wanted, and may leave out all but the first.
    needed = {o.key for o in (finals[:1] if other.inferred and not run.inferred else finals)}
    if getattr(options, f"ignore_{status}") and not taken.isdisjoint(o.key for o in finals):
        needed.clear()
    entries = []
    for key, view, _ in run.outputs:
        if key not in taken:
            entries.append(Entry(str(key), status, ignored=key not in needed))
            setattr(entries[-1], side, side_of(view))
    return entries


def _advice(report: ModelReport, actual: Run, expected: Run, pairs: list[Paired]) -> list[str]:
    notes = []
    if fused := [p for p in pairs if p.actual.key.module != p.expected.key.module]:
        names = sorted(fused[0], key=lambda output: output.key.module != _path(fused[0], expected))
        notes.append(
            f"fused by the export: {counted(len(fused), 'layer')}, "
            f"such as {names[1].key} into {names[0].key}"
        )
    finals = [layer for layer in report.layers if not layer.path]
    if report.first_divergence and finals and not any(layer.diverges for layer in finals):
        notes.append("the final output is within noise; if the difference is meant, exclude it")
    if report.first_divergence and not (actual.inputs and expected.inputs):
        notes.append("the fault may also lie in the code just before it: record with layer_inputs")
    if report.first_divergence is None and report.precision.endswith("16") and report.noise:
        notes.append(
            f"{report.precision} noise of {number(report.noise)} can hide a fault; "
            'compare_models(..., recheck="float32") looks beneath it'
        )
    return notes
