import copy
import json
import pickle
import runpy
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from models import nets
from models.nets import chain
from torch import nn

import tensormatch as tm

X = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


def same(x):
    return x


def times(factor):
    return lambda x: x * factor


@pytest.mark.parametrize("build", [nets.encoder, nets.resnet])
def test_a_fault_in_any_layer_is_named_through_rounding_noise(build):
    model, inputs = build()
    reference = copy.deepcopy(model).double()
    for path in nets.weighted(model):
        report = tm.compare_models(nets.scaled(model, path), reference, inputs)
        assert report.first_divergence == path and not report.ok


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("build", [nets.encoder, nets.resnet])
def test_a_correct_port_in_another_type_is_within_noise(build, dtype):
    for seed in range(2):
        model, inputs = build(seed)
        report = tm.compare_models(copy.deepcopy(model).to(dtype), model, inputs)
        assert report.ok and report.first_divergence is None
        assert "within noise" in str(report) and f"{report.noise:.3g}" in str(report)
        assert ("rechecked in float32, where" in str(report)) == (dtype != torch.float64)


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("blocks.1.ln_2", "eps", 1e-4),
        ("blocks.2.mlp.1", "approximate", "tanh"),
        ("blocks.1.attn", "scale", 0.18),  # Its own code, between two of its children.
    ],
)
def test_subtle_faults(path, name, value):
    model, inputs = nets.encoder()
    port = copy.deepcopy(model)
    setattr(port.get_submodule(path), name, value)
    assert tm.compare_models(port, model.double(), inputs).first_divergence == path


@pytest.mark.parametrize("name", ["run.safetensors", "run.npz", "run"])
def test_a_saved_recording_tells_a_parents_fault_from_its_childs(name, tmp_path):
    model, inputs = nets.encoder()
    port, mask = copy.deepcopy(model), inputs["mask"]
    port.embed.register_forward_hook(lambda _, __, x: x * mask[..., None])
    saved = tm.record(model.double(), inputs, tmp_path / name)
    for path in nets.weighted(port):
        report = tm.compare_models(nets.scaled(port, path), saved, inputs, mask=mask)
        assert report.first_divergence == path
    port.blocks[1].attn.scale *= 1.02
    for sides in ((port, saved), (saved, port), (tm.record(port, inputs), saved)):
        report = tm.compare_models(*sides, inputs, mask=mask)
        assert report.first_divergence == "blocks.1.attn"


def test_rounding_after_exact_layers_is_no_jump():
    report = tm.compare_models(chain(same, lambda x: x * 3 / 3), chain(same, same), X)
    assert report.ok and report.layers[0].rel_l2 == 0 < report.layers[1].rel_l2


def test_a_slow_drift_is_a_divergence():
    steps = [times(1 + 1e-6 * 1.5**step) for step in range(16)]
    port, model = chain(*steps), chain(*[same] * 16)
    assert tm.compare_models(port, model, X).faulty == [str(step) for step in range(4, 16)]
    report = tm.compare_models(port, tm.record(model, X), X)
    assert not report.ok and "drifted" in report.reason


def test_a_drift_in_bfloat16_is_a_divergence_too():
    port, model = chain(*[times(1.012)] * 12), chain(*[same] * 12)
    assert len(tm.compare_models(port, model, X.bfloat16(), recheck=None).faulty) == 12
    assert not tm.compare_models(port, tm.record(model, X.bfloat16()), X.bfloat16()).ok


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_filled_in_values_hide_no_error(fill):
    def filled(factor):
        return chain(lambda x: (x * factor).masked_fill(x < 1, fill))

    assert tm.compare_models(filled(1.001), filled(1), X).first_divergence == "0"
    assert tm.compare_models(filled(1 + 1e-7), filled(1), X).ok


def test_one_wrong_value_is_not_lost_in_noise():
    def port(x):
        x = x.bfloat16()
        x[3, 5] += 1.5
        return x

    report = tm.compare_models(chain(port), chain(same), X)
    assert report.layers[0].rel_l2 < 0.016 and report.first_divergence == "0"
    assert report.entries[0].worst.at == (3, 5)


def test_a_lone_value_near_zero_is_no_jump():
    x = torch.tensor([1.0])
    assert tm.compare_models(chain(lambda x: x - 0.9899999), chain(lambda x: x - 0.99), x).ok
    assert not tm.compare_models(chain(lambda x: x - 0.98), chain(lambda x: x - 0.99), x).ok


@pytest.mark.parametrize(
    ("port", "reference"),
    [
        (torch.sqrt, abs),
        (torch.sqrt, torch.sqrt),
        (lambda x: x / 0, same),
        (times(0), times(1e-9)),
        (same, times(0)),
        (lambda x: x[:, 1:], same),
        (lambda x: x.argmin(1), lambda x: x.argmax(1)),
    ],
)
def test_other_divergences(port, reference):
    report = tm.compare_models(chain(same, port), chain(same, reference), X)
    assert report.first_divergence == "1" and not report.entries[0].ok
    assert report.layers[1].nonfinite == (not port(X).isfinite().all())
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["first_divergence"] == "1"
    assert "1 faulty module: 1" in str(report) and "1 faulty module: 1" in report.to_html()


def test_explicit_options_are_honored():
    model = chain(same, same, same)
    port = chain(times(1 + 2e-7), times(1.001), same)

    def first(**options):
        return tm.compare_models(port, model, X, **options).first_divergence

    assert first() == first(max_rel_l2=1e-4) == first(rtol=1e-5) == "1"
    assert first(rtol=0) == first(bitwise=True) == "0"
    assert first(rtol=0.01) is first(overrides={"1": {"rtol": 0.01}}) is first(include="0") is None
    assert tm.compare_models(chain(torch.sqrt), chain(torch.sqrt), X, equal_nan=True).ok
    assert not tm.compare_models(chain(torch.Tensor.double), chain(same), X, check_dtype=True).ok


def test_a_mask_applies_to_outputs_that_start_with_its_axes():
    model, inputs = nets.encoder()
    port, mask = copy.deepcopy(model), inputs["mask"]
    port.embed.register_forward_hook(lambda _, __, x: x * mask[..., None])
    assert tm.compare_models(port, model, inputs).first_divergence == "embed"
    assert tm.compare_models(port, model, inputs, mask=mask).ok
    faulty = nets.scaled(port, "blocks.2.ln_1")
    assert tm.compare_models(faulty, model, inputs, mask=mask).first_divergence == "blocks.2.ln_1"


def named(**functions):
    return nn.Sequential(OrderedDict({k: nets.Function(f) for k, f in functions.items()}))


def test_layers_pair_by_value_and_the_rest_are_listed():
    port, model = named(a=abs, extra=torch.neg, new=torch.cos), named(a=abs, old=torch.cos)
    report = tm.compare_models(port, model, X)
    assert report.ok and "only in actual: extra" in str(report)
    assert [layer.path for layer in report.layers] == ["a", "old", ""]
    port = named(a=abs, new=torch.sin)
    assert tm.compare_models(port, model, X, rename_keys={"new": "old"}).faulty == ["old"]
    assert not tm.compare_models(port, model, X).ok


def test_a_fault_beside_one_large_channel_is_found():
    def layer(gain, nudge):
        return chain(lambda x: torch.cat([1e4 * nudge * (1 + x[:, :1].abs()), x[:, 1:] * gain], 1))

    for expected in layer(1, 1), tm.record(layer(1, 1), X):
        assert tm.compare_models(layer(1.005, 1 + 1.2e-7), expected, X).faulty == ["0"]
        assert tm.compare_models(layer(1, 1 + 1.2e-7), expected, X).ok


def test_nan_is_blamed_only_where_it_starts():
    port, model = (
        chain(same, torch.sqrt, torch.sin, torch.cos),
        chain(same, abs, torch.sin, torch.cos),
    )
    assert tm.compare_models(port, model, X).faulty == ["1"]


def test_a_pattern_that_takes_most_layers_is_noticed():
    model, inputs = nets.encoder()
    with pytest.warns(tm.WeakCheckWarning, match="exclude leaves out 33 of"):
        assert tm.compare_models(model, model, inputs, exclude="blocks").ok
    port = nets.scaled(model, "blocks.1.mlp.0")
    assert not tm.compare_models(port, model, inputs, exclude="blocks").ok
    assert tm.compare_models(port, model, inputs, rename_keys={"blocks": "typo"}).faulty == [
        "blocks.1.mlp.0"
    ]


def test_a_fault_in_the_top_level_module_is_not_mistaken_for_none():
    report = tm.compare_models(nets.Function(torch.sin), nets.Function(torch.cos), X)
    for copied in report, pickle.loads(pickle.dumps(report)):
        assert copied.first_divergence and copied.first_divergence == ""
    assert json.dumps(report.to_dict()["first_divergence"]) == '""'
    assert all("module: the top-level" in x for x in (str(report), report.to_html()))


def test_an_exact_layer_of_a_narrow_type_excuses_no_later_error():
    narrow, wide = torch.Tensor.bfloat16, torch.Tensor.float
    port, model = chain(narrow, wide, times(1.01)), chain(narrow, wide, same)
    assert tm.compare_models(port, model, X).first_divergence == "2"
    report = tm.compare_models(chain(same, narrow, wide), chain(same, same, same), X)
    assert report.ok and "types differ in 1 output, first at 1: bfloat16" in str(report)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e25])
def test_errors_are_those_that_compare_gives(dtype, scale):
    expected = (X * scale).to(dtype).nan_to_num(posinf=1, neginf=2).T
    actual, mask = (expected * 1.03).contiguous(), torch.arange(256) % 3 > 0
    ours = tm.compare_models(chain(lambda _: actual), chain(lambda _: expected), X, mask=mask)
    theirs = tm.compare(actual, expected, mask=mask[:, None]).entries[0]
    [own] = [entry for entry in ours.entries if entry.path == "0"]
    for name in "count", "max_abs", "rel_l2", "cosine":
        found, wanted = (getattr(entry, name) or 0 for entry in (own, theirs))
        assert found == pytest.approx(wanted, rel=1e-5, abs=0)


def test_the_page_tells_the_fault_from_what_follows_it():
    port, model = chain(same, times(2), abs), chain(same, same, abs)
    page = tm.compare_models(port, model, X).to_html()
    assert page.count('<section class="failure"') == 1 and "Each layer&#x27;s own" in page.replace(
        "'", "&#x27;"
    )
    assert "within noise" in tm.compare_models(chain(torch.Tensor.half), chain(same), X).to_html()


def test_side_outputs_are_listed_but_the_first_must_be_there():
    port, model = chain(abs, lambda x: (x,)), chain(abs, lambda x: {"a": x, "b": -x})
    report = tm.compare_models(port, model, X)
    assert report.ok and "only in expected: the output b" in str(report)
    assert "only in actual: the output b" in str(tm.compare_models(model, port, X))
    assert not tm.compare_models(chain(abs, lambda x: (-x, x)), model, X).ok
    assert not tm.compare_models(chain(abs, lambda x: (x, -x[1:])), model, X).ok
    lacking = chain(abs, lambda x: {"b": -x})
    assert "only one model has the output a" in str(tm.compare_models(lacking, model, X))
    assert tm.compare_models(lacking, model, X, exclude="a").ok
    assert tm.compare_models(lacking, model, X, ignore_missing=True).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "*"}, "nothing to compare"),
        ({"mask": torch.ones(5, 5)}, "no output starts with"),
        ({"mask": torch.zeros(64)}, "false everywhere"),
        ({"mask": {"a": X, "b": X}}, "one tensor"),
        ({"overrides": {"z": {"atol": 1}}}, "matches no layer"),
        ({"include": ["a", "typo"]}, "'typo' matches no layer"),
        ({"baseline": X}, "takes no baseline"),
        ({"map": "rules.toml"}, "map|rules"),
        ({"recheck": "float16"}, "recheck must be"),
        ({"atoll": 1}, "did you mean atol"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tm.Error, match=message):
        tm.compare_models(named(a=abs), named(a=abs), X, **options)


def test_the_faulty_layer_gets_where_and_why():
    def unwritten(x):
        x = x * 3 / 3
        x[60:] = 0
        return x

    entry = tm.compare_models(chain(same, unwritten), chain(same, same), X).entries[0]
    assert entry.path == "1" and [(w.axis, w.ranges) for w in entry.where] == [(0, [(60, 64)])]
    assert any(cause.verified for cause in entry.causes)


def test_the_example(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/find_faulty_layer.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "within noise" in printed and printed.count("modules: 1.norm2, 2.activation") == 2
