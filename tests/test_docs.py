"""The examples in the docs and the docstrings run, and the docs' links lead somewhere."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import pytest

import tensormatch as tm

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", ["README.md", "docs/quantized.md"])
def test_the_first_example_shows_its_real_report(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples(ROOT / name)[0], {})
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / name).read_text("utf-8")


def docstrings():
    """Each docstring that has an example, with where it is written.

    They are parsed from the source, because doctest's own finder imports every module and skips
    classes that set ``__module__``. Public names add those that are put together at run time.
    """
    found = {}
    for path in sorted(ROOT.glob("src/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                name = f"{path.parent.name}/{path.name}:{getattr(node, 'name', '')}"
                found[ast.get_docstring(node) or ""] = name
    for name in tm.__all__:
        found.setdefault(inspect.getdoc(getattr(tm, name)) or "", name)
    return [pytest.param(text, id=name) for text, name in found.items() if ">>>" in text]


@pytest.mark.parametrize("docstring", docstrings())
def test_docstring_examples_run(docstring, request, tmp_path, monkeypatch):
    """An example starts with no names, so it has its own imports and can be pasted as it is."""
    monkeypatch.chdir(tmp_path)
    name = request.node.callspec.id
    test = doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, name, None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    output = []
    assert not runner.run(test, out=output.append).failed, "".join(output)


@pytest.mark.parametrize("name", tm.__all__)
def test_public_names_have_an_example(name):
    assert ">>>" in (getattr(tm, name).__doc__ or "")
