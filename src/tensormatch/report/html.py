"""A report as one self-contained page."""

import base64
import hashlib
import json
import math
import sys
from functools import cache
from html import escape
from importlib.resources import files
from typing import Any

from tensormatch.core.plurals import counted
from tensormatch.report import charts
from tensormatch.report.charts import safe
from tensormatch.report.details import details, gist, headline, subject
from tensormatch.report.layers import ModelReport, conclusion, unpaired
from tensormatch.report.model import Entry, Report
from tensormatch.report.text import closing, verdict
from tensormatch.report.words import number, printable, share

_CARDS = 1000
"""The most failures that get a section. The table has all the others."""
_NOTEBOOK_CARDS, _NOTEBOOK_ROWS = 20, 1000
"""A notebook stores its outputs, so they are kept small."""
_COLUMNS = "Tensor", "Status", "Type", "Mismatched", "Largest error", "Relative L2", "Finding"


def page(report: Report, title: str | None = None) -> str:
    """The ``title`` is by default the report's verdict."""
    return _document(report, title or _verdict(report), _CARDS, len(report.entries))


def embedded(report: Report) -> str:
    """For a notebook: in a frame, which keeps styles and scripts apart in both directions."""
    failures = [entry for entry in report.entries if not entry.ok]
    height = 130 + 340 * isinstance(report, ModelReport)
    height += sum(500 if entry.picture else 160 for entry in failures[:2])
    if len(report.entries) > min(len(failures), 1):
        height += 110 + 32 * min(len(report.entries), 10)
    document = _document(report, _verdict(report), _NOTEBOOK_CARDS, _NOTEBOOK_ROWS)
    return (
        f'<iframe title="tensormatch report" sandbox="allow-scripts" style="width:100%;'
        f'height:{min(height, 800)}px;border:0;resize:vertical" '
        f'srcdoc="{escape(document)}"></iframe>'
    )


def _verdict(report: Report) -> str:
    return conclusion(report) if isinstance(report, ModelReport) else verdict(report)


def _document(report: Report, title: str, cards: int, rows: int) -> str:
    failures = [(i, entry) for i, entry in enumerate(report.entries) if not entry.ok]
    if isinstance(report, ModelReport) and report.first_divergence is not None:
        cards = 1  # The others only inherit its error.
    carded = dict(failures[:cards])
    parts = [_header(report, title)]
    if isinstance(report, ModelReport) and report.layers:
        chart = charts.layer_errors(report)
        parts.append(f'<section id="layers">{chart}</section>')
    if len(report.entries) > min(len(failures), 1):
        parts.append(_table(report.entries, rows, carded))
    parts += [_card(i, entry) for i, entry in carded.items()]
    if len(failures) > cards:
        parts.append(f"<p>The table has {counted(len(failures) - cards, 'more failure')}.</p>")
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    document = (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>tensormatch: {safe(title)}</title>\n"
        f"<style>{_asset('page.css')}</style></head>\n"
        "<body><main>" + "\n".join(parts) + f"</main>\n<script>{script}</script></body></html>\n"
    )
    # As ASCII, it survives whichever encoding the caller writes it in.
    return document.encode("ascii", "xmlcharrefreplace").decode()


@cache
def _asset(name: str) -> str:
    return (files("tensormatch.report") / name).read_text("ascii")


def _header(report: Report, title: str) -> str:
    lines = (report.msg or "").splitlines()
    if isinstance(report, ModelReport):
        lines += filter(None, [report.reason, *unpaired(report, everything=False), *report.notes])
    else:
        lines += closing(report)
    return (
        f'<header><h1 class="{"match" if report.ok else "differs"}">{safe(title)}</h1>'
        + "".join(f"<p>{safe(line)}</p>" for line in lines)
        + "</header>"
    )


def _table(entries: list[Entry], most: int, carded: dict[int, Entry]) -> str:
    """The rows are data, of which the script shows a screenful: browsers stall on large tables."""
    rows = [_row(entry, i in carded) for i, entry in enumerate(entries[:most])]
    data = json.dumps(rows, separators=(",", ":")).replace("<", "\\u003c")
    heads = "".join(f"<th><button>{title}</button></th>" for title in _COLUMNS)
    cut = f"<p>These are the worst {most:,} of {len(entries):,}; to_html() has them all.</p>"
    return (
        '<section id="tensors"><nav><input type="search" placeholder="Filter" aria-label="Filter">'
        '<output></output><button id="back" aria-label="Previous rows">&lsaquo;</button>'
        '<button id="on" aria-label="Next rows">&rsaquo;</button></nav>'
        f'<div class="scroll"><table><thead><tr>{heads}</tr></thead><tbody></tbody></table></div>'
        f"<noscript>The table needs JavaScript.</noscript>{cut * (len(entries) > most)}"
        f'<script type="application/json" id="rows">{data}</script></section>'
    )


def _row(entry: Entry, carded: bool) -> list[Any]:
    """A cell for each column, then whether there is a section to link to."""
    mismatched = None
    if entry.mismatched:
        count = f"{entry.mismatched:,} ({share(entry.mismatched, entry.count)})"
        mismatched = [count, entry.mismatched]
    if entry.status == "differs":
        # Without a cause, the gist would repeat the other columns.
        caused = any(cause.verified for cause in entry.causes)
        placed = entry.where_text and not (caused or entry.differences)
        finding = str(entry.where_text) if placed else gist(entry)
    elif entry.status == "match":
        finding = "; ".join(filter(None, [entry.agreement, entry.weak]))
    else:
        finding = "; ".join([headline(entry), *entry.notes])
    return [
        printable(entry.path or '""'),
        "ignored" if entry.ignored else entry.status,
        printable(subject(entry)),
        mismatched,
        _amount(entry.max_abs),
        _amount(entry.rel_l2),
        printable(finding),
        int(carded),
    ]


def _amount(value: float | None) -> list[Any] | None:
    """A number's text, and what to sort it by."""
    if value is None:
        return None
    return [number(value), float(value) if value < math.inf else sys.float_info.max]


def _card(index: int, entry: Entry) -> str:
    stressed = {"why": "why" * bool(entry.causes), "hint": "hint"}
    lines = "".join(
        f'<dt class="{stressed.get(label, "")}">{safe(label)}</dt><dd>{safe(line)}</dd>'
        for label, line in details(entry)
    )
    pictures = ""
    if entry.picture is not None:
        pictures = charts.heat_map(entry.picture) + charts.histogram(entry.picture)
    return (
        f'<section class="failure" id="t{index}"><h2>{safe(entry.path)} '
        f"<small>{safe(subject(entry))}</small></h2><p>{safe(headline(entry))}</p>"
        f'<dl>{lines}</dl><div class="charts">{pictures}</div></section>'
    )
