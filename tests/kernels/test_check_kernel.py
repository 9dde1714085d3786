"""What `check_kernel` promises, apart from its verdicts on the zoo."""

import json
import pickle
import random
import subprocess
import sys
import tracemalloc
import warnings
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tensormatch as tm
from tensormatch.kernels.runners.torch_runner import TorchRunner

ROWS = {"x": "R N"}, {"R": 6, "N": 20}


def double(x):
    return x * 2


def failure(*arguments, **options):
    with pytest.raises(tm.MismatchError) as caught:
        tm.check_kernel(*arguments, **options)
    return caught.value


def watching(seen, function=double):
    def kernel(*arguments):
        seen.append([x.clone() if torch.is_tensor(x) else x for x in arguments])
        return function(*arguments)

    return kernel


def test_a_pass_says_what_was_tried():
    seen = []
    report = tm.check_kernel(watching(seen), double, *ROWS, dtype=["bfloat16", "float32"])
    assert report.ok and report.runs == len(seen) == len(report.cases) <= 60
    assert report.clues == [] and report.margin < 1
    text = str(report)
    assert text.startswith(f"the kernel is right in all {len(seen)} cases")
    assert "N = 1, 3, 19, 20, 32, 33, 65" in text and "x transposed, strided, padded" in text
    assert "times 2^-10" in text and "bfloat16, float32" in text and "margin" in text


def test_one_size_varies_at_a_time_and_lists_are_kept_to():
    seen = []
    tm.check_kernel(watching(seen), double, {"x": "A B C"}, {"A": 5, "B": [4, 0, 9], "C": [3]})
    shapes = {tuple(x.shape) for (x,) in seen}
    assert shapes == {(a, 4, 3) for a in (1, 3, 4, 5, 8, 9, 17)} | {(5, 0, 3), (5, 9, 3)}


@pytest.mark.parametrize("inputs", [{"x": "S S"}, {"x": "S"}], ids=["input", "output"])
def test_no_tensor_grows_much_over_four_times(inputs):
    def outer(x):
        return x.reshape(len(x), -1)[:, :1] * x.reshape(len(x), -1)[:, 0]

    seen = []
    tm.check_kernel(watching(seen, outer), outer, inputs, {"S": 40})
    assert max(len(x) for (x,) in seen) == 65


def test_the_runs_are_bounded_however_much_could_vary():
    inputs = dict.fromkeys("pqrs", "A B C D")
    arguments = lambda *xs: sum(xs), inputs, dict.fromkeys("ABCD", 3)
    options = {"dtype": ["float32", "float16", "bfloat16"]}
    report = tm.check_kernel(arguments[0], *arguments, **options)
    assert report.runs == 60 and "would not fit" in str(report)
    assert {case.dtype for case in report.cases} == set(options["dtype"])
    calls = []
    wrong = watching(calls, lambda *xs: sum(xs).flip(-1))
    assert failure(wrong, *arguments, **options).report.runs == len(calls) <= 200


def test_memory_stays_within_a_few_cases():
    def peak(sizes):
        tracemalloc.start()
        tm.check_kernel(np.negative, np.negative, {"x": "R N"}, sizes, backend="numpy")
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak({"R": 2, "N": 2})
    assert peak({"R": 256, "N": 256})[0] < 5 * peak({"R": [256], "N": [256]})[0]


def test_each_kind_of_input():
    table, seen, built = torch.arange(6.0).reshape(2, 3).T, [], []
    Pair = namedtuple("Pair", "low high")

    def positive(R, dtype, device, floor=1):
        built.append((R, dtype, device))
        return torch.rand(R, dtype=dtype, device=device) + floor

    def function(x, scale, table, pair, mode, nothing):
        return x * scale[:, None] + table.sum() + pair.low * len(mode)

    inputs = {
        "x": "R, 2 * R + 1",
        "scale": positive,
        "table": table,
        "pair": Pair(torch.ones(()), 2),
        "mode": lambda: "mean",
        "nothing": None,
    }
    report = tm.check_kernel(watching(seen, function), function, inputs, {"R": 4}, dtype="float16")
    assert built[0] == (4, torch.float16, torch.device("cpu"))
    assert {dtype for _, dtype, _ in built} == {torch.float16} and len(built) < report.runs
    for x, scale, given, pair, mode, nothing in seen:
        assert x.shape == (len(scale), 2 * len(scale) + 1) and x.dtype is torch.float16
        assert ((scale >= 1) & (scale <= 2)).all()
        assert torch.equal(given, table) and given.stride() == table.stride()
        assert (type(pair), mode, nothing) == (Pair, "mean", None)


def test_given_tensors_alone_need_no_sizes_and_are_left_as_they_were():
    given = torch.arange(20.0)
    assert tm.check_kernel(double, double, {"x": given}).ok
    report = failure(lambda x: x.mul_(2), double, {"x": given}).report
    assert (report.clues[0].kind, report.clues[0].input) == ("mutated", "x")
    assert torch.equal(given, torch.arange(20.0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": None}, "the kernel must be a function"),
        ({"inputs": ["R N"]}, "inputs must be a dict"),
        ({"inputs": {}}, "inputs is empty"),
        ({"inputs": {"x": "R M"}}, "input 'x': sizes has no M"),
        ({"inputs": {"x": "R N**2"}}, "cannot read the axis"),
        ({"inputs": {"x": "R print(N)"}}, "cannot read the axis"),
        ({"inputs": {"x": "R N-20"}}, "has no values at the typical sizes"),
        ({"inputs": {"x": lambda R, N, M: 0}}, "its parameter M is none of R, N"),
        ({"inputs": {"x": lambda R, N: 1 / 0}}, "building the input 'x' failed.*ZeroDivision"),
        ({"sizes": {"R": 6, "N": 20, "K": 2}}, "no input uses the size K"),
        ({"sizes": {"R": 6, "N": 0}}, "the size N must be"),
        ({"sizes": {"R": 6, "N": 2.5}}, "the size N must be"),
        ({"sizes": {"R": 6, "N": []}}, "the size N must be"),
        ({"dtype": "int32"}, "must be a float type, not int32"),
        ({"dtype": "float33"}, "unknown dtype"),
        ({"dtype": []}, "dtype must be"),
        ({"backend": "mxnet"}, "unknown backend"),
        ({"device": "abacus"}, "the device 'abacus' cannot be used"),
        ({"backend": "numpy", "device": "cuda"}, "cannot be on 'cuda'"),
        ({"backend": "numpy", "grad": True}, "NumPy has no gradients"),
        ({"backend": "jax", "mutates": "x"}, "cannot be overwritten"),
        ({"mutates": ["y"]}, "mutates names 'y'"),
        ({"seed": -1}, "the seed must be"),
        ({"baseline": 1.0}, "takes no baseline"),
        ({"rtoll": 1.0}, "did you mean rtol"),
        ({"inputs": {"x": lambda R, N: torch.ones(R, N)}, "grad": True}, "grad=True needs"),
        ({"reference": lambda x: None}, "returns nothing to compare"),
        ({"reference": lambda x: x.nope}, "the reference fails at R=6 N=20, float32: Attribute"),
        ({"reference": lambda x: x.topk(4)[0][:, :0].sum() + 2 * x}, "N=1.*list them, as in 'N'"),
    ],
)
def test_a_bad_specification_is_named(changes, message):
    arguments = {"kernel": double, "reference": double, "inputs": ROWS[0], "sizes": ROWS[1]}
    with pytest.raises(tm.Error, match=message):
        tm.check_kernel(**arguments | changes)


@pytest.mark.parametrize("refusal", [AssertionError, ValueError, NotImplementedError])
def test_a_refusal_is_listed_unless_it_is_of_the_typical_case(refusal):
    def even_only(x):
        if x.shape[1] % 2:
            raise refusal("N must be even")
        return x * 2

    report = tm.check_kernel(even_only, even_only, *ROWS)
    assert f"N=1, N=3, N=19, N=33 and N=65 ({refusal.__name__}: N must be even)" in str(report)
    error = failure(even_only, double, {"x": "R N"}, {"R": 6, "N": 21})
    assert type(error.__cause__) is refusal and "N must be even" in str(error)
    assert not error.report.ok and error.report.runs == 1


def test_any_other_exception_is_a_mismatch_with_clues():
    error = failure(lambda x: x.view(-1).view(x.shape) * 2, double, *ROWS)
    assert type(error.__cause__) is RuntimeError and "raised RuntimeError" in str(error)
    assert (error.report.clues[0].kind, error.report.clues[0].input) == ("layout", "x")


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [(lambda x: x.double() * 2, "dtype"), (lambda x: x[None] * 2, "shape")],
)
def test_types_and_shapes_must_be_the_references(kernel, problem):
    assert failure(kernel, double, *ROWS).report.entries[0].problems == [problem]


def test_strides_are_checked_only_on_request():
    def column_major(x):
        return (x * 2).T.contiguous().T

    assert tm.check_kernel(column_major, double, *ROWS).ok
    assert tm.check_kernel(double, double, *ROWS, check_stride=True, rtol=1e-6).ok
    report = failure(column_major, double, *ROWS, check_stride=True).report
    assert report.entries[0].problems == ["stride"]


def test_values_that_overflow_the_reference_too_are_excused():
    def reference(x):
        return x.cumsum(1).exp().cumsum(1)

    def kernel(x):
        return x.cumsum(1).exp() @ torch.ones(x.shape[1], x.shape[1]).triu()  # 0 * inf is NaN.

    assert tm.check_kernel(kernel, reference, {"x": "R N"}, {"R": 6, "N": 8}).ok


def test_containers_and_the_options_of_compare():
    def reference(x):
        return {"sum": x.sum(1), "more": (x.argmax(1), None), "count": x.numel()}

    def kernel(x):
        return reference(x) | {"sum": x.sum(1).double() * 1.001}

    assert tm.check_kernel(reference, reference, *ROWS).ok
    report = failure(kernel, reference, *ROWS, check_dtype=False, msg="step 7").report
    assert [entry.path for entry in report.entries if not entry.ok] == ["sum"]
    assert str(report).startswith("step 7\n")
    assert tm.check_kernel(kernel, reference, *ROWS, exclude="sum").ok
    loose = {"sum": {"max_rel_l2": 0.01, "check_dtype": False}}
    assert tm.check_kernel(kernel, reference, *ROWS, overrides=loose).ok
    assert (
        failure(lambda x: {"sum": x.sum(1)}, reference, *ROWS).report.entries[0].status == "missing"
    )


def test_a_criterion_replaces_the_automatic_one():
    assert tm.check_kernel(lambda x: x * 2.02, double, *ROWS, rtol=0.02).margin is None
    assert tm.check_kernel(torch.exp, torch.exp, *ROWS, dtype="bfloat16", bitwise=True).ok
    nearly = lambda x: x * 2 * (1 + 2**-22)  # noqa: E731
    assert tm.check_kernel(nearly, double, *ROWS).ok
    assert not failure(nearly, double, *ROWS, max_ulp=1).report.ok


def test_close_false_asks_for_equal_values():
    assert tm.check_kernel(lambda x: x / 3, lambda x: x / 3, *ROWS, close=False)
    failure(lambda x: x / 3, lambda x: x * (1 / 3), *ROWS, close=False)


def test_a_map_is_refused():
    rules = {"format": 1, "rule": [{"actual": "a", "expected": "b"}]}
    with pytest.raises(tm.Error, match="takes no map"):
        tm.check_kernel(lambda x: {"a": x}, lambda x: {"b": x}, *ROWS, map=rules)


def test_a_kernel_that_forgets_to_return_is_told_so():
    assert failure(lambda x: None, double, *ROWS).report.smallest.detail.startswith(
        "None, expected float32"
    )


def test_a_kernel_without_a_backward_pass_is_told_so():
    error = failure(lambda x: x.detach() * 2, double, *ROWS, grad=True)
    assert "no output of the kernel requires grad" in str(error)


def test_dropout_is_not_blamed_for_drawing_in_the_order_of_memory():
    assert tm.check_kernel(F.dropout, F.dropout, *ROWS)


def test_a_broken_device_ends_the_check(monkeypatch):
    runs = []

    def kernel(x):
        runs.append(x.shape)
        if len(runs) == 3:
            monkeypatch.setattr(TorchRunner, "wait", lambda self: 1 / 0)
            raise RuntimeError("an illegal memory access")
        return x * 3

    error = failure(kernel, double, *ROWS)
    assert len(runs) == 3 and isinstance(error.__cause__, RuntimeError)
    assert [entry.path for entry in error.report.entries] == ["kernel"]
    assert "an illegal memory access" in error.report.smallest.detail


def test_a_kernel_in_place_may_return_nothing():
    def kernel(x, y):
        x += y

    arguments = {"x": "N", "y": "N"}, {"N": 20}
    assert tm.check_kernel(kernel, torch.Tensor.add_, *arguments, mutates="x", grad=True).ok
    assert failure(kernel, torch.Tensor.sub_, *arguments, mutates="x").report.entries[0].path == "x"
    more = failure(kernel, lambda x, y: x.add_(y).relu(), *arguments, mutates="x").report
    assert more.entries[0].status == "missing"


def test_a_recycled_buffer_cannot_hold_the_right_answer():
    @torch.library.custom_op("tensormatch_tests::forgets", mutates_args=())
    def forgets(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    report = failure(forgets, torch.zeros_like, *ROWS).report
    assert report.clues[0].kind == "unwritten"
    in_numpy = failure(np.empty_like, np.zeros_like, *ROWS, backend="numpy").report
    assert in_numpy.clues[0].kind == "unwritten"
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_a_kernel_may_grow_what_it_allocates_and_reuse_its_buffer():
    buffer = []

    def kernel(x):
        buffer[:] = buffer or [torch.empty(1)]
        return buffer[0].resize_(100_000).resize_(x.shape).copy_(x * 2)

    assert tm.check_kernel(kernel, double, *ROWS).ok


def test_a_compiled_kernel_runs_compiled_in_every_case():
    compiled_runs = []

    def backend(graph, inputs):
        return lambda *inputs: (compiled_runs.append(1), graph(*inputs))[1]

    kernel = torch.compile(lambda x: x * 2, backend=backend, dynamic=False)
    assert tm.check_kernel(kernel, double, *ROWS).runs == len(compiled_runs)


@pytest.mark.parametrize("fails_on", [lambda run: run % 5 == 2, lambda run: run > 1])
def test_a_race_or_a_stale_state_is_flaky(fails_on):
    seen = []
    report = failure(watching(seen, lambda x: x * (2 + fails_on(len(seen)))), double, *ROWS).report
    assert [clue.kind for clue in report.clues] == ["flaky"]


@pytest.mark.parametrize(
    ("is_right", "words", "smallest"),
    [
        (lambda n: n <= 64, "right for N <= 64, wrong from 65", 65),
        (lambda n: n <= 50, "right for N <= 50, wrong from 51", 51),
        (lambda n: n >= 8, "wrong for N <= 7, right from 8", 1),
        (lambda n: n % 32 == 0, "right only when N is a multiple of 32", 1),
        (lambda n: n % 16 == 0 or n < 16, "a multiple of 16 or below it", 17),
        (lambda n: n % 32 != 0, "wrong only when N is a multiple of 32", 32),
        (lambda n: n.bit_count() == 1, "right only when N is a power of two", 3),
    ],
)
def test_the_rule_of_sizes_and_the_smallest_case_that_repeats_it(is_right, words, smallest):
    def kernel(x):
        return x * (2 if is_right(x.shape[1]) else 3)

    report = failure(kernel, double, {"x": "R N"}, {"R": 4, "N": 100}, seed=3).report
    (clue,) = report.clues
    assert (clue.kind, clue.axis) == ("size", "N") and words in clue.text
    assert report.repeat == {"sizes": {"R": [1], "N": [smallest]}, "dtype": "float32", "seed": 3}
    again = failure(kernel, double, {"x": "R N"}, **report.repeat).report
    assert str(again.smallest) == str(report.smallest)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_rare", [lambda x: x > 3.7, lambda x: abs(x) < 1e-3])
def test_a_fault_that_needs_a_rare_value_gets_no_rule_of_sizes(is_rare, seed):
    def kernel(x):
        return torch.where(is_rare(x), 1, x * 2)

    report = failure(kernel, double, {"x": "R N"}, {"R": 256, "N": 128}, seed=seed).report
    assert "size" not in [clue.kind for clue in report.clues]


def test_a_fault_that_is_faint_where_it_starts_gets_its_rule_of_sizes():
    def kernel(x):
        return x[:, :64].amax(-1)

    report = failure(kernel, lambda x: x.amax(-1), {"x": "R N"}, {"R": [32], "N": 200}).report
    assert report.clues[0].text.startswith("right for N <= 64, wrong from 65")


@pytest.mark.parametrize("sizes", [[8, 256], [0, 256]])
def test_listed_sizes_that_lie_far_apart_get_their_rule(sizes):
    def kernel(x):
        return x * (3 if x.shape[1] > 8 else 2)

    report = failure(kernel, double, {"x": "R N"}, {"R": [4], "N": sizes[::-1]}).report
    assert report.clues[0].text == f"wrong at N = 256; right at {sizes[0]}"


def test_a_plain_wrong_factor_gets_its_cause_and_no_clue():
    report = failure(lambda x: x * 2.5, double, *ROWS, dtype="bfloat16").report
    assert report.clues == [] and report.entries[0].causes[0].kind == "scaled"


def test_the_seed_decides_the_report_and_the_generators_stay():
    def noisy(x, order):
        random.random(), np.random.rand()
        return x[order] + torch.rand(())

    def report(seed):
        inputs = {"x": "R N", "order": lambda R: torch.randperm(R)}
        return failure(
            noisy, lambda x, order: x[order], inputs, ROWS[1], seed=seed
        ).report.to_dict()

    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = report(1)
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert before == after
    torch.rand(3)
    assert first == report(1) != report(2)


def test_a_check_that_could_not_fail_does_not_pass_quietly():
    with pytest.raises(tm.MismatchError, match="draws random numbers"):
        tm.check_kernel(torch.zeros_like, torch.rand_like, *ROWS)
    nans = lambda x: x * np.nan  # noqa: E731
    with pytest.warns(tm.WeakCheckWarning, match="NaN"):
        tm.check_kernel(nans, nans, *ROWS)
    with warnings.catch_warnings(action="error"):  # The same draws in each type are fine.
        assert tm.check_kernel(F.dropout, F.dropout, {"x": "N"}, {"N": 50}).ok


def test_every_form_of_a_report():
    error = failure(lambda x: x.triu(), lambda x: x * 1, {"<x>": "R N"}, ROWS[1], names="row col")
    report = pickle.loads(pickle.dumps(error)).report
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["ok"], data["runs"], len(data["cases"])) == (False, report.runs, len(report.cases))
    assert set(data["clues"][0]) == {"kind", "input", "axis", "text"}
    page = report.to_html()
    assert "&lt;x&gt; transposed" in page and "<x>" not in page and "repeat: sizes=" in page
    assert "row=" in str(report) and "cases:" in report.to_text(everything=True)


def test_the_page_of_a_pass_shows_its_cases_and_names_the_output():
    page = tm.check_kernel(double, double, *ROWS).to_html()
    assert "<details open>" in page and '[["output",' in page


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    tm.check_kernel(double, double, *ROWS)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    tm.check_kernel(double, double, *ROWS)
    assert "checking the kernel" in capsys.readouterr().err


def test_pytest_keeps_the_one_telling_case(pytester):
    pytester.makepyfile(
        """
        import tensormatch as tm

        def test_sums():
            def kernel(x):
                return x[:, : x.shape[1] // 8 * 8].sum(1), x.argmax(1)

            reference = lambda x: (x.sum(1), x.argmax(1))
            tm.check_kernel(kernel, reference, {"x": "R N"}, {"R": 20, "N": 30}, backend="numpy")
        """
    )
    result = pytester.runpytest("--tensormatch-save=kept", "--tensormatch-report=page.html")
    result.assert_outcomes(failed=1)
    assert "N is a multiple of 8" in (pytester.path / "page.html").read_text("utf-8")
    assert len(list(pytester.path.glob("kept/*/*.actual.safetensors"))) == 1
    (command,) = (line.split() for line in result.outlines if "tensormatch diff" in line)
    assert pytester.run(sys.executable, "-m", *command).ret == 1


def test_the_triton_example():
    pytest.importorskip("triton")
    example = Path(__file__).parents[2] / "examples/triton_kernel.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert "wrong only when N is odd" in printed and "the kernel is right in all" in printed
