"""Every piece of advice is followed, as flags and as options, and must then give a match."""

import re

import ml_dtypes
import numpy as np
import pytest
from pairing import layouts

import tensormatch as tm
from tensormatch.engine import fingerprints

# The two sides share whichever arrays a test is not about.
pytestmark = pytest.mark.filterwarnings("ignore:.*its own memory:tensormatch.WeakCheckWarning")
ADVICE = re.compile(r"to .*?: (--.*)  \(in Python, (.*)\)")


def weights(*paths, shape=(6, 8), seed=0):
    rng = np.random.default_rng(seed)
    return {path: rng.normal(size=shape).astype(np.float32) for path in paths}


def renamed(tensors, old, new):
    return {re.sub(old, lambda _: new, path): tensor for path, tensor in tensors.items()}


def advice(report):
    notes = [*report.notes, *(note for entry in report.entries for note in entry.notes)]
    return [found.groups() for found in map(ADVICE.fullmatch, notes) if found]


def follow(run, actual, expected, given=""):
    """The flags that were suggested, after checking that they turn a failure into a match."""
    files = [
        f"{n}.{'safetensors' if isinstance(s, dict) else 'npy'}"
        for n, s in (("a", actual), ("e", expected))
    ]
    tm.save(actual, files[0])
    tm.save(expected, files[1])
    line = f"diff {' '.join(files)} {given}"
    first = run(f"{line} --all")
    flags = [found[1] for found in ADVICE.finditer(first.out)]
    assert first.code == 1
    assert run(f"{line} {' '.join(flags)}").code == 0, first.out
    if not given:
        options = {"rename_keys": {}, "exclude": []}
        for _, python in advice(tm.compare(actual, expected)):
            more = eval(f"dict({python})")
            options["rename_keys"] |= more.pop("rename_keys", {})
            options["exclude"] += [more.pop("exclude")] if "exclude" in more else []
            options |= more
        tm.assert_close(actual, expected, **options)
    return flags


MODEL = weights("wte.weight", *(f"h.{n}.attn.{p}.weight" for n in range(12) for p in "qkv"))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "params/", "a=(b) 'c'."])
def test_a_prefix_on_either_side(run, prefix):
    wrapped = renamed(MODEL, "^", prefix)
    assert len(follow(run, wrapped, MODEL)) == len(follow(run, MODEL, wrapped)) == 1


def test_the_wording_of_a_prefix():
    report = tm.compare(renamed(MODEL, "^", "module."), MODEL)
    assert report.notes == [
        r"to pair 37 paths despite the prefix 'module.' in actual: --rename-keys '^module\.='"
        r"  (in Python, rename_keys={'^module\\.': ''})"
    ]


def test_one_prefix_for_another_needs_no_equal_values():
    other = weights(*MODEL, seed=1)
    report = tm.compare(renamed(other, "^", "bert."), renamed(MODEL, "^", "model."))
    assert [flag for flag, _ in advice(report)] == [r"--rename-keys '^bert\.=model.'"]


def test_one_rule_covers_a_word_renamed_in_every_layer(run):
    biases = {f"h.{n}.attn.q.bias": np.zeros(6) for n in range(12)}
    flags = follow(run, renamed(MODEL | biases, r"attn\.q", "attention.query"), MODEL | biases)
    assert flags == [r"--rename-keys '\battention\.query\b=attn.q'"]


def test_a_rule_that_would_break_a_pair_is_not_suggested(run):
    expected = weights("a.old.w", "b.old.w", "c.new.w")
    assert len(follow(run, renamed(expected, "old", "new"), expected)) == 2


@pytest.mark.parametrize("name", ["other", "x=y", "back\\slash", "[0]*", "it's", "-dash"])
def test_equal_content_under_another_name(run, name):
    other = renamed(MODEL, "wte.weight", name)
    assert len(follow(run, other, MODEL)) == len(follow(run, MODEL, other)) == 1
    missing = next(e for e in tm.compare(other, MODEL).entries if e.status == "missing")
    assert missing.notes == [f"same values as the unexpected {name}"]


def test_a_cast_under_another_name(run):
    expected = weights("w", shape=(300, 200))
    (flag,) = follow(run, {"v": expected["w"].astype(ml_dtypes.bfloat16)}, expected)
    assert flag.endswith("--ignore-dtype")


@pytest.mark.parametrize("name", ["lm_head.weight", "head[0]"])
def test_a_tied_weight_saved_once(run, name):
    tied = MODEL | {name: MODEL["wte.weight"]}
    assert follow(run, MODEL, tied) == follow(run, tied, MODEL)
    assert "same values as wte.weight: a tied weight" in str(tm.compare(MODEL, tied))


def test_a_prefix_a_rename_and_a_tie_together(run):
    full = renamed(MODEL, "^", "transformer.") | {"lm_head.weight": MODEL["wte.weight"]}
    base = renamed(MODEL, r"h\.3\.attn\.k", "odd")
    assert len(follow(run, full, base)) == len(follow(run, base, full)) == 3


def test_advice_builds_on_the_renames_already_given(run):
    wrapped = renamed(MODEL, "^", "module.model.")
    assert len(follow(run, wrapped, MODEL, r"--rename-keys '^module\.='")) == 1
    assert (
        len(follow(run, renamed(MODEL, "wte", "emb"), MODEL, r"--rename-keys '^h\.=layer.'")) == 1
    )


def test_a_lone_array_against_a_file_of_keys(run):
    array = MODEL["wte.weight"]
    for keyed in ({"w": array}, MODEL):
        assert len(follow(run, array, keyed)) == len(follow(run, keyed, array)) == 1
    assert advice(tm.compare(array + 1, {"w": array}))


def test_content_alone_never_passes():
    swapped = MODEL | {"h.0.attn.q.weight": MODEL["h.0.attn.k.weight"]}
    swapped |= {"h.0.attn.k.weight": MODEL["h.0.attn.q.weight"]}
    wrapped = renamed(swapped, "^", "module.")
    assert len(advice(tm.compare(wrapped, MODEL))) == 1
    report = tm.compare(wrapped, MODEL, rename_keys={r"^module\.": ""})
    assert sum(not entry.ok for entry in report.entries) == 2


def after_all_advice(actual, expected):
    """The report once the suggested renames have been added, for as long as new ones come."""
    renames, count = {}, -1
    while count < len(renames):
        count, report = len(renames), tm.compare(actual, expected, rename_keys=renames)
        for _, python in advice(report):
            renames |= eval(f"dict({python})").get("rename_keys", {})
    return report


@pytest.mark.parametrize("layers", [2, 4])
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    "swap",
    [
        (),
        ("1.self_attn.k_proj", "1.self_attn.v_proj"),
        ("1.mlp.gate_proj", "1.mlp.up_proj"),
        ("layers.0.", "layers.1."),
        ("k_proj", "v_proj"),
    ],
)
def test_advice_pairs_a_right_file_and_never_hides_a_swap(swap, shift, layers):
    expected = layouts.decoder(layers=layers)
    actual = layouts.renamed(
        layouts.swapped(expected, *swap) if swap else expected,
        layouts.META_NAMES | {r"(?<=layers\.)\d": lambda found: str(int(found[0]) + shift)},
    )
    assert after_all_advice(actual, expected).ok == (not swap)


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "_fsdp_wrapped_module._checkpointed."])
def test_a_wrapper_inside_keys_needs_no_equal_values(run, wrapper):
    model = MODEL | {f"h.{n}.norm.weight": np.ones(6) for n in range(12)}
    wrapped = {re.sub(r"(?<=\d\.)", wrapper, path): tensor for path, tensor in model.items()}
    assert len(follow(run, wrapped, model)) == len(follow(run, model, wrapped)) == 1


@pytest.mark.parametrize("wanted", ["model", "ema"])
def test_the_values_choose_between_two_prefixes(wanted):
    both = {"model": MODEL, "ema": weights(*MODEL, seed=1)}
    for sides in ((both[wanted], both), (both, both[wanted])):
        assert [flag for flag, _ in advice(tm.compare(*sides))] == [
            rf"--rename-keys '^{wanted}\.='"
        ]


def test_no_exclusion_is_suggested_that_would_drop_more():
    expected = MODEL | {"head": MODEL["wte.weight"]} | weights("head.bias", seed=1)
    assert not advice(tm.compare(MODEL | weights("head.bias", seed=2), expected))


def test_an_inclusion_says_what_it_leaves_out():
    assert "and leave out 36 other paths" in str(tm.compare(MODEL["wte.weight"], MODEL))


def test_a_sample_alone_is_no_evidence():
    expected = weights("w", shape=(300, 200))
    near = expected["w"].copy()
    near[0, 0] += 1
    assert not advice(tm.compare({"v": near}, expected))


def test_constants_are_not_taken_for_ties_or_twins():
    zeros = np.zeros(8)
    assert not advice(tm.compare({"a": zeros}, {"a": zeros, "b": zeros}))
    assert not advice(tm.compare({"c": zeros, "d": zeros}, {"a": zeros, "b": zeros}))
    assert not advice(tm.compare({"c": zeros}, {"a": zeros, "b": zeros}))


def test_other_leaves_and_ignored_paths_get_no_advice():
    assert not advice(tm.compare({"a": "text", "n": None}, {"b": "text", "m": [1, 2]}))
    tied = MODEL | {"head": MODEL["wte.weight"]}
    assert not advice(tm.compare(MODEL, tied, ignore_missing=True))


def test_scans_stay_in_proportion_among_near_twins(monkeypatch):
    scans, same = [], fingerprints._same
    monkeypatch.setattr(fingerprints, "_same", lambda *sides: scans.append(1) or same(*sides))
    rows = np.tile(np.arange(500.0), (2, 300, 1))
    rows[:, :, 0] = np.arange(600).reshape(2, 300)
    sides = [{f"{side}{n}": row for n, row in enumerate(rows[i])} for i, side in enumerate("ae")]
    assert not advice(tm.compare(*sides))
    assert 0 < len(scans) <= 3 * 300


@pytest.mark.parametrize("seed", range(25))
def test_advice_for_random_renames_always_leads_to_a_match(run, seed):
    rng = np.random.default_rng(seed)
    words = ["a", "b", "c", "0", "1"]
    paths = sorted({".".join(rng.choice(words, 3)) + ".w" for _ in range(12)})
    expected = weights(*paths, seed=seed)
    old, new = rng.choice(words), rng.choice(["x", "y.z"])
    chance, prefix = rng.choice([0.5, 1]), rng.choice(["m.", "m.n."])
    actual = {
        prefix + (path.replace(old, new) if rng.random() < chance else path): tensor
        for path, tensor in expected.items()
    }
    assert follow(run, *((actual, expected) if seed % 2 else (expected, actual)))


def test_layers_that_are_numbered_in_another_style_take_one_rule(run):
    assert len(follow(run, {k.replace("h.", "h_"): v for k, v in MODEL.items()}, MODEL)) == 1


@pytest.mark.parametrize("layer", ["blocks.0.", "h_0."])
def test_a_layer_is_not_dropped_to_pair_its_norm_with_the_models(layer):
    inner = weights("norm.weight", "q.weight", "k.weight", "v.weight")
    expected = renamed(inner, "^", "layers.0.") | weights("norm.weight", seed=1)
    actual = renamed(inner, "^", layer)
    rules = {}
    for _, python in advice(tm.compare(actual, expected)):
        rules |= eval(f"dict({python})")["rename_keys"]
    report = tm.compare(actual, expected, rename_keys=rules)
    assert [(e.path, e.status) for e in report.entries if not e.ok] == [("norm.weight", "missing")]
