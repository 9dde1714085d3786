"""Right weights do not excuse a config that contradicts them, or wrong scales for activations."""

import copy
import math

import pytest
import torch
from formats.quantized import quantizers as q
from formats.writers import not_matching, refused

import tensormatch as tm

WEIGHT = q.weights(64, 128)
STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


def fp8(inputs=STATIC, strategy="tensor", **settings):
    """Two layers with scales for their inputs."""
    made = q.compressed(WEIGHT, "float-quantized", num_bits=8, type="float", strategy=strategy)
    config = stating(made.config, **settings)
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = inputs
    parts = made.tensors | ({"input_scale": torch.tensor([0.02])} if inputs == STATIC else {})
    return {f"{i}.fc.{key}": part.clone() for i in range(2) for key, part in parts.items()}, config


def stating(config, **settings):
    return {"quantization_config": copy.deepcopy(config["quantization_config"]) | settings}


def written(folder, tensors, config):
    return tm.load(q.write_model(folder, tensors, config, prefix=""))


def against_the_original(tensors, config):
    original = {f"{i}.fc.weight": WEIGHT for i in range(2)}
    return tm.compare(written("model", tensors, config), original, check_dtype=False)


@pytest.mark.parametrize("key", ["1.fc.input_scale", "1.k_scale"])
@pytest.mark.parametrize("value", [0.0, -1.0, math.nan, math.inf])
def test_a_scale_for_activations_must_be_positive(key, value):
    tensors, config = fp8()
    assert against_the_original(tensors | {key: torch.ones(1)}, config).ok
    report = against_the_original(tensors | {key: torch.tensor([value])}, config)
    assert not report.ok and "must be positive" in str(report)


def test_the_summary_counts_a_layer_that_was_left_unquantized():
    tensors, config = fp8(inputs=None)
    assert "not quantized" not in str(against_the_original(tensors, config))
    tensors = {key: part for key, part in tensors.items() if key.startswith("0.")}
    tensors["1.fc.weight"] = WEIGHT
    assert "quantizes 1.fc too" in str(against_the_original(tensors, config))
    report = against_the_original(tensors, stating(config, ignore=["1.fc"]))
    assert report.ok and "not quantized: 1 of 2 matrices (1.fc.weight)" in str(report)


@pytest.mark.parametrize(
    ("pattern", "ok"), [("re:.*fc$", False), ("re:.*gate$", True), ("re:(", True)]
)
def test_a_pattern_may_exclude_a_layer(pattern, ok):
    assert against_the_original(*fp8(ignore=[pattern])).ok == ok


@pytest.mark.parametrize(
    ("plain", "targets", "ignore", "ok"),
    [
        ("2.fc", ["Linear"], ["re:.*gate$"], False),
        ("2.fc", ["Linear"], ["Router"], False),
        ("lm_head", ["Linear"], ["Router", "re:.*gate$"], False),
        ("2.fc 3.fc", ["Linear"], ["2.fc"], False),
        ("2.fc 3.fc", ["Linear"], ["re:[23].fc"], True),
        ("2.fc", ["Linear"], ["renamed.2.fc"], True),
        ("2.fc 3.fc", ["Linear"], ["renamed.2.fc"], False),
        ("vision.fc", ["Linear"], ["re:model.vision.*"], True),
        ("vision.fc", ["Linear"], ["VisionLinear"], True),
        ("0.gate embed", ["Linear"], [], True),
        ("2.fc", ["re:.*fc"], [], False),
        ("2.fc", [r"re:^(?:0|1)\.fc\Z"], [], True),
        ("2.fc", ["0.fc"], [], False),
        ("2.fc", ["model.0.fc", "model.1.fc"], [], True),
    ],
)
def test_the_config_must_say_which_layers_are_quantized(plain, targets, ignore, ok):
    tensors, config = fp8(ignore=ignore)
    config["quantization_config"]["config_groups"]["group_0"]["targets"] = targets
    others = {f"{name}.weight": WEIGHT.clone() for name in plain.split()}
    original = {f"{i}.fc.weight": WEIGHT for i in range(2)} | others
    model = written("model", tensors | others, config)
    assert tm.compare(model, original, check_dtype=False).ok == ok


@pytest.mark.parametrize(
    ("format", "bits", "said_format", "said_bits", "reason"),
    [
        ("int-quantized", 8, "pack-quantized", 8, "has unpacked codes"),
        ("pack-quantized", 8, "int-quantized", 8, "has packed codes"),
        ("int-quantized", 8, "int-quantized", 4, "more than the 4 bits"),
        ("int-quantized", 4, "int-quantized", 4, None),
        ("pack-quantized", 4, "mixed-precision", 4, None),
    ],
)
def test_the_config_must_say_how_codes_are_stored(format, bits, said_format, said_bits, reason):
    made = q.compressed(WEIGHT, format, num_bits=bits, strategy="channel")
    config = stating(made.config, format=said_format)
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["num_bits"] = said_bits
    tensors = {f"{i}.fc.{k}": part.clone() for i in range(2) for k, part in made.tensors.items()}
    report = against_the_original(tensors, config)
    assert reason in str(report) and not report.ok if reason else report.ok


@pytest.mark.parametrize(
    ("config", "ok"),
    [
        (fp8()[1], False),
        (q.fp8_rows(WEIGHT).config, False),
        (q.gptq(WEIGHT).config, False),
        (q.method("bitsandbytes", load_in_8bit=True), False),
        (q.method("fp8"), True),
        (q.method("mxfp4", dequantize=True), True),
        (q.method("compressed-tensors", kv_cache_scheme=STATIC), True),
        (q.method("modelopt", quant_algo=None, kv_cache_quant_algo="FP8"), True),
        ({"quantization": {"group_size": 32, "bits": 4}}, True),
    ],
)
def test_a_dequantized_folder_must_drop_its_scheme(config, ok):
    written("original", {"fc.weight": WEIGHT}, {})
    model = written("model", {"fc.weight": WEIGHT}, config)
    for original in ("original", "original/model.safetensors"):
        report = tm.compare(model, tm.load(original))
        assert report.ok == ok == ("no weight is stored so" not in str(report))
        assert "not compared" not in str(report)
    assert not not_matching("model", "model")
    assert not not_matching("model", "original", exclude="config")


@pytest.mark.parametrize(("status", "ok"), [("frozen", True), ("compressed", False)])
def test_plain_weights_with_scales_are_not_compressed(status, ok):
    tensors, config = fp8(None, quantization_status=status)
    plain = {f"{i}.fc.weight": WEIGHT.clone() for i in range(2)}
    model = written("model", tensors | plain, config)
    assert tm.compare(model, written("original", plain, {})).ok == ok


@pytest.mark.parametrize(
    ("architecture", "ignore", "stored", "ok"),
    [
        ("LlamaForCausalLM", [], "", False),
        ("LlamaForCausalLM", ["re:.*gate$", "embed"], "", False),
        ("LlamaForCausalLM", ["lm_head"], "", True),
        ("LlamaForCausalLM", ["re:.*lm_head"], "", True),
        ("LlamaModel", [], "", True),
        ("WhisperForConditionalGeneration", ["proj_out"], "", True),
        ("WhisperForConditionalGeneration", ["proj_out"], "proj_out", True),
    ],
)
def test_a_tied_output_layer_must_be_ignored(architecture, ignore, stored, ok):
    tensors, config = fp8(ignore=ignore)
    plain = {f"{name}.weight": q.weights(10, 128) for name in ("embed", *stored.split())}
    config |= {"architectures": [architecture], "vocab_size": 10}
    original = {f"{i}.fc.weight": WEIGHT for i in range(2)} | plain
    report = tm.compare(written("model", tensors | plain, config), original, check_dtype=False)
    assert report.ok == ok == ("quantizes lm_head too" not in str(report))


def test_a_static_scheme_needs_its_scales():
    assert against_the_original(*fp8(STATIC | {"dynamic": True})).ok
    tensors, config = fp8(kv_cache_scheme=STATIC)
    assert "no k_scale" in str(against_the_original(tensors, config))
    tensors["0.k_scale"] = torch.ones(1)
    assert against_the_original(tensors, config).ok
    del tensors["1.fc.input_scale"]
    assert "no scale for its inputs" in str(against_the_original(tensors, config))


@pytest.mark.parametrize(
    ("made", "settings", "reason"),
    [
        (q.gptq(WEIGHT, desc_act=True), {"desc_act": False}, "desc_act is false"),
        (q.gptq(WEIGHT, sym=False), {"sym": True}, "symmetric"),
        (q.gptq(WEIGHT), {"dynamic": {"-:.*fc": {}}}, "excludes it"),
        (q.awq(WEIGHT), {"zero_point": False}, "symmetric"),
        (q.gptq(WEIGHT, group_size=-1), {"group_size": 32}, "group_size is 32"),
        (q.fp8_rows(WEIGHT), {"modules_to_not_convert": ["fc"]}, "excludes it"),
        (q.fp8_rows(WEIGHT), {"weight_block_size": [64, 32]}, "no blocks"),
        (
            q.bnb_4bit(WEIGHT, quant_type="nf4"),
            {"load_in_4bit": False, "load_in_8bit": True},
            "says load_in_8bit",
        ),
        (q.bnb_8bit(WEIGHT), {"load_in_4bit": True, "load_in_8bit": False}, "says load_in_4bit"),
    ],
)
def test_a_config_that_contradicts_the_parts(made, settings, reason):
    model = tm.load(q.write_model("model", made.tensors, stating(made.config, **settings)))
    report = tm.compare(model, {"fc.weight": WEIGHT}, check_dtype=False, max_rel_l2=0.5)
    assert not report.ok and reason in str(report)
    assert tm.all_equal(model, tm.load("model"))


@pytest.mark.parametrize(
    ("name", "block", "layer", "ok"),
    [
        ("fp8", (32, 64), "fc", False),
        ("fp8", None, "fc", True),
        ("fp8", (1, 32), "fc", True),
        ("fp8", (32, 64), "embed", True),
        ("fbgemm_fp8", (32, 64), "fc", True),
    ],
)
def test_fp8_tiles_need_their_scales_under_the_name_that_loaders_read(name, block, layer, ok):
    tensors, config, _ = q.fp8_blocks(WEIGHT, block)
    config, prefix = stating(config, quant_method=name), f"{layer}."
    q.write_model("right", tensors, config, prefix)
    tensors["weight_scale"] = tensors.pop("weight_scale_inv")
    model = tm.load(q.write_model("model", tensors, config, prefix))
    report = tm.compare(model, {f"{layer}.weight": WEIGHT}, check_dtype=False)
    assert report.ok == ok == ("loaders read weight_scale_inv" not in str(report))
    assert tm.all_equal(model, tm.load("right")) == ok


@pytest.mark.parametrize(
    ("made", "setting"),
    [
        (q.bnb_4bit(WEIGHT, quant_type="nf4"), "llm_int8_skip_modules"),
        (q.fp8_blocks(WEIGHT), "modules_to_not_convert"),
    ],
)
@pytest.mark.parametrize(
    ("entry", "others", "ok"),
    [
        ("up_proj", {}, False),
        ("layers.10", {}, False),
        ("layers.10.mlp", {}, False),
        ("layers.1", {}, True),
        ("up", {}, True),
        ("mlp.up_proj", {}, True),  # Transformers 4 writes this, and loads it.
        ("layers.10", {"vision_config": {"depth": 2}}, True),
        ("up_proj", {"vision_config": {"depth": 2}}, False),
    ],
)
def test_a_skip_list_may_name_a_layer_by_its_last_word_or_an_ancestor(
    made, setting, entry, others, ok
):
    config = stating(made.config, **{setting: ["lm_head", entry]}) | others
    model = tm.load(q.write_model("model", made.tensors, config, "layers.10.mlp.up_proj."))
    report = tm.compare(model, {"layers.10.mlp.up_proj.weight": WEIGHT}, check_dtype=False)
    assert report.ok == ok == ("excludes it" not in str(report))


def test_a_module_may_be_listed_for_its_own_tensors():
    tensors, config, _ = q.fp8_blocks(WEIGHT)
    own = {"attn.sinks": torch.ones(4)}
    tensors = {f"attn.out.{key}": part for key, part in tensors.items()} | own
    model = written("model", tensors, stating(config, modules_to_not_convert=["attn"]))
    assert tm.compare(model, {"attn.out.weight": WEIGHT} | own, check_dtype=False).ok


@pytest.mark.parametrize(("stored", "stated"), [("tensor", "channel"), ("channel", "tensor")])
def test_the_config_must_state_the_strategy_of_the_scales(stored, stated):
    report = against_the_original(fp8(None, stored)[0], fp8(None, stated)[1])
    assert not report.ok and f"the strategy is {stated}" in str(report)


def mixed(schemes, targets):
    """A folder with the layers ``0.attn`` and ``0.mlp`` in two schemes, which have ``targets``."""
    tensors, groups = {}, {}
    for layer, made, target in zip(("0.attn", "0.mlp"), schemes, targets, strict=True):
        tensors |= {f"{layer}.{key}": part.clone() for key, part in made.tensors.items()}
        settings = made.config["quantization_config"]
        own = {"targets": [target], "format": settings["format"]}
        groups[layer] = settings["config_groups"]["group_0"] | own
    config = q.method("compressed-tensors", format="mixed-precision", config_groups=groups)
    return q.write_model("model", tensors, config, prefix="")


def ints(bits, format="pack-quantized"):
    return q.compressed(WEIGHT, format, num_bits=bits, strategy="channel")


BOTH = {"0.attn.weight": WEIGHT, "0.mlp.weight": WEIGHT}


@pytest.mark.parametrize(
    "targets",
    [
        ("re:.*attn", "re:.*mlp"),
        ("0.attn", "Linear"),
        ("Linear", "re:.*mlp"),
        ("re:.*", "0.mlp"),
        ("re:.*", "renamed.0.mlp"),
        ("re:.*", "re:(.*)*mlp"),
        ("Linear", "re:.*ffn"),
        ("Attention", "Linear"),
    ],
)
def test_each_layer_may_take_any_group_that_can_mean_it(targets):
    assert not not_matching(mixed([ints(8), ints(4)], targets), BOTH, check_dtype=False)


@pytest.mark.parametrize("targets", [("re:.*mlp", "re:.*attn"), ("Linear", "0.attn")])
def test_a_layer_must_fit_the_group_that_names_it(targets):
    refused(mixed([ints(8), ints(4)], targets), "'0.attn.weight'")
    folder = mixed([ints(8, "int-quantized"), ints(4, "int-quantized")], targets)
    assert "0.attn.weight" in not_matching(folder, BOTH, check_dtype=False)


@pytest.mark.parametrize("targets", [("0.attn", "Linear"), ("Linear", "re:.*mlp")])
def test_the_targets_tell_groups_apart_that_the_shapes_cannot(targets):
    folder = mixed([ints(8, "int-quantized"), ints(4, "int-quantized")], targets)
    assert not not_matching(folder, BOTH, check_dtype=False)


def test_one_layer_may_overrule_the_config():
    tensors, config, _ = q.gptq(WEIGHT, sym=False, desc_act=True)
    own = {"+:fc": {"sym": False, "desc_act": True}}
    q.write_model("model", tensors, stating(config, sym=True, desc_act=False, dynamic=own))
    assert not not_matching("model", {"fc.weight": WEIGHT}, check_dtype=False)


def test_equal_weights_with_another_scheme_for_activations():
    written("w8a8", *fp8(STATIC | {"dynamic": True}))
    written("w8a16", *fp8(None))
    written("by_row", *fp8(None, "channel"))
    assert not_matching("w8a16", "w8a8") == {"config.quantization_config.input_activations"}
    assert not not_matching("w8a16", "w8a8", exclude="config")
    assert not not_matching("by_row", "w8a8", check_dtype=False)


def test_scales_that_both_sides_have_need_partners():
    tensors, config = fp8()
    tensors |= {f"{i}.k_scale": torch.ones(1) for i in range(2)}
    original = written("original", tensors, config)
    written("lost", {key: part for key, part in tensors.items() if key != "1.k_scale"}, config)
    assert not_matching("lost", "original") == {"1.k_scale"}

    port = {key.replace("fc", "up"): part for key, part in tensors.items()}
    found = tm.infer_map(written("port", port, config), original)
    faulty = written("faulty", port | {"1.up.input_scale": torch.ones(1)}, config)
    assert found and not tm.all_equal(faulty, original, map=found)
    assert not tm.infer_map(faulty, original)


def test_a_layer_that_one_side_left_unquantized_has_no_scale():
    tensors, config = fp8()
    written("all", tensors, config)
    first = {key: part for key, part in tensors.items() if key.startswith("0.")}
    written("some", first | {"1.fc.weight": WEIGHT}, stating(config, ignore=["1.fc"]))
    assert not not_matching("all", "some", check_dtype=False)


@pytest.mark.parametrize(("factor", "passes"), [(10, True), (100, False)])
def test_one_row_that_is_nearly_all_zeros(factor, passes):
    tensors, config, _ = q.compressed(WEIGHT, "int-quantized", num_bits=8, strategy="channel")
    tensors["weight_scale"][5] *= factor
    codes = (WEIGHT.float() / tensors["weight_scale"]).round().clamp(-128, 127)
    q.write_model("model", tensors | {"weight": codes.to(torch.int8)}, config)
    assert bool(not_matching("model", {"fc.weight": WEIGHT}, check_dtype=False)) != passes


def test_mlx_may_not_switch_off_a_layer_that_is_quantized():
    tensors, config, _ = q.mlx(WEIGHT, bits=4, group_size=64)
    config = {"quantization": config["quantization"] | {"fc": False}}
    model = tm.load(q.write_model("model", tensors, config))
    assert "excludes it" in str(tm.compare(model, {"fc.weight": WEIGHT}, check_dtype=False))
