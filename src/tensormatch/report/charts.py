"""The page's charts, as inline SVG. Their colours come from the classes in ``page.css``."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import Protocol

from tensormatch.report.findings import Histogram, Picture, PictureAxis
from tensormatch.report.picture import title_of
from tensormatch.report.words import counted, number, printable

_SHADES = 6
_LEFT, _TOP, _HEIGHT = 68, 10, 190
"""Where a chart's plot lies in its drawing."""
_WIDTH, _WIDE = 400, 900


class Layer(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def rel_l2(self) -> float | None: ...
    @property
    def nonfinite(self) -> bool: ...


def safe(text: str) -> str:
    """Users' text as it may stand in an element or a quoted attribute."""
    return escape(printable(text))


def heat_map(picture: Picture) -> str:
    """Each cell's largest error: warm where values mismatch, grey where they all pass."""
    rows, columns = picture.rows, picture.columns
    cells = [
        list(zip(shares, errors, strict=True))
        for shares, errors in zip(picture.shares, picture.errors, strict=True)
    ]
    failing = _failing_from(picture.histogram)
    spans = {
        kind: (min(errors), max(errors))
        for kind in ("ok", "bad", "nan")
        if (errors := [e for row in cells for s, e in row if _kind(s, e, failing) == kind])
    }
    runs = defaultdict(list)
    for y, row in enumerate(cells):
        x = 0
        for shade, run in groupby(_shade(_kind(s, e, failing), e, spans) for s, e in row):
            runs[shade].append(f"M{x} {y}h{(length := len(list(run)))}v1H{x}")
            x += length
    scale = f"scale({_WIDTH / len(cells[0]):.5f} {_HEIGHT / len(cells):.5f})"
    paths = (f'<path class="{shade}" d="{"".join(d)}"/>' for shade, d in runs.items() if shade)
    words = {"bad": "mismatch", "ok": "within tolerance", "nan": "NaN or inf"}
    keys = [
        _key(kind, words[kind] + ("" if kind == "nan" else _extent(*spans[kind])))
        for kind in words
        if kind in spans
    ]
    marks = [
        f'<g class="cells" transform="{scale}">{"".join(paths)}</g>',
        _x_axis(_index_ticks(columns, _WIDTH), title_of(columns), _WIDTH),
        _y_axis(_index_ticks(rows, _HEIGHT), title_of(rows)),
    ]
    return _figure("Largest error" + ", of a sample" * picture.sampled, marks, keys)


def _failing_from(histogram: Histogram) -> float:
    """The error below which a cell can only mismatch through a NaN or an infinity."""
    if not histogram.nonfinite:
        return 0.0
    bins = zip(histogram.edges, histogram.mismatched, strict=False)
    return next((edge for edge, count in bins if count), math.inf)


def _kind(share: float, error: float, failing: float) -> str:
    if share:
        return "nan" if error < failing else "bad"
    return "ok" if error else ""


def _shade(kind: str, error: float, spans: dict[str, tuple[float, float]]) -> str:
    if kind in ("", "nan"):
        return kind
    low, high = spans[kind]
    if not error:
        return f"{kind}0"
    # At least a decade, so that near-equal errors look alike, and at most six.
    decades = min(max(math.log10(high) - math.log10(low), 1), 6) if low else 6
    below = (math.log10(high) - math.log10(error)) / decades
    return f"{kind}{max(_SHADES - 1 - int(below * _SHADES), 0)}"


def _extent(low: float, high: float) -> str:
    ends = dict.fromkeys([number(low, 2), number(high, 2)])
    return f", {' to '.join(ends)}" if high else ""


def _index_ticks(axis: PictureAxis, length: float) -> list[tuple[float, str]]:
    """At the middle of each index of a short axis, and else at the borders of some cells."""
    cells = len(axis.edges) - 1
    if axis.axis is None:
        return []
    if axis.size == cells <= 12:
        return [((i + 0.5) * length / cells, str(i)) for i in range(cells)]
    borders = [cells * quarter // 4 for quarter in range(5)]
    return [(i * length / cells, _brief(axis.edges[i])) for i in borders]


def histogram(found: Histogram) -> str:
    """Counts are on a logarithmic scale, or a few mismatches would not show beside the rest."""
    if not any(found.counts):
        return ""
    width, decades = _WIDTH / len(found.counts), math.log10(max(found.counts)) + 0.5

    def height_of(count: float) -> float:
        return _HEIGHT * (math.log10(count) + 0.4) / decades

    marks = []
    for i, (count, bad) in enumerate(zip(found.counts, found.mismatched, strict=True)):
        errors = f"{number(found.edges[i], 2)} to {number(found.edges[i + 1], 2)}"
        tip = f"<title>{errors}: {counted(count, 'value')}, {bad:,} mismatched</title>"
        for shade, amount in (("ok4", count), ("bad4", bad)):
            if amount:
                height = height_of(amount)
                marks.append(
                    f'<rect class="{shade}" x="{i * width + 0.5:.1f}" y="{_HEIGHT - height:.1f}" '
                    f'width="{width - 1:.1f}" height="{height:.1f}">{tip}</rect>'
                )
    low, high = math.log10(found.edges[0]), math.log10(found.edges[-1])
    errors_at = [((p - low) / (high - low) * _WIDTH, _power(p)) for p in _powers(low, high)]
    if len(errors_at) < 2:
        errors_at = [(0, number(found.edges[0])), (_WIDTH, number(found.edges[-1]))]
    counts_at = [(_HEIGHT - height_of(10**p), _brief(10**p)) for p in _powers(0, decades - 0.5)]
    marks += [_x_axis(errors_at, "absolute error", _WIDTH), _y_axis(counts_at, "values")]
    keys = [_key("bad4", "mismatch"), _key("ok4", "within tolerance")]
    unplotted = {"exact": found.exact, "NaN or inf": found.nonfinite}
    keys += [f"<span>{count:,} {what}</span>" for what, count in unplotted.items() if count]
    return _figure("Errors by size", marks, keys)


def layer_errors(layers: Sequence[Layer], first: str | None) -> str:
    """Exact layers lie on the floor of the plot, and those with NaN or infinity on its ceiling."""
    logs = [math.log10(x.rel_l2) for x in layers if x.rel_l2 and x.rel_l2 < math.inf]
    low, high = math.floor(min(logs, default=-7)), math.floor(max(logs, default=-1)) + 1
    floor, ceiling = _HEIGHT - 8, 8

    def y_of(power: float) -> float:
        return floor - 18 - (power - low) / (high - low) * (floor - ceiling - 36)

    step = _WIDE / len(layers)
    radius = min(max(step / 2, 1.5), 4)
    diverged = next((i for i, layer in enumerate(layers) if layer.path == first), len(layers))
    ticks = [(y_of(p), _power(p)) for p in _powers(low, high)]
    marks = [f'<path class="grid" d="M0 {y:.1f}h{_WIDE}"/>' for y, _ in ticks]
    line, dots, lanes = [], [], {}
    for i, layer in enumerate(layers):
        shade, error = "bad4" if i >= diverged else "ok5", layer.rel_l2
        if layer.nonfinite:
            y, shade, lanes[ceiling], said = float(ceiling), "nan", "NaN/inf", "NaN or inf"
        elif error is None or not error < math.inf:
            continue
        elif error:
            y, said = y_of(math.log10(error)), number(error)
        else:
            y, lanes[floor], said = floor, "exact", "exact"
        x = (i + 0.5) * step
        line.append(f"{x:.1f},{y:.1f}")
        dots.append(
            f'<circle class="{shade}" cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}">'
            f"<title>{safe(layer.path)}: {said}</title></circle>"
        )
    marks += [f'<polyline points="{" ".join(line)}"/>', *dots]
    if first is not None and diverged < len(layers):
        x = (diverged + 0.5) * step
        anchor, dx = ("start", 8) if x < _WIDE / 2 else ("end", -8)
        y = floor - 8 if anchor == "start" else ceiling + 12  # Errors rise, so these are empty.
        marks.append(
            f'<path class="first" d="M{x:.1f} 0v{_HEIGHT}"/><text class="first" x="{x + dx:.1f}" '
            f'y="{y}" text-anchor="{anchor}">first divergence: {safe(first or "output")}</text>'
        )
    places = sorted({(len(layers) - 1) * part // 8 for part in range(9)})
    marks += [
        _x_axis([((i + 0.5) * step, str(i)) for i in places], "layer, in order of running", _WIDE),
        _y_axis([*ticks, *lanes.items()], "relative L2 error"),
    ]
    return _figure("Error, layer by layer", marks, [], _WIDE)


def _powers(low: float, high: float) -> Iterator[int]:
    """Up to six evenly spaced whole numbers in a range."""
    whole = range(math.ceil(low), math.floor(high) + 1)
    yield from whole[:: max(-(-len(whole) // 6), 1)]


def _power(power: int) -> str:
    return f"{10.0**power:g}" if -2 <= power <= 3 else f"1e{power}"


def _brief(count: int) -> str:
    for unit, letter in ((10**9, "G"), (10**6, "M")):
        if count >= unit:
            return f"{count / unit:.3g}{letter}"
    return str(count)


def _x_axis(ticks: list[tuple[float, str]], title: str, width: int) -> str:
    marks = (
        f'<path class="rule" d="M{x:.1f} {_HEIGHT}v4"/>'
        f'<text x="{x:.1f}" y="{_HEIGHT + 17}" text-anchor="middle">{label}</text>'
        for x, label in ticks
    )
    name = f'<text class="name" x="{width / 2}" y="{_HEIGHT + 35}">{safe(title)}</text>'
    return "".join(marks) + name


def _y_axis(ticks: list[tuple[float, str]], title: str) -> str:
    marks = (
        f'<path class="rule" d="M0 {y:.1f}h-4"/>'
        f'<text x="-7" y="{y + 4:.1f}" text-anchor="end">{label}</text>'
        for y, label in ticks
    )
    place = f"translate({12 - _LEFT} {_HEIGHT / 2}) rotate(-90)"
    return "".join(marks) + f'<text class="name" transform="{place}">{safe(title)}</text>'


def _key(shade: str, text: str) -> str:
    return f'<span><i class="{shade}"></i>{text}</span>'


def _figure(title: str, marks: list[str], keys: list[str], width: int = _WIDTH) -> str:
    box = f"{-_LEFT} {-_TOP} {_LEFT + width + 22} {_TOP + _HEIGHT + 42}"
    frame = f'<rect class="rule" width="{width}" height="{_HEIGHT}"/>'
    return (
        f'<figure><figcaption>{title}</figcaption><svg viewBox="{box}" role="img" '
        f'aria-label="{title}">{"".join(marks)}{frame}</svg>'
        f'<div class="keys">{"".join(keys)}</div></figure>'
    )
