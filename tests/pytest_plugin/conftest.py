import pytest


@pytest.fixture
def session(pytester, monkeypatch):
    """Runs pytest in a process of its own, with our entry point but no slow strangers."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("CI", "BUILD_NUMBER"):  # Under these, pytest truncates nothing.
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, workers=0):
        xdist = ["-p", "xdist", "-n", str(workers)] * bool(workers)
        return pytester.runpytest_subprocess("-p", "tensormatch", *xdist, *arguments)

    return run
