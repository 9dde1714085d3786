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

from tensormatch.core.words import counted, share
from tensormatch.report import charts
from tensormatch.report.charts import safe
from tensormatch.report.details import closeness, details, gist, headline, subject
from tensormatch.report.entry import Entry, Overview, ReportData
from tensormatch.report.words import number, printable

_NOTEBOOK_CARDS, _NOTEBOOK_ROWS = 20, 1000
"""The most sections and table rows in a notebook, which stores its outputs in its file."""
_COLUMNS = "Tensor", "Status", "Type", "Mismatched", "Largest error", "Relative L2", "Finding"


def page(report: ReportData, overview: Overview) -> str:
    return _document(report, overview, overview.cards, len(report.entries))


def embedded(report: ReportData, overview: Overview) -> str:
    """The page in a frame, so that a notebook's styles and scripts and its own do not mix."""
    failures = [entry for entry in report.entries if not entry.ok]
    height = 470 if overview.chart else 130
    height += sum(500 if entry.picture else 160 for entry in failures[:2])
    if len(report.entries) > min(len(failures), 1):
        height += 110 + 32 * min(len(report.entries), 10)
    document = _document(report, overview, min(overview.cards, _NOTEBOOK_CARDS), _NOTEBOOK_ROWS)
    return (
        f'<iframe title="tensormatch report" sandbox="allow-scripts" style="width:100%;'
        f'height:{min(height, 800)}px;border:0;resize:vertical" '
        f'srcdoc="{escape(document)}"></iframe>'
    )


def _document(report: ReportData, overview: Overview, cards: int, rows: int) -> str:
    failures = [(i, entry) for i, entry in enumerate(report.entries) if not entry.ok]
    carded = dict(failures[:cards])
    parts = [_header(report, overview), overview.chart]
    if len(report.entries) > min(len(failures), 1):
        parts.append(_table(report.entries, rows, carded, overview.unnamed))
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
        f"<title>tensormatch: {safe(overview.title)}</title>\n"
        f"<style>{_asset('page.css')}</style></head>\n"
        "<body><main>" + "\n".join(parts) + f"</main>\n<script>{script}</script></body></html>\n"
    )
    # As ASCII, it survives whichever encoding the caller writes it in.
    return document.encode("ascii", "xmlcharrefreplace").decode()


@cache
def _asset(name: str) -> str:
    return (files("tensormatch.report") / name).read_text("ascii")


def _header(report: ReportData, overview: Overview) -> str:
    lines = [*(report.msg or "").splitlines(), *overview.lines]
    return (
        f'<header><h1 class="{"match" if report.ok else "differs"}">{safe(overview.title)}</h1>'
        + "".join(f"<p>{safe(line)}</p>" for line in lines)
        + "</header>"
    )


def _table(entries: list[Entry], most: int, carded: dict[int, Entry], unnamed: str) -> str:
    """The table of all entries.

    Its rows are JSON, of which the script shows one screenful, since browsers stall on large
    tables.
    """
    rows = [_row(entry, i in carded, unnamed) for i, entry in enumerate(entries[:most])]
    data = json.dumps(rows, separators=(",", ":")).replace("<", "\\u003c")
    heads = "".join(f"<th><button>{title}</button></th>" for title in _COLUMNS)
    cut = ""
    if len(entries) > most:
        cut = f"<p>These are the worst {most:,} of {len(entries):,}; to_html() has them all.</p>"
    return (
        '<section id="tensors"><nav><input type="search" placeholder="Filter" aria-label="Filter">'
        '<output></output><button id="back" aria-label="Previous rows">&lsaquo;</button>'
        '<button id="on" aria-label="Next rows">&rsaquo;</button></nav>'
        f'<div class="scroll"><table><thead><tr>{heads}</tr></thead><tbody></tbody></table></div>'
        f"<noscript>The table needs JavaScript.</noscript>{cut}"
        f'<script type="application/json" id="rows">{data}</script></section>'
    )


def _row(entry: Entry, carded: bool, unnamed: str) -> list[Any]:
    """One row of the table: a cell for each column, then whether it has a section to link to."""
    mismatched = None
    if entry.mismatched and not entry.is_setting:
        count = f"{entry.mismatched:,} ({share(entry.mismatched, entry.count)})"
        mismatched = [count, entry.mismatched]
    if entry.status == "differs":
        # Without a cause, the gist would repeat the other columns.
        placed = entry.where_text and not (entry.verified_cause or entry.differences)
        finding = str(entry.where_text) if placed else gist(entry)
    elif entry.status == "match":
        finding = "; ".join(filter(None, [closeness(entry), entry.weak]))
    else:
        finding = "; ".join([headline(entry), *entry.notes])
    return [
        printable(entry.path or unnamed),
        "ignored" if entry.ignored else entry.status,
        printable(subject(entry)),
        mismatched,
        _amount(entry.max_abs),
        _amount(entry.rel_l2),
        printable(finding),
        int(carded),
    ]


def _amount(value: float | None) -> list[Any] | None:
    """A numeric cell: its text, and the number to sort it by."""
    if value is None:
        return None
    return [number(value), float(value) if value < math.inf else sys.float_info.max]


def _card(index: int, entry: Entry) -> str:
    """The section for one failure: its details and charts."""
    stressed = {"why": "why" if entry.causes else "", "hint": "hint"}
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
