"""Puts the findings on two models into a `ModelReport`."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensormatch.check.entries import side_of
from tensormatch.check.options import Options
from tensormatch.check.reporting import severity
from tensormatch.core.errors import Error, WeakCheckWarning
from tensormatch.core.words import abridged, counted
from tensormatch.models.matching.blame import Fault
from tensormatch.models.matching.findings import Findings
from tensormatch.models.matching.judging import Judge
from tensormatch.models.matching.sites import Site
from tensormatch.models.traces.keys import Key
from tensormatch.report.entry import Entry, Side
from tensormatch.report.layers import TOP_LEVEL, Layer, ModelReport, in_words, module_in_words
from tensormatch.report.words import number, times

_SHOWN = "output", "result", "state", "input gradient", "weight gradient"
"""The sites that are layers in the report even if they pass."""
_LISTED = "output", "result", "weight gradient"
"""The sites that the report lists if the port has no counterpart of them."""
_SUBJECTS = {
    "input": "what it passes to {module}",
    "output": "the output of {module}",
    "state": "what it leaves in {part}",
    "input gradient": "the gradient of the input of {module}",
    "output gradient": "the gradient that it passes to {module}",
    "weight gradient": "the gradient of {module}'s {part}",
}


def report_on(findings: Findings, judge: Judge) -> ModelReport:
    _require_sense(findings, judge)
    report = ModelReport([], not_compared=findings.port.opaque | findings.opaque)
    report.msg, report.replayed = judge.options.msg, findings.replayed
    report.precision, report.tolerance_given = findings.precision.dtype.name, not judge.is_automatic
    _add_faults(report, findings.faults)
    blamed = {fault.site.place: fault.site for fault in findings.faults}
    others = []
    for site in findings.sites:
        if entry := _entry(blamed.get(site.place, site)):
            nonfinite, path = bool(entry.nonfinite_mismatched), site.owner
            report.layers.append(Layer(path, entry.path, entry.rel_l2, nonfinite, not entry.ok))
            if site.place not in blamed:
                others.append(entry)
    others += _unpaired(findings, judge)
    report.entries += sorted(others, key=severity, reverse=True)
    report.noise = _noise(report.layers, findings.replayed)
    report.notes += [*_seen_through(findings.sites), *findings.notes, *_advice(report, findings)]
    if weakness := _weakness(findings.sites, judge):
        report.notes.append(weakness)
        if report.ok:
            warnings.warn(weakness, WeakCheckWarning, stacklevel=3)
    return report


def _require_sense(findings: Findings, judge: Judge) -> None:
    options = judge.options
    keys = [site.place.key for site in findings.sites if site.place.kind in ("output", "result")]
    if not any(map(judge.selects, keys)):
        raise Error("include and exclude leave nothing to compare")
    names = [name for key in keys for name in key.spellings]
    for glob in filter(None, [options.include, *(glob for _, glob, _ in options.overrides or ())]):
        if (idle := glob.idle(names)) is not None:
            raise Error(f"the pattern {idle!r} matches no layer of expected")
    if options.mask is not None and not judge.masked:
        raise Error("no output starts with the axes of the mask")
    if not any(site.verdict and site.place.kind != "input" for site in findings.sites):
        raise Error(
            "no value of actual resembles any that expected computes; are the inputs equal?"
        )


def _add_faults(report: ModelReport, faults: Sequence[Fault]) -> None:
    verdicts = [fault.site.verdict for fault in faults if fault.site.verdict]
    if failures := [verdict.explanation for verdict in verdicts if verdict.explanation]:
        from tensormatch.explain.failures import explain_all  # It takes long to load.

        explain_all(failures, {})
    report.entries += [verdict.entry for verdict in verdicts]
    report.faulty = [fault.module or TOP_LEVEL for fault in faults]
    report.reasons = [_reason(fault) for fault in faults]
    if faults:
        report.first_divergence, report.reason = report.faulty[0], report.reasons[0]


def _reason(fault: Fault) -> str:
    site, parts = fault.site, []
    if fault.lost and fault.lost is not site.echo_of:
        parts.append(f"the port has nothing like {_subject(fault.lost, fault.module)}")
    shown = site.echo_of if site.echo_of and site.echo_of is fault.lost else site
    parts.append(f"{_subject(shown, fault.module)} {_objection(site)}")
    if site.step and site.place.key.module:
        parts[-1] += f", at step {site.step}"
    value = site.match and site.match.value
    is_a_graphs_result = site.place.kind == "result" and value and value.slot is None
    if value and value.origin and (is_a_graphs_result or not site.firm):
        parts.append(f"the port computes it at {value.origin}")
    if unseen := [each.place.key.module for each in fault.gap if each.has_weights]:
        names = abridged(unseen, 3)
        parts.append(f"the fault may lie in {names}, whose output the port does not show")
    return "; ".join(filter(None, [*parts, fault.remark]))


def _subject(site: Site, blamed: str) -> str:
    module, _, part = site.place.key
    if site.place.kind == "result":
        return in_words(str(site.place)) if part or not blamed else "the model's output"
    if site.place.kind == "input" and not module:
        return "the model's input"
    text = _SUBJECTS[site.place.kind].format(module=module_in_words(module), part=part)
    if site.owner != blamed:
        return text.replace(" it ", f" {module_in_words(site.owner)} ", 1)
    return "its output" if site.place.kind == "output" else text


def _objection(site: Site) -> str:
    assert site.verdict is not None
    entry, excess = site.verdict.entry, site.verdict.excess
    if entry.nonfinite_mismatched:
        return f"has {counted(entry.nonfinite_mismatched, 'value')} NaN or wrongly infinite"
    if entry.margin is not None and not entry.margin.passed:
        error = "" if entry.rel_l2 is None else f" (relative L2 error {number(entry.rel_l2)})"
        return f"has {times(excess)} the error that rounding explains{error}"
    if entry.differences:
        return f"differs: {'; '.join(entry.differences.values())}"
    return "has other integers" if _has_integers(entry) else "misses the given tolerance"


def _has_integers(entry: Entry) -> bool:
    return entry.expected is not None and "float" not in entry.expected.dtype


def _entry(site: Site) -> Entry | None:
    """A module that only hands on a value that was compared adds no error of its own."""
    if site.failed or (site.verdict and site.place.kind in _SHOWN):
        return site.verdict and site.verdict.entry
    if site.verdict and site.place.kind == "input" and site.place.key.module:
        # What a parent computes between two children, as attention does, is its own error.
        return site.verdict.entry if site.verdict.entry.max_abs and site.sources else None
    earlier = site.echo_of and site.echo_of.verdict
    if not (earlier and site.handed_on and site.place.kind in _SHOWN):
        return None
    side = earlier.entry.expected
    entry = Entry(str(site.place), agreement="identical", actual=side, expected=side)
    return replace(entry, count=site.size, max_abs=0.0, rel_l2=0.0)


def _unpaired(findings: Findings, judge: Judge) -> Iterator[Entry]:
    """Ports may fuse and drop inner modules, and side outputs too. The first output must stay."""
    options: Options = judge.options
    sites = [site for site in findings.sites if judge.selects(site.place.key)]
    results = [site for site in sites if site.place.kind == "result"]
    optional = findings.port.outputs is None or (
        options.ignore_missing and any(site.match for site in results)
    )
    lost = {fault.lost for fault in findings.faults}
    for site in sites:
        is_frozen = site.place.kind == "weight gradient" and not site.variable
        is_listed = site.place.kind in _LISTED and not (is_frozen or site.is_last_token)
        if is_listed and not (site in lost or _entry(site)):
            needed = not optional and [site] == results[:1]
            side = Side("tensor", site.shape)
            yield Entry(str(site.place), "missing", ignored=not needed, expected=side)
    taken = {site.match.value for site in sites if site.match}
    calls = [] if findings.port.inferred else findings.port.finished
    slots = {Key(c.module, c.number, p): s for c in calls if c.module for p, s in c.outputs.items()}
    paired = {site.slot for site in results}
    for part, slot in (findings.port.outputs or {}).items():
        if slot not in paired:
            slots[Key("", 1, part)] = slot
    for key, slot in slots.items():
        if judge.selects(key) and (slot.value not in taken or not key.module):
            yield Entry(str(key), "unexpected", ignored=True, actual=side_of(slot.value.view))


def _noise(layers: Sequence[Layer], replayed: bool) -> float:
    noise = 0.0
    for layer in layers:
        if not layer.diverges:
            noise = max(noise, layer.rel_l2 or 0.0)
        elif not replayed:
            break
    return noise


def _seen_through(sites: Sequence[Site]) -> Iterator[str]:
    counts: Counter[str] = Counter()
    examples: dict[str, Site] = {}
    for site in sites:
        if site.match and site.match.layout and (site.moved or not site.follows):
            words = site.match.layout.in_words(site.match.value.view.shape, site.shape)
            for each in filter(None, [words, "returned in another order" if site.moved else None]):
                counts[each] += 1
                examples.setdefault(each, site)
    for words, count in counts.items():
        place = in_words(str(examples[words].place))
        yield f"undone in {counted(count, 'value')}: {words}, first at {place}"


def _advice(report: ModelReport, findings: Findings) -> Iterator[str]:
    sides = ((entry, entry.actual, entry.expected) for entry in report.entries)
    types = {
        entry.path: (a.dtype, e.dtype) for entry, a, e in sides if a and e and a.dtype != e.dtype
    }
    if mixed := [layer.key for layer in report.layers if layer.key in types]:
        (own, expected), place = types[mixed[0]], in_words(mixed[0])
        outputs = counted(len(mixed), "output")
        yield f"types differ in {outputs}, first at {place}: {own}, expected {expected}"
    if findings.flips:
        choices = counted(findings.flips, "choice")
        yield f"the reference followed the port in {choices} of a token or expert at a near tie"
    if not report.ok and not report.faulty:
        yield "if an output is left out on purpose, name it in exclude"
    if report.faulty and not findings.replayed:
        has_layers = any(layer.path for layer in report.layers)
        why = "later layers inherit this error" if has_layers else "only the outputs were compared"
        yield f"{why}; to name every fault, give expected as a PyTorch module"
        if findings.precision.is_half and _has_integers(report.entries[0]):
            yield "rounding may have flipped a close choice of expert, which only a module can tell"
    if report.ok and report.noise and findings.precision.is_half and findings.unchecked:
        yield (
            f"{report.precision} noise of {number(report.noise)} can hide a fault, and was not "
            f"rechecked in float32: {findings.unchecked}"
        )
    if report.ok and findings.precision.quantized:
        bits = findings.precision.quantized.bits
        yield f"the port was allowed the noise of {bits}-bit quantization, which can hide a fault"


def _weakness(sites: Sequence[Site], judge: Judge) -> str | None:
    """A pattern can take in far more than was meant, since it covers all the paths below it."""
    results = [site for site in sites if site.place.kind == "result" and site.verdict]
    if results and not any(site.size for site in results):
        return "the outputs are empty, so none of their values were compared"
    options = judge.options
    keys = {s.place.key.module: s.place.key for s in sites if s.place.kind == "output"}
    if options.exclude is None:
        return None
    excluded = sum(any(map(options.exclude, key.spellings)) for key in keys.values())
    if 2 * excluded > len(keys):
        return f"exclude leaves out {excluded:,} of the reference's {counted(len(keys), 'module')}"
    return None
