"""A report as text: one screen, worst first."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from tensormatch.core.plurals import counted
from tensormatch.report.details import details, gist, headline, subject
from tensormatch.report.model import Entry, Report
from tensormatch.report.words import printable

_DETAILED = 2
"""This many failures all get their details; of more, only the worst does."""
_LISTED = 24
"""Lines for the list of failures. Past that, like failures share a line."""


def render(report: Report, *, everything: bool = False, blocks: bool = False) -> str:
    """``everything`` gives each failure in full; ``blocks`` draws maps with block characters."""
    from tensormatch.report.layers import ModelReport, render_layers  # It builds on this module.

    if isinstance(report, ModelReport):
        return render_layers(report, everything=everything, blocks=blocks)
    failures = [entry for entry in report.entries if not entry.ok]
    lines = [verdict(report)]
    if len(failures) == 1 or everything:
        detailed = failures
    else:
        lines += _listed(failures)
        differing = [entry for entry in failures if entry.status == "differs"]
        detailed = differing if len(differing) <= _DETAILED else differing[:1]
        detailed = [entry for entry in detailed if any(details(entry))]  # Others are said above.
    for entry in detailed:
        lines += [""] * (len(failures) > 1)
        lines += _in_full(entry, blocks, mapped=everything or entry is detailed[0])
    if ending := list(closing(report)):
        lines += [""] * (len(failures) > 1) + ending
    return "\n".join([*filter(None, [report.msg]), *map(printable, lines)])


def verdict(report: Report) -> str:
    entries = [entry for entry in report.entries if not entry.ignored]
    counts = Counter(entry.status for entry in entries)
    if counts["match"] == len(entries):
        return "the tensors match" if len(entries) <= 1 else f"all {len(entries):,} tensors match"
    differing = counts["differs"]
    parts = [f"{differing:,} of {len(entries):,} tensors differ" + "s" * (differing == 1)]
    unpaired = [f"{counts[s]:,} {s}" for s in ("missing", "unexpected") if counts[s]]
    if not differing:
        return f"{' and '.join(unpaired)} of {counted(len(entries), 'tensor')}"
    return ", ".join(parts + unpaired)


def closing(report: Report) -> Iterator[str]:
    """What is left to say after the failures: how the rest agree, and what was left out."""
    matching = [entry for entry in report.entries if entry.status == "match"]
    if matching and (report.ok or len(report.entries) > 1):
        ways = [
            f"{count:,} {way}" + "s" * (count > 1 and way.endswith("cast"))
            for way, count in Counter(map(_way, matching)).most_common()
        ]
        yield ("" if report.ok else "the others match: ") + ", ".join(ways)
    ignored = Counter(entry.status for entry in report.entries if entry.ignored)
    if ignored:
        yield "ignored: " + ", ".join(f"{count:,} {status}" for status, count in ignored.items())
    if nans := sum(entry.nan_matched for entry in matching):
        yield f"NaN matches NaN at {counted(nans, 'place')}"
    if weak := [entry for entry in matching if entry.weak]:
        yield f"weak check: {weakness([(entry.path, str(entry.weak)) for entry in weak])}"
    for kind, count in Counter(report.not_compared.values()).items():
        first = next(path for path, found in report.not_compared.items() if found == kind)
        yield (
            f"not compared: {kind}"
            + f" at {first}" * bool(first)
            + f" and {count - 1:,} more" * (count > 1)
        )
    retyped = any("dtype" in entry.problems for entry in report.entries)
    if retyped and not any("--ignore-dtype" in note for note in report.notes):
        yield "to judge the values alone: --ignore-dtype  (in Python, check_dtype=False)"
    if any(map(_is_lone_text, report.entries)):
        yield "a string is compared as text; for a file's tensors, pass tensormatch.load(path)"
    yield from report.notes


def _is_lone_text(entry: Entry) -> bool:
    """Whether a whole operand is a string, which was most likely meant as a file's name."""
    sides = filter(None, [entry.actual, entry.expected])
    return not (entry.ok or entry.path) and any(side[:2] == ("str", None) for side in sides)


def weakness(reasons: list[tuple[str, str]]) -> str:
    """One sentence for the (path, reason) of every weak check in a comparison."""
    (path, reason), others = reasons[0], len(reasons) - 1
    return f"{path}: " * bool(path) + reason + f" (and {others:,} more)" * bool(others)


def _way(entry: Entry) -> str:
    if entry.agreement == "cast" and entry.actual and entry.expected:
        return f"exact {entry.expected.dtype} -> {entry.actual.dtype} cast"
    return entry.agreement or "without values"


def _in_full(entry: Entry, blocks: bool, mapped: bool) -> Iterator[str]:
    title = "  ".join(filter(None, [entry.path, subject(entry)]))
    yield f"  {title}: {headline(entry)}"
    for label, line in details(entry):
        yield f"    {label:<8} {line}"
    if mapped and entry.picture is not None and entry.picture.telling:
        from tensormatch.report.picture import draw

        for row, line in enumerate(draw(entry.picture, blocks)):
            yield f"    {'' if row else 'map':<8} {line}"


def _listed(failures: list[Entry]) -> Iterator[str]:
    groups = _groups(failures)
    titles = [_title(group) for group in groups]
    width = min(max(map(len, titles), default=0), 48)
    labels = max((len(group[0].status) for group in groups), default=0)
    for title, group in zip(titles, groups, strict=True):
        first = group[0]
        line = "the worst: " * (len(group) > 1 and first.mismatched > 0) + gist(first)
        yield f"  {first.status.upper():<{labels}}  {title:<{width}}  {line}"


def _groups(failures: list[Entry]) -> list[list[Entry]]:
    """The finest grouping that fits: none, by kind and likeness, or the worst and by kind."""
    if len(failures) <= _LISTED:
        return [[entry] for entry in failures]
    alike = _grouped(failures, lambda entry: (_kind(entry), _likeness(entry)))
    if len(alike) <= _LISTED:
        return alike
    worst = _LISTED // 2
    return [[entry] for entry in failures[:worst]] + _grouped(failures[worst:], _kind)


def _grouped(entries: list[Entry], key: Callable[[Entry], object]) -> list[list[Entry]]:
    groups: dict[object, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return list(groups.values())


def _kind(entry: Entry) -> str:
    cause = next((cause.kind for cause in entry.causes if cause.verified), None)
    return cause or " and ".join(entry.problems) or entry.status


def _likeness(entry: Entry) -> str:
    """What one fault gives to many paths: their evidence, their attributes, or their pattern."""
    if entry.status != "differs" and entry.notes:
        return entry.notes[0]
    return headline(entry) if entry.agreement else _pattern(entry.path)


def _pattern(path: str) -> str:
    return re.sub(r"\d+", "*", path)


def _title(group: list[Entry]) -> str:
    path = group[0].path or '""'
    if len(group) == 1:
        return path
    if len({_pattern(entry.path) for entry in group}) == 1:
        return f"{_pattern(path)} ({len(group):,})"
    return f"{path} and {len(group) - 1:,} more"
