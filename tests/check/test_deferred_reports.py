"""A small failure's report is built when it is read, and tells of the moment of the check."""

import copy
import pickle

import numpy as np
import pytest
import torch

import tensormatch as tm
from tensormatch.check import reporting


def raised(actual, expected, **options):
    with pytest.raises(tm.MismatchError) as caught:
        tm.assert_close(actual, expected, **options)
    return caught.value


def scribble(value):
    if isinstance(value, tm.Tensor):
        value = value.array
    if isinstance(value, dict | list):
        for item in list(value.values() if isinstance(value, dict) else value):
            scribble(item)
        value.clear()
    elif isinstance(value, set):
        value.add("more")
    elif isinstance(value, np.ndarray | torch.Tensor):
        value[...] = 1


def failures():
    def x(dtype="f4"):
        return np.random.default_rng(0).standard_normal((16, 16)).astype(dtype)

    yield x() * 2, x(), {}
    yield torch.from_numpy(x()).T.bfloat16(), torch.from_numpy(x()).bfloat16(), {}
    yield tm.Tensor(x().T, "b a"), tm.Tensor(x(), "a b"), {"msg": "names"}
    yield x()[:, ::2], x()[:, ::2].copy(), {"check_stride": True}
    yield x().T.copy().T, x(), {"check_stride": True}
    yield x().T[:, None], x()[:, None], {"check_stride": True}
    yield x()[:8], x(), {}
    yield x(">f8"), x(), {}
    yield x() + 1, x(), {"mask": x() > 0}
    yield x() + 1, x(), {"baseline": x() * 1.001}
    yield np.ma.array(x() + 1, mask=x() > 0), np.ma.array(x(), mask=x() > 0), {}
    yield [1.0, 2.0], [1.0, 3.0], {}
    yield [1.5, 10**8], [1.5, 10**8 + 1], {}
    yield {"a": x(), "b": -x(), "c": "same"}, {"a": x(), "b": x(), "c": "same"}, {}
    yield {"a": -x(), "s": {1}}, {"a": x(), "s": {1}}, {}
    yield {"a": -x(), "l": [1, 2]}, {"a": x(), "l": "text"}, {}
    yield {"old": x()}, {"new": x()}, {}
    yield {"a": x() + 1}, {"a": x()}, {"mask": {"a": x() > 0}, "baseline": {"a": x() * 1.001}}
    yield {"a": x() + 1}, {"a": x()}, {"overrides": {"a": {"mask": x() > 0}}}


@pytest.mark.parametrize("case", list(failures()))
def test_later_changes_to_the_operands_leave_the_report_as_it_was(case):
    actual, expected, options = case
    wanted = tm.compare(actual, expected, **options)
    error = raised(actual, expected, **options)
    scribble([actual, expected, options])
    assert error.report.to_dict() == wanted.to_dict()
    assert str(error) == str(wanted)


def test_a_failure_that_nobody_reads_is_not_explained(monkeypatch):
    explained = []
    monkeypatch.setattr(reporting, "_explained", lambda o: explained.append(o) or [o[0][0]])
    error = raised(np.ones(9), np.zeros(9))
    assert not explained
    assert error.report is error.report and str(error) and len(explained) == 1
    large = np.broadcast_to(np.float32(1), (2000, 1000))
    raised(large, large * 2)
    assert len(explained) == 2


def test_what_cannot_be_compared_is_an_error_even_behind_a_mismatch():
    actual = {"a": np.ones(3), "b": np.ones(3, int)}
    with pytest.raises(tm.Error, match=r"b: max_ulp cannot"):
        tm.assert_close(actual, actual | {"a": np.zeros(3)}, max_ulp=1, rtol=0.1)


def test_the_error_behaves_as_any_other():
    text = str(tm.compare(1.0, 2.0))
    assert raised(1.0, 2.0).args == (text,)
    assert repr(raised(1.0, 2.0)) == f"MismatchError({text!r})"
    error = raised(1.0, 2.0)
    error.args = (f"in step 3: {error.args[0]}",)
    error.add_note("noted")
    for twin in (error, copy.copy(error), pickle.loads(pickle.dumps(error))):
        assert (str(twin), twin.__notes__) == (f"in step 3: {text}", ["noted"])
        assert twin.report.entries[0].max_abs == 1
    assert str(pickle.loads(pickle.dumps(raised(np.ones(2), np.zeros(2))))).startswith("1 of 1")
