"""The page, as headless Chromium shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import tensormatch as tm
from tensormatch.report.entry import Entry
from tensormatch.report.layers import Layer, ModelReport
from tensormatch.report.model import Report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --dump-dom""".split()  # noqa: SIM905
HELPERS = """
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
const paths = () => texts("td:first-child");
"""
MARKUP = "</script><img src=x onerror=\"document.title='ran'\">&amp;'<!--<script>"


@pytest.fixture
def browse(tmp_path):
    """Opens a page. Gives what a ``script`` returns there, or else the page's final markup."""
    if CHROMIUM is None:
        pytest.skip("needs Chromium")

    def browse(page, script=None, width=1200):
        if script:  # The page's policy would stop our script, as it should.
            page = re.sub("<meta http-equiv.*?>", "", page, count=1)
            answer = f"JSON.stringify((() => {{{HELPERS}{script}}})())"
            page += f"<script>document.body.dataset.answer = {answer}</script>"
        path = tmp_path / "page.html"
        path.write_text(page, "ascii")
        as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        own = [f"--window-size={width},900", f"--user-data-dir={tmp_path}/user"]
        command = [CHROMIUM, *FLAGS, *as_root, *own, path.as_uri()]
        dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
        return (
            json.loads(html.unescape(re.search('data-answer="(.*?)"', dom)[1])) if script else dom
        )

    return browse


def last_tile(key="out", **options):
    expected = np.random.default_rng(0).normal(size=(32, 16))
    actual = expected.copy()
    actual[24:] = 0
    return tm.compare({key: actual, "fine": 1}, {key: expected, "fine": 1}, **options)


def test_the_page_works_under_its_own_policy_and_loads_nothing(browse):
    page = last_tile().to_html()
    assert "default-src 'none'" in page
    assert not re.search(r"https?:|src=|url\(|@import", page)
    assert '<td><a href="#t0">out</a></td>' in browse(page)


def test_a_failure_has_its_map_histogram_and_cause(browse):
    script = """
        const [map, bars] = all("#t0 svg");
        const frame = map.querySelector("rect.rule").getBBox();
        const warm = all("#t0 .cells [class^=bad]").map((path) => path.getBBox());
        return {
            names: texts("#t0 .name"),
            top: Math.min(...warm.map((box) => box.y)) / frame.height,
            fill: getComputedStyle(all("#t0 .cells path")[0]).fill,
            bars: [...bars.querySelectorAll(".bad4")].map((bar) => bar.textContent),
            why: texts("dt.why + dd"),
        };
    """
    found = browse(last_tile(names="seq dim").to_html(), script)
    assert found["names"] == ["dim", "seq", "absolute error", "values"]
    assert found["top"] == pytest.approx(24 / 32, abs=0.01)
    assert found["fill"] != "rgb(0, 0, 0)"
    assert sum(int(re.search(r"(\d+) mismatched", bar)[1]) for bar in found["bars"]) == 8 * 16
    assert found["why"][0].startswith("unwritten")


def test_users_text_stays_text(browse):
    report = last_tile(MARKUP, msg=f"{MARKUP}\né\ud800")
    report.notes.append(MARKUP)
    script = "return [document.title, all('img').length, paths()[0], texts('h2, header p')]"
    title, images, path, others = browse(report.to_html(), script)
    assert title.startswith("tensormatch") and not images
    assert path == MARKUP
    assert sum(text.startswith(MARKUP) for text in others) == 3
    assert "é\\ud800" in others


def test_100_000_tensors_sort_filter_and_page(browse):
    entries = [Entry(f"h.{i}.w", max_abs=(i * 7919 % 100_000) / 8) for i in range(100_000)]
    script = """
        const seen = {shown: paths().length};
        all("th")[4].click(); seen.largest = texts("td:nth-child(5)")[0];
        all("th")[4].click(); seen.least = paths()[0];
        all("th")[0].click(); seen.natural = paths().slice(9, 11);
        all("#on")[0].click(); seen.next = [paths()[0], texts("output")[0]];
        const box = all("input")[0];
        box.value = "H.9999. match"; box.dispatchEvent(new Event("input"));
        return {...seen, filtered: paths()};
    """
    assert browse(Report(entries).to_html(), script) == {
        "shown": 100,
        "largest": "1.25e+04",
        "least": "h.0.w",
        "natural": ["h.9.w", "h.10.w"],
        "next": ["h.100.w", "101 to 200 of 100,000"],
        "filtered": ["h.9999.w"],
    }
    assert len(Report(entries)._repr_html_()) < 200_000


def test_layers_lie_on_a_logarithmic_scale(browse):
    errors = [0.0, 1e-7, 1e-5, 1e-3, None, None]
    keys = ["embed", "h.0", "h.1", MARKUP, "reshaped", "head"]
    layers = [Layer(k, k, errors[i], k == "head", i >= 3) for i, k in enumerate(keys)]
    page = ModelReport([], first_divergence=MARKUP, layers=layers).to_html()
    script = """return [
        all("circle").map((dot) => [dot.cx.baseVal.value, dot.cy.baseVal.value]),
        all("path.first")[0].getBBox().x,
        texts("text.first, h1"),
    ]"""
    dots, marked, labels = browse(page, script)
    xs, ys = zip(*dots, strict=True)
    assert len(ys) == 5 and list(ys) == sorted(ys, reverse=True)
    assert ys[1] - ys[2] == pytest.approx(ys[2] - ys[3], abs=0.2)
    assert marked == xs[3]
    assert labels == [f"first divergence: {MARKUP}"] * 2


def test_a_notebook_keeps_its_style(browse):
    report = last_tile(MARKUP)
    script = """return [
        all("body > :not(script)").map((node) => node.tagName),
        document.styleSheets.length,
        all("iframe")[0].srcdoc,
    ]"""
    tags, sheets, inner = browse(f"<h1>notebook</h1>{report._repr_html_()}", script)
    assert (tags, sheets, inner) == (["H1", "IFRAME"], 0, report.to_html())


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.full(40, np.nan), np.ones(40)),
        (np.full(40, 1.7e308), np.full(40, -1.7e308)),
        (np.arange(40) * 5e-324, np.zeros(40)),
        (np.arange(40) << 57, np.arange(40)),
        (np.arange(40) * 1j, np.ones(40, complex)),
        (np.zeros(40), -np.zeros(40)),
        (np.array(["a", "b"] * 20), np.array(["b"] * 40)),
        (np.ones(()), np.zeros(())),
        (np.ones((2, 3)), np.ones((4, 0))),
        ({"a": "x"}, {"b": None}),
    ],
)
def test_odd_failures_have_finite_coordinates(actual, expected):
    bitwise = getattr(actual, "dtype", None) == np.float64
    page = tm.compare(actual, expected, bitwise=bitwise).to_html()
    assert '<section class="failure"' in page
    assert not re.search(r'\b(d|x|y|width|height)="[^"]*\b(nan|inf)', page)


def test_a_narrow_screen_shows_each_finding_without_scrolling(browse):
    page = last_tile("model.layers.10.self_attn.q_proj.weight").to_html()
    script = """
        const box = all("#tensors .scroll")[0];
        return {
            hidden: box.scrollWidth - box.clientWidth,
            breaks: all("td a wbr").length,
            pagers: all("nav button").filter((button) => button.offsetWidth).length,
        };
    """
    assert browse(page, script, width=500) == {"hidden": 0, "breaks": 4, "pagers": 0}
