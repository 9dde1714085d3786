"""A map accounts for every value, stays lazy, and traces a failure to its source."""

import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from pairing import layouts

import tensormatch as tm

pytestmark = pytest.mark.filterwarnings("ignore:.*compared with its own memory")

Q, K, V = np.random.default_rng(0).normal(size=(3, 16, 32)).astype(np.float32)
SOURCES = {"q": Q, "k": K, "v": V}


def rules(*tables, **fields):
    return {"format": 1, "rule": list(tables), **fields}


FUSE = rules({"actual": "qkv", "expected": ["q", "k", "v"]})


def statuses(report):
    return {entry.path: entry.status for entry in report.entries}


def test_tensors_that_no_rule_takes_keep_their_keys():
    actual = {"qkv": np.concatenate([Q, K, V]), "same": Q, "new": K}
    report = tm.compare(actual, SOURCES | {"same": Q, "old": V}, map=FUSE)
    assert statuses(report) == {
        "qkv": "match",
        "same": "match",
        "new": "unexpected",
        "old": "missing",
    }


def test_what_a_rule_leaves_is_missing_unless_it_is_zeros_or_dropped():
    top = {"actual": "top", "expected": "q", "take": {"axis": 0, "start": 0, "stop": 12}}
    report = tm.compare({"top": Q[:12]}, {"q": Q}, map=rules(top))
    assert statuses(report) == {"top": "match", "q[12:16, 0:32]": "missing"}
    tm.assert_equal({"top": Q[:12]}, {"q": np.pad(Q[:12], [(0, 4), (0, 0)])}, map=rules(top))
    report = tm.compare({"top": Q[:12]}, {"q": Q}, map=rules(top, drop=["q"]))
    assert report.ok and report.notes == ["the map drops 1 tensor, such as q"]


def test_drop_never_hides_a_built_tensor():
    with pytest.raises(tm.Error, match="the rules leave no such tensor"):
        tm.compare({"qkv": np.concatenate([Q, V, K])}, SOURCES, map=FUSE | {"drop": ["qkv"]})


def test_padding_must_be_zeros():
    pad = rules({"actual": "q", "expected": "q", "pad": [4, 0]})
    report = tm.compare({"q": np.concatenate([Q, K[:4]])}, {"q": Q}, map=pad)
    assert report.entries[0].notes == ["rows 16:20 should hold zeros"]


def test_every_replica_counts_on_either_side():
    spread = rules({"actual": "{rank}.w", "expected": "w", "sizes": {"rank": 3}})
    report = tm.compare({"0.w": Q, "1.w": K}, {"w": Q}, map=spread)
    assert statuses(report) == {"0.w": "match", "1.w": "differs", "2.w": "missing"}
    report = tm.compare(
        {"w": Q}, {"0.w": Q, "1.w": K}, map=rules({"actual": "w", "expected": "{r}.w"})
    )
    assert statuses(report) == {"w": "match", "w (from 1.w)": "differs"}


def test_a_built_key_does_not_hide_an_unused_namesake():
    assert not tm.all_equal({"k": Q}, {"q": Q, "k": K}, map=rules({"actual": "k", "expected": "q"}))


def test_a_gap_in_a_stack_is_named():
    stack = rules({"actual": "w", "expected": "{n}.w", "rearrange": "r c -> n r c"})
    with pytest.raises(tm.Error, match=r"expected has no tensor '1\.w'"):
        tm.compare({"w": np.stack([Q, V])}, {"0.w": Q, "2.w": V}, map=stack)


def test_filters_know_both_sides_keys():
    actual, expected = {"qkv": np.concatenate([Q, K, -V]), "w": Q}, SOURCES | {"w": Q}
    assert tm.all_equal(actual, expected, map=FUSE, exclude="qkv")
    assert tm.all_equal(actual, expected, map=FUSE, exclude=["q", "k", "v"])
    assert not tm.all_equal(actual, expected, map=FUSE, exclude="q")
    assert not tm.all_equal(actual, expected, map=FUSE, include="v")


def test_a_failure_says_what_its_rows_hold_instead():
    (entry,) = tm.compare({"qkv": np.concatenate([Q, V, K])}, SOURCES, map=FUSE).entries
    assert sorted(entry.causes[0].text.split("; ")) == [
        "rows 16:32 hold v, not k",
        "rows 32:48 hold k, not v",
    ]


def test_a_failure_names_the_rows_of_a_shard():
    shard = {"actual": "{rank}.qk", "expected": ["q", "k"], "sizes": {"rank": 2}, "groups": 2}
    shard["rearrange"] = "(rank row) col -> row col"
    actual = {
        f"{n}.qk": np.r_[Q[at : at + 4], K[:4], Q[at + 4 : at + 8], K[4:8]]
        for n, at in enumerate((0, 8))
    }
    entry = tm.compare(actual, {"q": Q, "k": K}, map=rules(shard)).entries[0]
    assert entry.notes == ["rows 4:8 12:16 should hold rows 8:16 of k"]
    assert entry.causes[0].text == "rows 4:8 12:16 hold rows 0:8 of k, not rows 8:16"


def test_a_step_that_was_left_out_is_not_called_a_move():
    (entry,) = tm.compare(
        {"q": Q}, {"q": Q}, map=rules({"actual": "q", "expected": "q", "add": 1})
    ).entries
    assert entry.causes[0].text == "it holds values of q, but without the rule's arithmetic"


def test_changed_values_are_not_blamed_on_a_source():
    wrong = np.concatenate([Q, K, V])
    wrong[20, 3] += 1
    (entry,) = tm.compare({"qkv": wrong}, SOURCES, map=FUSE).entries
    assert entry.notes == ["rows 16:32 should hold k"]
    assert "source" not in [cause.kind for cause in entry.causes]


def test_workers_build_their_own_parts(tmp_path):
    weights = layouts.decoder(bias=True)
    right = layouts.megatron(layouts.gemma(weights))
    wrong = layouts.swapped(right, "rank_00.lm_head", "rank_01.lm_head")
    for name, tensors in {"e": weights, "right": right, "wrong": wrong}.items():
        tm.save(tensors, tmp_path / f"{name}.safetensors")
    expected, *actuals = (tm.load(tmp_path / f"{n}.safetensors") for n in ("e", "right", "wrong"))
    found = tm.infer_map(right, weights)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        reports = [tm.compare(each, expected, map=found, executor=executor) for each in actuals]
    assert [sum(not entry.ok for entry in report.entries) for report in reports] == [0, 2]


def test_no_built_tensor_is_ever_whole_in_memory():
    parts = np.random.default_rng(0).integers(0, 255, (2, 4096, 4096), np.uint8)
    rule = {"actual": "w", "expected": ["a", "b"], "concat": 1, "groups": 8, "sizes": {"d": 64}}
    rule["rearrange"] = "(head d) c -> c (d head)"
    moved = parts.reshape(2, 64, 64, 4096).transpose(3, 0, 2, 1).reshape(4096, 2, 8, -1)
    sides = {"w": moved.swapaxes(1, 2).reshape(4096, -1)}, dict(zip("ab", parts, strict=True))
    tm.assert_equal(*sides, map=rules(rule))  # The first run may load the compiler.
    tracemalloc.start()
    try:
        tm.assert_equal(*sides, map=rules(rule))
        assert tracemalloc.get_traced_memory()[1] < parts.nbytes / 2
    finally:
        tracemalloc.stop()
