"""The page's charts, as inline SVG. Their colors come from the classes in ``page.css``."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby, pairwise
from typing import NamedTuple

from tensormatch.core.words import counted
from tensormatch.report.findings import Picture, PictureAxis
from tensormatch.report.picture import UNSEEN, title_of
from tensormatch.report.words import number, printable

_KINDS = {
    "bad": "mismatch",
    "nan": "NaN or inf",
    "maybe": "may hold a mismatch",
    "ok": "within tolerance",
}
_GRADED, _SHADES = ("bad", "ok"), 6
_LEFT, _TOP, _HEIGHT = 68, 10, 190
"""Where a chart's plot lies in its drawing."""
_WIDTH, _WIDE = 400, 900
_FLOOR, _CEILING = _HEIGHT - 8, 8
"""Where the chart of layers puts the exact ones, and those with NaN or infinity."""


def safe(text: str) -> str:
    """Users' text, escaped for an element or a quoted attribute."""
    return escape(printable(text))


def heat_map(picture: Picture) -> str:
    """A map of each cell's largest error: warm where values mismatch, gray where all pass."""
    rows, columns = picture.rows, picture.columns
    cells = _classified(picture)
    spans = {
        kind: (min(errors), max(errors))
        for kind in _KINDS
        if (errors := [error for row in cells for its, error in row if its == kind])
    }
    xs = [round(edge / columns.size * _WIDTH) for edge in columns.edges]
    ys = [round(edge / rows.size * _HEIGHT) for edge in rows.edges]
    runs = defaultdict(list)
    for (top, bottom), row in zip(pairwise(ys), cells, strict=True):
        stop = 0
        for shade, run in groupby(_shade(kind, error, spans) for kind, error in row):
            start, stop = stop, stop + len(list(run))
            # The last cell of an axis can be narrow, and is where many faults are.
            left, upper = min(xs[start], _WIDTH - 3), min(top, _HEIGHT - 3)
            runs[shade].append(f"M{left} {upper}H{xs[stop]}V{bottom}H{left}")
    order = sorted(filter(None, runs), key=lambda shade: not shade.startswith("ok"))
    paths = "".join(f'<path class="{shade}" d="{"".join(runs[shade])}"/>' for shade in order)
    keys = [
        _key(kind, _KINDS[kind] + (_extent(*span) if kind in _GRADED else ""))
        for kind, span in spans.items()
    ]
    marks = [
        f'<g class="cells">{paths}</g>',
        _x_axis(_index_ticks(columns, _WIDTH), title_of(columns), _WIDTH),
        _y_axis(_index_ticks(rows, _HEIGHT), title_of(rows)),
    ]
    return _figure(_caption("Largest error", picture), marks, keys)


def _classified(picture: Picture) -> list[list[tuple[str, float]]]:
    """Each cell's kind and error. An exact cell has no kind."""
    found = picture.histogram
    bins = zip(found.edges, found.mismatched, strict=False)
    least_mismatch = next((edge for edge, count in bins if count), math.inf)

    def kind(share: float, error: float) -> str:
        if not share:
            return "ok" if error else ""
        if picture.sampled and share <= UNSEEN:
            return "maybe"
        return "nan" if found.nonfinite and error < least_mismatch else "bad"

    return [
        [(kind(share, error), error) for share, error in zip(*row, strict=True)]
        for row in zip(picture.shares, picture.errors, strict=True)
    ]


def _shade(kind: str, error: float, spans: dict[str, tuple[float, float]]) -> str:
    """The CSS class of a cell: its kind, and how large its error is among that kind's."""
    if kind not in _GRADED:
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
    """The ticks of an axis: every index of a short one, or else multiples of a power of two."""
    if axis.axis is None:
        return []
    if axis.size <= 12:
        return [((i + 0.5) * length / axis.size, str(i)) for i in range(axis.size)]
    step = 1 << (axis.size // 6).bit_length()
    places = [*range(0, axis.size - step // 2, step), axis.size]
    return [(i * length / axis.size, _brief(i)) for i in places]


def histogram(picture: Picture) -> str:
    """A histogram of the errors. Its counts are logarithmic, so that a few mismatches show."""
    found = picture.histogram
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
    keys = []
    if any(found.mismatched):
        keys.append(_key("bad4", _KINDS["bad"]))
    if found.counts != found.mismatched:
        keys.append(_key("ok4", _KINDS["ok"]))
    unplotted = {"exact": found.exact, "NaN or inf": found.nonfinite}
    keys += [f"<span>{count:,} {what}</span>" for what, count in unplotted.items() if count]
    return _figure(_caption("Errors by size", picture), marks, keys)


class LayerPoint(NamedTuple):
    """One layer in the chart of errors."""

    label: str
    rel_l2: float | None
    nonfinite: bool
    diverges: bool


def layer_errors(layers: Sequence[LayerPoint], conclusion: str, own: bool = False) -> str:
    """A chart of each layer's error, with the ``conclusion`` beside the first that diverges.

    Exact layers lie on the floor of the plot, and those with NaN or infinity on its ceiling.
    With ``own``, no error includes what the layer inherits.
    """
    logs = [math.log10(x.rel_l2) for x in layers if x.rel_l2 and x.rel_l2 < math.inf]
    low, high = math.floor(min(logs, default=-7)), math.floor(max(logs, default=-1)) + 1

    def y_of(power: float) -> float:
        return _FLOOR - 18 - (power - low) / (high - low) * (_FLOOR - _CEILING - 36)

    step = _WIDE / len(layers)
    radius = min(max(step / 2, 1.5), 4)
    ticks = [(y_of(p), _power(p)) for p in _powers(low, high)]
    marks = [f'<path class="grid" d="M0 {y:.1f}h{_WIDE}"/>' for y, _ in ticks]
    line, dots, lanes = [], [], {}
    for i, layer in enumerate(layers):
        shade, error = "bad4" if layer.diverges else "ok5", layer.rel_l2
        if layer.nonfinite:
            y, shade, lanes[_CEILING], said = float(_CEILING), "nan", "NaN/inf", "NaN or inf"
        elif error is None or not error < math.inf:
            continue
        elif error:
            y, said = y_of(math.log10(error)), number(error)
        else:
            y, lanes[_FLOOR], said = _FLOOR, "exact", "exact"
        x = (i + 0.5) * step
        line.append(f"{x:.1f},{y:.1f}")
        dots.append(
            f'<circle class="{shade}" cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}">'
            f"<title>{safe(layer.label)}: {said}</title></circle>"
        )
    marks += [f'<polyline points="{" ".join(line)}"/>', *dots]
    if (diverged := next((i for i, x in enumerate(layers) if x.diverges), None)) is not None:
        marks.append(_first_divergence((diverged + 0.5) * step, conclusion))
    places = sorted({(len(layers) - 1) * part // 8 for part in range(9)})
    marks += [
        _x_axis([((i + 0.5) * step, str(i)) for i in places], "layer, in order of running", _WIDE),
        _y_axis([*ticks, *lanes.items()], "relative L2 error"),
    ]
    return _figure("Each layer's own error" if own else "Error, layer by layer", marks, [], _WIDE)


def _first_divergence(x: float, conclusion: str) -> str:
    """A vertical line, with the conclusion in the corner that rising errors leave free."""
    anchor, dx, y = ("start", 8, _FLOOR - 8) if x < _WIDE / 2 else ("end", -8, _CEILING + 12)
    return (
        f'<path class="first" d="M{x:.1f} 0v{_HEIGHT}"/><text class="first" x="{x + dx:.1f}" '
        f'y="{y}" text-anchor="{anchor}">{safe(conclusion)}</text>'
    )


def _powers(low: float, high: float) -> Iterator[int]:
    """Up to six evenly spaced whole numbers in a range."""
    whole = range(math.ceil(low), math.floor(high) + 1)
    yield from whole[:: max(-(-len(whole) // 6), 1)]


def _power(power: int) -> str:
    return f"{10.0**power:g}" if -2 <= power <= 3 else f"1e{power}"


def _brief(count: int) -> str:
    if count < 10**6:
        return str(count)
    return f"{count / 1e6:.3g}M" if count < 999_500_000 else f"{count / 1e9:.3g}G"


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


def _caption(title: str, picture: Picture) -> str:
    return f"{title}, of a sample" if picture.sampled else title


def _key(shade: str, text: str) -> str:
    return f'<span><i class="{shade}"></i>{text}</span>'


def _figure(title: str, marks: list[str], keys: list[str], width: int = _WIDTH) -> str:
    box = f"{-_LEFT} {-_TOP} {_LEFT + width + 28} {_TOP + _HEIGHT + 42}"
    frame = f'<rect class="rule" width="{width}" height="{_HEIGHT}"/>'
    return (
        f'<figure><figcaption>{title}</figcaption><svg viewBox="{box}" role="img" '
        f'aria-label="{title}">{"".join(marks)}{frame}</svg>'
        f'<div class="keys">{"".join(keys)}</div></figure>'
    )
