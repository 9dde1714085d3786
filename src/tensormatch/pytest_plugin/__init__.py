"""The pytest plugin. Every session loads this module, so all else is imported when it is used."""

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

import tensormatch
from tensormatch.pytest_plugin.summary import summary_of

if TYPE_CHECKING:
    from tensormatch.check.collector import Collector
    from tensormatch.pytest_plugin.snapshots import Snapshot

__tracebackhide__ = True

_PATCHED = pytest.StashKey[bool]()
_COLLECTOR = pytest.StashKey["Collector"]()
_COLLECTED = pytest.StashKey[AssertionError]()
"""What `tensor_check` raised at the test's end."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tensormatch").addoption
    patch = "speed up and explain torch.testing.assert_close and numpy.testing.assert_allclose"
    parser.addini("tensormatch_patch", patch, type="bool", default=False)
    add("--tensormatch-patch", action="store_true", help=patch)
    add("--tensormatch-update", action="store_true", help="write missing and differing snapshots")
    add("--tensormatch-report", metavar="FILE", help="write one HTML page of all tensor failures")
    add("--tensormatch-save", metavar="DIR", help="save both sides of each tensor failure")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Patch before any conftest file, which may import the patched functions by name."""
    _patch(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _patch(config, config.option)
    config.pluginmanager.register(summary_of(config), "tensormatch-summary")
    if config.option.tensormatch_report is not None or config.option.tensormatch_save is not None:
        from tensormatch.pytest_plugin.failure_artifacts import FailureArtifacts

        config.pluginmanager.register(FailureArtifacts(config), "tensormatch-artifacts")


def pytest_unconfigure() -> None:
    """Forget the cached public names, whose modules pytester unloads after a nested session."""
    for name in tensormatch.__all__:
        vars(tensormatch).pop(name, None)


def _patch(config: pytest.Config, options: Any) -> None:
    if _PATCHED not in config.stash and (
        options.tensormatch_patch or config.getini("tensormatch_patch")
    ):
        from tensormatch.pytest_plugin.patching import Patches

        config.stash[_PATCHED] = True
        config.add_cleanup(Patches(summary_of(config).found.calls).remove)


@pytest.fixture
def tensor_snapshot(request: pytest.FixtureRequest) -> "Snapshot":
    """``tensor_snapshot.check(value)`` compares tensors with a file beside the test."""
    from tensormatch.pytest_plugin.snapshots import Snapshot

    return Snapshot(request.node, request.config.option.tensormatch_update)


@pytest.fixture
def tensor_check(request: pytest.FixtureRequest) -> Iterator["Collector"]:
    """``tensor_check.close(a, b)`` goes on after a mismatch, and the test fails at its end."""
    from tensormatch.check.collector import collect

    with collect() as check:
        request.node.stash[_COLLECTOR] = check
        yield check


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Raise the failures of `tensor_check` with the test. In teardown they would be errors."""
    try:
        return (yield)
    finally:
        if (check := item.stash.get(_COLLECTOR, None)) is not None:
            try:
                check.__exit__(*sys.exc_info())
            except AssertionError as error:
                item.stash[_COLLECTED] = error
                raise
            finally:
                check.__enter__()  # Other fixtures may still check something as they end.


def pytest_assertrepr_compare(
    config: pytest.Config, op: str, left: object, right: object
) -> list[str] | None:
    if "tensormatch.check.matchers" not in sys.modules:
        return None
    from tensormatch.pytest_plugin.explaining import explain_matcher

    return explain_matcher(config, op, left, right)


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Add our reports to a failure, after unittest has put it in ``call`` and before it shows."""
    if (collected := item.stash.get(_COLLECTED, None)) is not None:
        del item.stash[_COLLECTED]
        if call.excinfo and call.excinfo.value is not collected:  # A skip, say, has replaced it.
            collected.__context__ = call.excinfo.value
            call.excinfo = pytest.ExceptionInfo.from_exception(collected)
    ours = "tensormatch.report.model" in sys.modules or _PATCHED in item.config.stash
    if (ours and call.excinfo) or "tensormatch.pytest_plugin.explaining" in sys.modules:
        from tensormatch.pytest_plugin.explaining import add_reports

        add_reports(item.config, call.excinfo and call.excinfo.value)
