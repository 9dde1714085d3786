import inspect

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import tensormatch as tm
from tensormatch.check.options import Keywords
from tensormatch.cli import commands, diffing

X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
ONE_OFF = X + np.eye(1, X.size, 5, np.float32).reshape(X.shape)
NAN = np.where(X > 1, np.nan, X)


def save_both(actual, expected):
    for name, tensors in (("a", actual), ("e", expected)):
        tensors = tensors if isinstance(tensors, dict) else {"w": tensors}
        save_file({key: np.ascontiguousarray(v) for key, v in tensors.items()}, name)


def test_a_match_exits_0_and_says_what_was_compared(run):
    save_both({"w": X, "b": X[0]}, {"w": X, "b": X[0]})
    code, out, err = run("diff a e")
    assert (code, err) == (0, "")
    assert out.startswith("all 2 tensors match")
    assert out.splitlines()[-1].startswith("144 values compared in ")


def test_a_cast_with_zeroed_rows_names_that_tensor_alone(run):
    weights = {f"h.{n}.weight": X * (n + 1) for n in range(3)}
    cast = {key: weight.astype(ml_dtypes.bfloat16) for key, weight in weights.items()}
    cast["h.1.weight"][2:4] = 0
    save_both(cast, weights)
    code, out, _ = run("diff a e --ignore-dtype")
    assert code == 1
    assert "h.1.weight" in out and "h.0" not in out and "h.2" not in out
    assert "2 exact float32 -> bfloat16 casts" in out
    assert out.isascii() and "\x1b" not in out


def test_json_is_the_librarys_report(run):
    save_both({"w": NAN, "x": X}, {"w": X, "y": X[0]})
    result = run("diff a e --json")
    assert result.code == 1
    assert result.json == tm.compare(tm.load("a"), tm.load("e"), close=False).to_dict()


@pytest.mark.parametrize(
    ("flags", "actual", "expected", "without", "with_flags"),
    [
        ("--rtol 0.02", X * 1.01, X, 1, 0),
        ("--atol 0.2", X + 0.1, X, 1, 0),
        ("--close", np.nextafter(X, 9), X, 1, 0),
        ("--close", X * 1.01, X, 1, 1),
        ("--override 'w:close=true'", np.nextafter(X, 9), X, 1, 0),
        ("--ignore-dtype", np.nextafter(X, 9), X, 1, 1),
        ("--ignore-dtype --exact", X.astype(np.float16), X, 1, 1),
        ("--bitwise", X * 0, abs(X) * 0, 0, 1),
        ("--max-ulp 1", np.nextafter(X, 9), X, 1, 0),
        ("--max-rel-l2 0.02", X * 1.01, X, 1, 0),
        ("--outliers 0.01 --outlier-atol 2", ONE_OFF, X, 1, 0),
        ("--no-equal-nan", NAN, NAN, 0, 1),
        ("--override 'w*:rtol=0,atol=2'", ONE_OFF, X, 1, 0),
        ("--override 'w: check-dtype = False'", X.astype(np.float16), X, 1, 0),
        ("--ignore-dtype", X.astype(np.float16), X, 1, 0),
        ("--flatten", X.ravel(), X, 1, 0),
        ("--include w --include v", {"w": X, "v": X, "b": -X}, dict.fromkeys("wvb", X), 1, 0),
        ("--exclude 'b*'", {"w": X, "b": -X}, {"w": X, "b": X}, 1, 0),
        (r"--rename-keys '^m\.(?=w)(.)=\1'", {"m.w": X}, X, 1, 0),
        ("--ignore-missing", X, {"w": X, "b": X}, 1, 0),
        ("--ignore-missing", {"w": X, "b": X}, X, 1, 1),
        ("--ignore-unexpected", {"w": X, "b": X}, X, 1, 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_flag_changes_the_verdict(run, flags, actual, expected, without, with_flags):
    save_both(actual, expected)
    assert run("diff a e").code == without
    assert run(f"diff a e {flags}").code == with_flags


def test_every_option_that_suits_files_has_a_flag():
    flagless = Keywords.__annotations__.keys() - inspect.signature(commands.diff).parameters.keys()
    assert flagless == {"check_device", "msg", "executor"}  # --scheduler makes the executor.


def test_mask_and_baseline_come_from_files(run):
    save_both(ONE_OFF, X)
    np.save("mask.npy", np.arange(16) != 5)
    save_file({"w": X + (ONE_OFF - X) / 1.5}, "loose")
    save_file({"w": X + (ONE_OFF - X) / 10}, "tight")
    codes = [run(f"diff a e {f}").code for f in ("--mask mask.npy", "--baseline loose")]
    assert codes == [0, 0]
    assert run("diff a e --baseline tight").code == 1


def test_names_label_the_axes_and_align_pairs_them(run):
    save_both(ONE_OFF, X)
    assert "[row=0, col=5]" in run("diff a e --names row,col").out
    tm.save({"w": tm.Tensor(X.T, "col row")}, "a.safetensors")
    tm.save({"w": tm.Tensor(X, "row col")}, "e.safetensors")
    assert [run(f"diff a.safetensors e.safetensors {f}").code for f in ("", "--align")] == [1, 0]


def test_check_stride(run):
    np.save("a.npy", np.asfortranarray(X))
    np.save("e.npy", X)
    assert [run(f"diff a.npy e.npy {f}").code for f in ("", "--check-stride")] == [0, 1]


def test_a_pytorch_file_against_a_folder(run):
    torch.save({"layer": {"w": torch.from_numpy(X)}}, "a.pt")
    tm.save({"layer.w": X}, "e/")
    assert run("diff a.pt e --exact").code == 0


def test_all_gives_every_failure_in_full(run):
    save_both(dict.fromkeys("abcd", ONE_OFF), dict.fromkeys("abcd", X))
    assert run("diff a e").out.count("    worst ") == 1
    assert run("diff a e --all").out.count("    worst ") == 4


def test_all_lists_the_tensors_that_match(run):
    save_both({"w": X, "h": X.astype(np.float16)}, {"w": X, "h": X, "b": X[0]})
    lines = run("diff a e --all --ignore-dtype --ignore-missing").out.splitlines()
    assert "  MATCH    w  float32[8, 16]: identical" in lines
    assert any(line.startswith("  MATCH    h") and line.endswith(" cast") for line in lines)
    assert "  IGNORED  b  float32[16]: only in expected" in lines


def test_close_is_named_only_if_it_would_accept_every_value(run):
    save_both({"w": np.nextafter(X, 9), "b": X}, {"w": X, "b": X})
    assert "within its dtype's tolerance; to accept that: --close" in run("diff a e").out
    assert "--close" not in run("diff a e --rtol 1e-12").out
    save_both({"w": np.nextafter(X, 9), "b": ONE_OFF}, {"w": X, "b": X})
    assert "--close" not in run("diff a e").out


def test_the_summary_names_the_frozen_and_the_broken_tensors(run):
    before = {f"h.{n}.{name}": X + n for n in range(6) for name in ("q", "k", "v", "norm")}
    after = {key: value if "norm" in key else value * 1.01 for key, value in before.items()}
    save_both(after | {"embed": X, "h.3.q": NAN}, before | {"embed": X})
    lines = run("diff a e").out.splitlines()
    assert "the differences: 17 changed, 1 with NaN or inf (h.3.q)" in lines
    assert "the others match: 7 identical (embed, 6 of h.*.norm)" in lines


def test_the_summary_names_a_frozen_half_and_a_tensor_that_moved_far(run):
    before = {f"h.{n}.{name}": X + n for n in range(6) for name in ("attn", "mlp")}
    after = {key: value if "attn" in key else value * 1.001 for key, value in before.items()}
    save_both(after | {"h.2.mlp": -X}, before)
    lines = run("diff a e").out.splitlines()
    assert "the differences: 5 changed, 1 changed far more (h.2.mlp)" in lines
    assert "the others match: 6 identical (6 of h.*.attn)" in lines


def test_html_is_written_and_never_over_other_files(run, tmp_path):
    save_both(ONE_OFF, X)
    assert run("diff a e --html page.html").code == 1
    assert "<html" in (tmp_path / "page.html").read_text()
    before = (tmp_path / "a").read_bytes()
    assert run("diff a e --html a").code == 2
    assert (tmp_path / "a").read_bytes() == before


def test_first_divergence_names_the_layer(run):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4))).eval()
    tm.save(tm.record(model, torch.from_numpy(X)), "e.safetensors")
    model[2].weight.data *= 1.05
    tm.save(tm.record(model, torch.from_numpy(X)), "a.safetensors")
    result = run("diff a.safetensors e.safetensors --first-divergence --json")
    assert (result.code, result.json["first_divergence"]) == (1, "2")
    assert run("diff e.safetensors e.safetensors --first-divergence").code == 0


class TestRawDumps:
    IMAGE = np.arange(120, dtype=np.float16).reshape(2, 3, 4, 5)

    @pytest.fixture(autouse=True)
    def files(self, run):
        np.save("e.npy", self.IMAGE)
        self.IMAGE.tofile("plain.bin")
        self.IMAGE.transpose(0, 2, 3, 1).tofile("nhwc.bin")

    @pytest.mark.parametrize(
        "line",
        [
            "plain.bin e.npy",
            "nhwc.bin e.npy --layout NHWC",
            "e.npy nhwc.bin --layout NHWC",
            "e.npy nhwc.bin --expected-layout NHWC",
            "nhwc.bin plain.bin --dtype fp16 --shape 2,3,4,5 --actual-layout NHWC",
            "plain.bin plain.bin --actual-dtype float16 --expected-shape 2x60",
        ],
    )
    def test_hints_reach_their_side(self, run, line):
        assert run(f"diff {line}").code == 0

    def test_a_wrong_layout_differs(self, run):
        assert run("diff nhwc.bin e.npy").code == 1
        assert run("diff nhwc.bin e.npy --layout NHWC --check-layout").code == 1

    def test_a_size_that_does_not_fit_is_an_error(self, run):
        code, _, err = run("diff plain.bin e.npy --dtype float32")
        assert code == 2 and "480" in err and "240" in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("diff nowhere e", "nowhere: No such file"),
        ("diff a short.safetensors", "short.safetensors: cut short"),
        ("show notes.txt", "notes.txt: not in any known format"),
        ("diff a", "EXPECTED"),
        ("diff a e --rtoll 1", "--rtol"),
        ("diff a e --rtol 1,5", "--rtol"),
        ("diff a e --rtol -1", "rtol must be"),
        ("diff a e --atol nan", "atol must be"),
        ("diff a e --exact --atol 0.1", "--exact"),
        ("diff a e --exact --close", "--exact"),
        ("diff a e --outliers 0.1", "outlier_atol"),
        ("diff a e --rename-keys module", "REGEX=NEW"),
        ("diff a e --rename-keys '(=x'", "regular expressions"),
        ("diff a e --override atol=1", "GLOB:OPTION=VALUE"),
        ("diff a e --override w:atoll=1", "did you mean atol"),
        ("diff a e --override w:mask=m.npy", "--mask"),
        ("diff a e --include nothing", "nothing to compare"),
        ("diff a e --mask nowhere", "nowhere: No such file"),
        ("diff a e --html nowhere/page.html", "nowhere/page.html"),
        ("diff 'new\nline\x1b[2J' e", r"new\nline\x1b[2J"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(run, tmp_path, line, cause):
    save_both(X, X)
    (tmp_path / "short.safetensors").write_bytes((tmp_path / "a").read_bytes()[:-9])
    (tmp_path / "notes.txt").write_text("These are not tensors.")
    code, out, err = run(line)
    assert (code, out) == (2, "")
    assert err.startswith("tensormatch: ") and err.count("\n") == 1 and cause in err
    assert "unexpected" not in err


@pytest.mark.parametrize("raised", [AssertionError, MemoryError, EOFError, OSError])
def test_an_unforeseen_exception_never_exits_1(run, monkeypatch, raised):
    def fail(*_):
        raise raised

    monkeypatch.setattr("tensormatch.cli.diffing.load_pair", fail)
    code, _, err = run("diff a e")
    assert code == 2 and "TENSORMATCH_DEBUG" in err and "Traceback" not in err
    monkeypatch.setenv("TENSORMATCH_DEBUG", "1")
    assert "Traceback" in run("diff a e").err


def test_html_never_follows_a_link_onto_an_input(run, tmp_path):
    tm.save(np.ones(2), "a.npy")
    before = (tmp_path / "a.npy").read_bytes()
    (tmp_path / "soft.html").symlink_to("a.npy")
    (tmp_path / "hard.html").hardlink_to("a.npy")
    for page in ("soft.html", "hard.html"):
        assert run(f"diff a.npy a.npy --html {page}").code == 2
    assert run("diff . . --html hard.html").code != 2
    assert (tmp_path / "a.npy").read_bytes() == before


def test_a_file_that_changes_during_its_last_read_exits_2(run, monkeypatch):
    for name in ("a.npy", "e.npy"):
        np.save(name, np.ones(1000))

    def report_then_rewrite(*arguments, real=diffing.full_report):
        report = real(*arguments)
        np.save("a.npy", np.zeros(1001))
        return report

    monkeypatch.setattr(diffing, "full_report", report_then_rewrite)
    code, _, error = run("diff a.npy e.npy")
    assert code == 2 and "a.npy: the file has changed" in error
