"""The examples in the docs and docstrings print what they show, and the links lead somewhere."""

import ast
import contextlib
import doctest
import inspect
import io
import itertools
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

import tensormatch as tm

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_example(code, scope):
    """What an example prints, followed by its failed assertion, if any."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(code, scope)
        except tm.MismatchError as error:
            print(f"MismatchError: {error}")
    return output.getvalue()


def run_command(command):
    """What a shell prints for a command, on both streams."""
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, shell=True, env=environment, text=True, **streams).stdout


def assert_shows(shown, printed):
    """In a page, "..." stands for any text, and a line of it for any lines.

    A multiple of the rounding error, such as "24.1x", may differ: CPUs sum in different orders.
    """
    pattern = re.sub(r"^ *\.\.\.\n", "...", shown, flags=re.MULTILINE)
    pattern = re.sub(r"[\d,.]*\dx (?=what|the error)", "...x ", pattern)
    if not doctest.OutputChecker().check_output(pattern, printed, doctest.ELLIPSIS):
        assert shown == printed


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "python" in dict(blocks(page))], ids=lambda page: page.name
)
@pytest.mark.filterwarnings("error::tensormatch.WeakCheckWarning")
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch):
    """A text block is the output of the command in its first line, or of the example before it.

    An example whose first line is a comment with a file's name is also saved under that name.
    """
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for (language, text), (following, shown) in itertools.pairwise([*blocks(page), ("", "")]):
        if language == "python":
            if file_name := re.match(r"# (\w+\.py)\n", text):
                Path(file_name[1]).write_text(text, "utf-8")
            printed = run_example(compile(text, page.name, "exec"), scope)
            is_output = following == "text" and not shown.startswith("$ ")
            assert_shows(shown if is_output else "", printed)
        elif text.startswith("$ "):
            command, output = text.removeprefix("$ ").split("\n", 1)
            assert_shows(output, run_command(command))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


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
