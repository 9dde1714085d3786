"""Goes through two recordings in the order of running, and writes down what it finds."""

import math
from collections.abc import Iterator

from tensormatch.check.assertions import full_report
from tensormatch.check.entries import side_of
from tensormatch.check.options import Options
from tensormatch.check.reporting import severity
from tensormatch.core.errors import Error
from tensormatch.core.plurals import counted
from tensormatch.models.blame import blame
from tensormatch.models.measuring import Measure, Meter
from tensormatch.models.noise import Noise
from tensormatch.models.pairing import Paired, Pairing, Side, pair_up
from tensormatch.models.transformers import is_side_output
from tensormatch.report.entry import Entry, Status
from tensormatch.report.layers import TOP_LEVEL, Layer, ModelReport, in_words
from tensormatch.tensor.tensor_map import TensorMap


def report_on(actual: TensorMap, expected: TensorMap, options: Options) -> ModelReport:
    meter = Meter(options)
    pairing = pair_up(actual, expected, options, meter.distance)
    measures = [(pair, meter.measure(pair)) for pair in pairing.pairs]
    if options.mask is not None and not meter.masked:
        raise Error("no output starts with the axes of the mask")
    finals = [measure for pair, measure in measures if not pair.expected.key.module]
    noise = Noise.before([measure for _, measure in measures], finals)

    opaque = pairing.actual.opaque | pairing.expected.opaque
    report = ModelReport([], not_compared=opaque, msg=options.msg)
    culprit: list[Entry] = []
    others = _unpaired(pairing, "actual", options) + _unpaired(pairing, "expected", options)
    for pair, measure in measures:
        noise.meet(measure)
        objection = noise.objection(measure)
        # What the noise says of a layer is true only of the first that diverges.
        entry = _entry(pair, measure, objection and "follows the first divergence")
        nonfinite = bool(entry.nonfinite_mismatched)
        report.layers.append(
            Layer(pairing.path(pair), entry.path, entry.rel_l2, nonfinite, not entry.ok)
        )
        if objection is not None and not culprit:
            culprit = [_explained(pair, measure, noise)]
            path, report.reason = blame(pair, objection, pairing, meter, noise)
            report.first_divergence = path or TOP_LEVEL
            continue
        if not culprit:
            noise.admit(measure)
        others.append(entry)
    report.entries = culprit + sorted(others, key=severity, reverse=True)
    report.noise, report.precision = noise.level, noise.band.name
    report.tolerance_given = any(measure.explicit for _, measure in measures)
    report.notes += _advice(report, pairing, measures)
    return report


def _entry(pair: Paired, measure: Measure, objection: str | None) -> Entry:
    case, tally = measure.case, measure.tally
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
    case, tally = measure.case, measure.tally
    options = case.options._replace(include=None, exclude=None, rename_keys=None)
    if not measure.explicit and tally and tally.count and measure.floats:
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


def _unpaired(pairing: Pairing, side: Side, options: Options) -> list[Entry]:
    """Ports fuse and drop inner modules freely, but a final output has to be there."""
    status: Status = "missing" if side == "expected" else "unexpected"
    run, lone = getattr(pairing, side), pairing.unpaired(side)
    finals = [output.key for output in run.modules.get("", [])]
    needed = finals
    if getattr(options, f"ignore_{status}") and not all(key in lone for key in finals):
        needed = []
    elif pairing.inferred and not run.inferred:
        needed = finals[:1] + [key for key in finals if not is_side_output(key)]
    entries = [Entry(str(key), status, ignored=key not in needed) for key in lone]
    for entry, output in zip(entries, lone.values(), strict=True):
        setattr(entry, side, side_of(output.view))
    return entries


def _advice(
    report: ModelReport, pairing: Pairing, measures: list[tuple[Paired, Measure]]
) -> Iterator[str]:
    if fused := [p for p in pairing.pairs if p.actual.key.module != p.expected.key.module]:
        kept = pairing.path(fused[0])
        [lost] = {output.key.module for output in fused[0]} - {kept}
        yield f"fused by the export: {counted(len(fused), 'layer')}, such as {lost} into {kept}"
    if mixed := [(p, m.case.types) for p, m in measures if len(set(m.case.types)) > 1]:
        pair, (of_actual, of_expected) = mixed[0]
        count, place = counted(len(mixed), "output"), in_words(str(pair.expected.key))
        yield f"types differ in {count}, first at {place}: {of_actual}, expected {of_expected}"
    if not report.ok and report.first_divergence is None:
        yield "if an output is left out on purpose, name it in exclude"
    finals = [layer for layer in report.layers if not layer.path]
    inner = report.first_divergence not in (None, TOP_LEVEL)
    if inner and finals and not any(layer.diverges for layer in finals):
        yield "the final output does not diverge; if the difference is meant, exclude that layer"
    own = next((layer.path for layer in report.layers if layer.diverges), None)
    whole = pairing.actual.inputs and pairing.expected.inputs
    if inner and own == report.first_divergence and not whole:
        yield "its input may be wrong where it was not sampled: record with layer_inputs=True"
