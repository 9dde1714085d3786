"""A report as text: one screen, worst first."""

import shlex
from collections import Counter
from collections.abc import Iterator

from tensormatch.core.grouping import grouped
from tensormatch.core.paths import path_pattern
from tensormatch.core.words import IGNORE_DTYPE, both_spellings, counted, first_few
from tensormatch.report.details import details, gist, headline, margin_in_words, subject
from tensormatch.report.entry import Entry, ReportData
from tensormatch.report.picture import draw
from tensormatch.report.summary import agreement, differences, names, tally, unquantized
from tensormatch.report.words import as_text, number

_DETAILED = 2
"""Up to this many failures are all shown in detail. With more, only the worst is."""
_LISTED = 24
"""The most lines in the list of failures. With more failures, similar ones share a line."""
_REPEATED = 3
"""The most lines in that list that name the same difference of attributes."""
_WIDEST = 48
"""The widest column of paths."""


def render(report: ReportData, *, everything: bool = False, blocks: bool = False) -> str:
    """The text of a report. `Report.to_text` describes the options."""
    failures = [entry for entry in report.entries if not entry.ok]
    lines = [verdict(report)]
    gap = [""] if len(failures) > 1 else []
    if len(failures) == 1 or everything:
        detailed = failures
    else:
        lines += _listed(failures)
        differing = [entry for entry in failures if entry.status == "differs"]
        detailed = differing if len(differing) <= _DETAILED else differing[:1]
        detailed = [entry for entry in detailed if any(details(entry))]  # Others are said above.
    for entry in detailed:
        lines += gap
        lines += _detailed(entry, blocks, mapped=everything or entry is detailed[0])
    if everything:
        lines += _matches(report)
    if ending := list(closing(report)):
        lines += gap + ending
    return as_text(report.msg, lines)


def verdict(report: ReportData) -> str:
    """The report's first line: how many tensors match, differ or have no partner."""
    settings = [entry for entry in report.entries if entry.is_setting]
    tensors = [entry for entry in report.entries if not (entry.ignored or entry.is_setting)]
    if not settings:
        return _of_tensors(tensors)
    verb = "differs" if len(settings) == 1 else "differ"
    return f"{counted(len(settings), 'setting')} {verb}, and {_of_tensors(tensors)}"


def _of_tensors(entries: list[Entry]) -> str:
    counts = Counter(entry.status for entry in entries)
    if counts["match"] == len(entries):
        return "the tensors match" if len(entries) <= 1 else f"all {len(entries):,} tensors match"
    differing = counts["differs"]
    verb = "differs" if differing == 1 else "differ"
    parts = [f"{differing:,} of {len(entries):,} tensors {verb}"]
    unpaired = [f"{counts[s]:,} {s}" for s in ("missing", "unexpected") if counts[s]]
    if not differing:
        return f"{' and '.join(unpaired)} of {counted(len(entries), 'tensor')}"
    return ", ".join(parts + unpaired)


def closing(report: ReportData) -> Iterator[str]:
    """The lines after the failures: how the other tensors agree, and what was left out."""
    matching = [entry for entry in report.entries if entry.status == "match"]
    differing = [entry for entry in report.entries if entry.status == "differs"]
    differing = [entry for entry in differing if not entry.is_setting]
    difference = differences(differing)
    if len(differing) > _DETAILED and (matching or len(set(map(difference, differing))) > 1):
        yield f"the differences: {tally(differing, difference, len(differing))}"
    if matching and (report.ok or len(report.entries) > 1):
        ways = tally(matching, agreement, len(matching) + len(differing))
        yield ways if report.ok else f"the others match: {ways}"
    if left_alone := unquantized(report.entries):
        yield left_alone
    if margins := [(entry.margin.ratio, entry) for entry in matching if entry.margin]:
        _, nearest = max(margins, key=lambda margin: margin[0])
        yield f"margin: {f'in {nearest.path}, ' if nearest.path else ''}{margin_in_words(nearest)}"
    ignored = Counter(entry.status for entry in report.entries if entry.ignored)
    if ignored:
        yield "ignored: " + ", ".join(f"{count:,} {status}" for status, count in ignored.items())
    if nans := sum(entry.nan_matched for entry in matching):
        holders = names([entry for entry in matching if entry.nan_matched], len(report.entries))
        yield f"NaN matches NaN at {counted(nans, 'place')}{holders}"
    if weak := [entry for entry in matching if entry.weak]:
        yield f"weak check: {weakness([(entry.path, str(entry.weak)) for entry in weak])}"
    for kind, paths in grouped(report.not_compared, report.not_compared.get).items():
        yield f"not compared: {kind}{' at ' if paths[0] else ''}{first_few(paths)}"
    if setting := next((e for e in report.entries if e.is_setting), None):
        flag, option = f"--exclude {shlex.quote(setting.path)}", f"exclude={setting.path!r}"
        yield f"to accept a setting: {both_spellings(flag, option)}"
    retyped = any("dtype" in entry.problems for entry in report.entries)
    if retyped and not any("--ignore-dtype" in note for note in report.notes):
        yield f"to judge the values alone: {IGNORE_DTYPE}"
    if any(map(_is_lone_text, report.entries)):
        yield "a string is compared as text; for a file's tensors, pass tensormatch.load(path)"
    yield from report.notes


def _is_lone_text(entry: Entry) -> bool:
    """Whether a whole operand is a string, which was most likely meant as a file's name."""
    sides = filter(None, [entry.actual, entry.expected])
    return not (entry.ok or entry.path) and any(
        side.dtype == "str" and side.shape is None for side in sides
    )


def weakness(reasons: list[tuple[str, str]]) -> str:
    """One sentence for the (path, reason) of every weak check in a comparison."""
    (path, reason), others = reasons[0], len(reasons) - 1
    sentence = f"{path}: {reason}" if path else reason
    return f"{sentence} (and {others:,} more)" if others else sentence


def _matches(report: ReportData) -> Iterator[str]:
    """A line for each entry that does not fail."""
    entries = [entry for entry in report.entries if entry.ok]
    paths = [entry.path or '""' for entry in entries]
    width = min(max(map(len, paths), default=0), _WIDEST)
    for path, entry in zip(paths, entries, strict=True):
        label, way = ("IGNORED", headline(entry)) if entry.ignored else ("MATCH", agreement(entry))
        if entry.agreement == "close" and entry.rel_l2:
            way += f", relative L2 {number(entry.rel_l2)}"
        yield f"  {label:<7}  {path:<{width}}  {subject(entry)}: {way}"


def _detailed(entry: Entry, blocks: bool, mapped: bool) -> Iterator[str]:
    """The lines for one failure: its headline, its details and, if ``mapped``, its map."""
    title = "  ".join(filter(None, [entry.path, subject(entry)]))
    yield f"  {title}: {headline(entry)}"
    for label, line in details(entry):
        yield f"    {label:<8} {line}"
    if mapped and entry.picture is not None and entry.picture.telling:
        for row, line in enumerate(draw(entry.picture, blocks)):
            yield f"    {'' if row else 'map':<8} {line}"


def _listed(failures: list[Entry]) -> Iterator[str]:
    groups = _groups(failures)
    titles = [_title(group) for group in groups]
    width = min(max(map(len, titles), default=0), _WIDEST)
    labels = max((len(group[0].status) for group in groups), default=0)
    for title, group in zip(titles, groups, strict=True):
        first = group[0]
        line = f"the worst: {gist(first)}" if len(group) > 1 and first.mismatched else gist(first)
        yield f"  {first.status.upper():<{labels}}  {title:<{width}}  {line}"


def _groups(failures: list[Entry]) -> list[list[Entry]]:
    """The failures in groups, each of which gets a line.

    A few failures get a line each, but for a much repeated difference of attributes. More are
    grouped by similarity. If that still takes too many lines, the worst get a line each and the
    rest are grouped by their kind.
    """
    if len(failures) <= _LISTED:
        return _repeats_together(failures)
    alike = grouped(failures, lambda entry: (_kind(entry), _similarity_key(entry)))
    if len(alike) <= _LISTED:
        return list(alike.values())
    worst = _LISTED // 2
    return [*([entry] for entry in failures[:worst]), *grouped(failures[worst:], _kind).values()]


def _repeats_together(failures: list[Entry]) -> list[list[Entry]]:
    """A group for each failure, or for many whose values agree and whose lines would be alike."""
    counts = Counter(headline(entry) for entry in failures if entry.agreement)

    def line(entry: Entry) -> str | int:
        is_repeated = entry.agreement and counts[headline(entry)] > _REPEATED
        return headline(entry) if is_repeated else id(entry)

    return list(grouped(failures, line).values())


def _kind(entry: Entry) -> str:
    if entry.verified_cause is not None:
        return entry.verified_cause.kind
    return " and ".join(entry.problems) or entry.status


def _similarity_key(entry: Entry) -> str:
    """What failures from one fault share: a note, a difference of attributes, or a path pattern."""
    if entry.status != "differs" and entry.notes:
        return entry.notes[0]
    return headline(entry) if entry.agreement else path_pattern(entry.path)


def _title(group: list[Entry]) -> str:
    path = group[0].path or '""'
    if len(group) == 1:
        return path
    if len({path_pattern(entry.path) for entry in group}) == 1:
        return f"{path_pattern(path)} ({len(group):,})"
    return f"{path} and {len(group) - 1:,} more"
