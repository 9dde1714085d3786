import shutil
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

SUITE = """
    import dataclasses, os
    import numpy as np
    import pytest

    @dataclasses.dataclass
    class Output:
        logits: object
        cache: object = None
        label: str = "x"
        sizes: tuple = (1, 2)

    def test_steady(tensor_snapshot):
        noise = 1 + 1e-5 * ("CHANGED" in os.environ)
        tensor_snapshot.check(Output([np.arange(6.0) * noise]), rtol=1e-3)
        tensor_snapshot.check(0.1)

    def test_drifting(tensor_snapshot):
        tensor_snapshot.check(np.arange(6.0) + ("CHANGED" in os.environ), name="out")
"""
STORED = """
    import numpy as np
    import pytest
    import tensormatch as tm

    class TestModel:
        @pytest.mark.parametrize("size", ["2x3"])
        def test_output(self, tensor_snapshot, size):
            logits = tm.Tensor(np.arange(6, dtype=np.float16).reshape(2, 3), names="batch class")
            value = {"logits": logits, "loss": 0.25, "ids": [1, 2], "z": np.array([1j])}
            others = {"label": "é", "cache": None, "extra": {}}
            tensor_snapshot.check({**value, "more": others}, name="Step 1", rtol=0, atol=0)
"""


def files(pytester):
    found = pytester.path.glob("__snapshots__/*/*")
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in found}


def test_the_life_of_a_snapshot(pytester, session, monkeypatch):
    pytester.makepyfile(test_model=SUITE)
    result = session()
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["E*no snapshot __snapshots__*--tensormatch-update writes it"])
    assert not files(pytester)

    result = session("--tensormatch-update")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["3 snapshots written:"])
    first = files(pytester)
    drifting = pytester.path / "__snapshots__/test_model/test_drifting.out.safetensors"
    with safetensors.safe_open(drifting, "numpy") as stored:
        assert stored.metadata()["snapshot_format"] == "1"
        assert stored.get_tensor("").tolist() == list(range(6))

    monkeypatch.setenv("CHANGED", "1")
    result = session()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E*6 of 6 values*", "E*expected is the snapshot*drifting.out*"])
    result.stdout.no_fnmatch_line("*unused*")
    assert files(pytester) == first

    session("--tensormatch-update").assert_outcomes(passed=2)
    assert [name for name, now in files(pytester).items() if now != first[name]] == [drifting.name]


def test_a_stored_snapshot_of_format_1_is_still_found_and_read(pytester, session):
    """Never write that file again: it stands for those that users keep."""
    shutil.copytree(Path(__file__).parent / "data", pytester.path / "__snapshots__/test_stored")
    pytester.makepyfile(test_stored=STORED)
    result = session()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*unused*")


def test_odd_ids_get_files_of_their_own_under_xdist(pytester, session):
    pytester.makepyfile(test_odd="""
        import numpy as np
        import pytest

        IDS = ["a", "A", "a/b", "a_b", "a b", "../../up", "a.b", "", "::", "\\u00e9", "\\0", "*?<>"]
        IDS += ["x" * 400, "x" * 400 + "y"]

        @pytest.mark.parametrize("n", range(len(IDS)), ids=IDS)
        def test_id(tensor_snapshot, n):
            tensor_snapshot.check(np.full(2, n))

        class TestNames:
            def test_id(self, tensor_snapshot):
                for n, name in enumerate([*IDS, "2", None, None]):
                    tensor_snapshot.check(np.full(2, n), name=name)
    """)  # fmt: skip
    result = session("--tensormatch-update", workers=2)
    result.assert_outcomes(passed=15)
    result.stdout.fnmatch_lines(["31 snapshots written:"])
    assert len({name.lower() for name in files(pytester)}) == 31
    assert len(list(pytester.path.rglob("*.safetensors"))) == 31

    (pytester.path / "__snapshots__/test_odd/test_gone.safetensors").touch()
    result = session(workers=2)
    result.assert_outcomes(passed=15)
    result.stdout.fnmatch_lines(["1 snapshot unused:", "*test_gone.safetensors"])


def test_only_files_that_no_test_needs_are_unused(pytester, session):
    pytester.makepyfile(
        test_a="""
            import pytest
            def test_passes(): pass
            def test_fails(): assert False
            def test_skips(): pytest.skip()
            def test_deselected(): pass
        """,
        test_b="def test_elsewhere(): pass",
    )
    needless = ["test_a/test_gone", "test_a/test_passes.old", "test_deleted/test_x"]
    needed = [f"test_a/test_{name}" for name in ("fails", "skips", "deselected")]
    for name in [*needless, *needed, "test_b/test_elsewhere"]:
        path = pytester.path / f"__snapshots__/{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    result = session("test_a.py", "-k", "not deselected", "--tensormatch-update")
    listed = ["3 snapshots unused:", *(f"*{name}.safetensors" for name in needless)]
    result.stdout.fnmatch_lines(listed, consecutive=True)
    assert len(files(pytester)) == 7
    session("test_a.py::test_skips").stdout.fnmatch_lines(["1 snapshot unused:", "*test_deleted*"])


def test_trouble_is_named_and_loses_nothing(pytester, session):
    pytester.makepyfile(test_bad="""
        import numpy as np

        def test_later(tensor_snapshot):
            tensor_snapshot.check({"x": np.ones(2)})

        def test_object(tensor_snapshot):
            tensor_snapshot.check({"x": object()})

        def test_twice(tensor_snapshot):
            tensor_snapshot.check(1, name="x")
            tensor_snapshot.check(2, name="x")

        def test_damaged(tensor_snapshot):
            tensor_snapshot.check(np.ones(2))
    """)  # fmt: skip
    folder = pytester.path / "__snapshots__/test_bad"
    folder.mkdir(parents=True)
    for name, version in (("test_later", "2"), ("test_object", "1")):
        path = folder / f"{name}.safetensors"
        safetensors.numpy.save_file({"x": np.zeros(2)}, path, {"snapshot_format": version})
    before = files(pytester)
    (folder / "test_damaged.safetensors").write_bytes(b"\x08")
    result = session("--tensormatch-update")
    result.assert_outcomes(failed=3, passed=1)
    result.stdout.fnmatch_lines(
        ["E*format version '2'*upgrade*", "E*'x' is a object", "E*already checked*'x'"]
    )
    assert before.items() <= files(pytester).items()


AS_IN_MEMORY = """
    import os
    from types import SimpleNamespace
    import numpy as np, pandas, pytest
    from PIL import Image
    import tensormatch as tm

    def image(mode):
        return Image.frombytes(mode, (1, 1), bytes(3))

    class Normal(SimpleNamespace): pass
    class Laplace(SimpleNamespace): pass
    class Codes(np.ndarray): pass

    def codes(**attributes):
        array = np.ones(1).view(Codes)
        vars(array).update(attributes)
        return array

    PAIRS = [
        (Normal(loc=np.ones(1)), Laplace(loc=np.ones(1))),
        (Normal(loc=np.ones(1)), SimpleNamespace(loc=np.ones(1))),
        (SimpleNamespace(loc=np.ones(1)), Normal(loc=np.ones(1))),
        (codes(scale=2.0), codes()),
        (codes(), codes(scale=2.0)),
        (codes(scale=2.0), codes(scale=2.0)),
        ((0.5, 10**8), (0.5, 10**8 + 1)),
        ({"loss": 0.1}, {"loss": np.float32(0.1)}),
        ([1, 2], np.array([1, 2], "i1")),
        ([1.0, 2.0], [np.array(1.0), np.array(2.0)]),
        (pandas.Series([1.0], ["a"]), pandas.Series([1.0], ["b"])),
        (pandas.Series([1.0], [1]), pandas.Series([1.0], [1.0])),
        (pandas.Series([1.0]).rename_axis("a"), pandas.Series([1.0]).rename_axis("b")),
        (image("RGB"), image("HSV")),
        (image("RGB"), np.zeros((1, 1, 3), "u1")),
        (SimpleNamespace(w=np.ones(1), act="relu"), SimpleNamespace(w=np.ones(1), act="gelu")),
    ]

    @pytest.mark.parametrize("index", range(len(PAIRS)))
    def test_it(tensor_snapshot, index):
        old, new = PAIRS[index]
        if "CHANGED" not in os.environ:
            tensor_snapshot.check(old)
        elif tm.all_close(new, old):
            tensor_snapshot.check(new)
        else:
            with pytest.raises(tm.MismatchError):
                tensor_snapshot.check(new)
"""


def test_a_snapshot_judges_as_its_values_would_in_memory(pytester, monkeypatch):
    pytester.makepyfile(AS_IN_MEMORY)
    pytester.runpytest_subprocess("--tensormatch-update").assert_outcomes(passed=16)
    monkeypatch.setenv("CHANGED", "1")
    pytester.runpytest_subprocess().assert_outcomes(passed=16)
