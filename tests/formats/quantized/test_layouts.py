"""Every layout decodes as its own library does, passes when right, and fails when damaged."""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import torch
from formats.quantized import quantizers as q
from formats.writers import check_view, not_matching, refused
from safetensors.torch import save_file

import tensormatch as tm

PACKED = partial(q.compressed, format="pack-quantized", strategy="group", group_size=32)
INTS = partial(q.compressed, format="int-quantized", num_bits=8)
FLOATS = partial(q.compressed, format="float-quantized", num_bits=8, type="float")
MX = partial(q.compressed, type="float", strategy="group", group_size=32, scale_dtype=torch.uint8)
NVFP4 = {"type": "float", "num_bits": 4, "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
LAYOUTS = {
    "fp8-32x64": q.fp8_blocks,
    "fp8-40x48 ragged": partial(q.fp8_blocks, block=(40, 48)),
    "fp8-ue8m0-32x64": partial(q.fp8_blocks, scale_fmt="ue8m0"),
    "fp8-tensor": partial(q.fp8_blocks, block=None),
    "fp8-channel": q.fp8_rows,
    **{f"ct-int{bits}-g32": partial(PACKED, num_bits=bits) for bits in (2, 3, 4, 8)},
    **{f"ct-asym-int{b}-g32": partial(PACKED, num_bits=b, symmetric=False) for b in (3, 4, 8)},
    "ct-asym-int4-tensor": partial(
        PACKED, num_bits=4, symmetric=False, strategy="tensor", group_size=None
    ),
    "ct-int8-channel": partial(INTS, strategy="channel"),
    "ct-asym-int8-channel": partial(INTS, strategy="channel", symmetric=False),
    "ct-int4-g64 in bytes": partial(INTS, num_bits=4, strategy="group", group_size=64),
    "ct-fp8-tensor": partial(FLOATS, strategy="tensor"),
    "ct-fp8-channel": partial(FLOATS, strategy="channel"),
    "ct-fp8-32x64": partial(FLOATS, strategy="block", block_structure=[32, 64]),
    "ct-nvfp4-g16": partial(
        q.compressed, format="nvfp4-pack-quantized", strategy="tensor_group", **NVFP4
    ),
    "ct-mxfp4-g32": partial(MX, format="mxfp4-pack-quantized", num_bits=4),
    "ct-mxfp6-g32": partial(MX, format="mxfp6-pack-quantized", num_bits=6),
    "ct-mxfp8-g32": partial(MX, format="mxfp8-quantized", num_bits=8),
    **{f"gptq-int{bits}-g32": partial(q.gptq, bits=bits) for bits in (2, 3, 4, 8)},
    "gptq-int4-channel": partial(q.gptq, group_size=-1),
    "gptq-int4-g96 ragged": partial(q.gptq, group_size=96),
    "gptq-asym-int4-g32-actorder": partial(q.gptq, sym=False, desc_act=True),
    "gptq-asym-int2-g32": partial(q.gptq, bits=2, sym=False),
    "gptq-asym-int8-g32 v2": partial(q.gptq, bits=8, sym=False, checkpoint_format="gptq_v2"),
    "awq-int4-g32": q.awq,
    "awq-int4-g32 gemv": partial(q.awq, version="gemv"),
    "bnb-nf4-g64": partial(q.bnb_4bit, quant_type="nf4"),
    "bnb-fp4-g128": partial(q.bnb_4bit, quant_type="fp4", blocksize=128),
    "bnb-nf4-g64-nested": partial(q.bnb_4bit, quant_type="nf4", compress_statistics=True),
    "bnb-fp4-g64-nested": partial(q.bnb_4bit, quant_type="fp4", compress_statistics=True),
    "bnb-nf4-g64 in bf16": partial(q.bnb_4bit, quant_type="nf4", quant_storage=torch.bfloat16),
    "bnb-int8-channel": q.bnb_8bit,
    **{f"mlx-int{b}-g64": partial(q.mlx, bits=b, group_size=64) for b in (2, 3, 4, 5, 6, 8)},
    "mlx-mxfp4-g32": partial(q.mlx, mode="mxfp4", bits=4, group_size=32),
    "mlx-mxfp8-g32": partial(q.mlx, mode="mxfp8", bits=8, group_size=32),
    "mlx-nvfp4-g16": partial(q.mlx, mode="nvfp4", bits=4, group_size=16),
    "mlx-nvfp4-g16 global": partial(q.mlx, mode="nvfp4", bits=4, group_size=16, global_scale=True),
}
WEIGHT = q.weights(96, 256)
SCALES = [
    "weight_scale_inv",
    "weight_scale",
    "scales",
    "weight.nested_absmax",
    "weight.absmax",
    "SCB",
]


def compared(tensors, config, original=WEIGHT, **options):
    loaded = tm.load(q.write_model("model", tensors, config))
    return tm.compare(loaded, {"fc.weight": original}, check_dtype=False, **options)


def causes(report):
    assert not report.ok
    return [cause.kind for cause in report.entries[0].causes if cause.verified]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_right_weight_decodes_as_its_library_does_and_passes(name, dtype):
    original = q.weights(96, 256, dtype=dtype)
    tensors, config, decoded = LAYOUTS[name](original)
    report = compared(tensors, config, original)
    assert report.ok, report
    (view,) = tm.load("model").views().values()
    assert view.type_name == name.split()[0]
    scale = original.abs().max().item()
    np.testing.assert_allclose(view.values(), decoded.float(), rtol=2**-7, atol=scale / 128)
    if dtype is torch.bfloat16:
        check_view(view, view.values())
        check_view(view.quantization.max_error, view.quantization.max_error.values())
        assert not tm.compare(tm.load("model"), {"fc.weight": original}).ok


@pytest.mark.parametrize("name", LAYOUTS)
def test_wrong_scales_fail(name):
    tensors, config, _ = LAYOUTS[name](WEIGHT)
    key = next(key for key in SCALES if key in tensors)
    scale = tensors[key]
    if scale.element_size() == 1:
        doubled = scale.view(torch.uint8) + (1 if "g32" in name or "ue8m0" in name else 8)
        wrong = doubled.clamp(max=126 if "g16" in name else 254).view(scale.dtype)
    else:
        wrong = scale * (1.1 if "int2" not in name and "nested" not in name else 2)
    found = causes(compared(tensors | {key: wrong}, config))
    assert found == ["wrong_scale"] or "nested" in name or "g16" in name
    if scale.numel() > 1:
        key = key.replace("nested_", "")
        rolled = torch.from_numpy(np.roll(np.arange(tensors[key].numel()), 1))
        moved = tensors[key].flatten().view(torch.uint8).view(len(rolled), -1)[rolled]
        moved = moved.view(tensors[key].dtype).view(tensors[key].shape)
        found = causes(compared(tensors | {key: moved}, config))
        assert found == ["misplaced_scales"] or "gemv" in name


@pytest.mark.parametrize("name", [n for n in LAYOUTS if "4" in n.split("-g")[0] and "fp8" not in n])
def test_swapped_nibbles_are_named(name):
    tensors, config, _ = LAYOUTS[name](WEIGHT)
    key = next(key for key in ("weight_packed", "qweight", "weight") if key in tensors)
    raw = tensors[key].contiguous().view(torch.uint8)
    swapped = (raw << 4 | raw >> 4).view(tensors[key].dtype)
    found = causes(compared(tensors | {key: swapped}, config))
    assert found == ["nibble_order"] or "in bytes" in name


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("sym", [True, False])
def test_the_wrong_version_of_gptq_is_a_zero_point_off_by_one(bits, sym):
    tensors, config, _ = q.gptq(WEIGHT, bits, sym=sym, checkpoint_format="gptq_v2")
    config["quantization_config"]["checkpoint_format"] = "gptq"
    report = compared(tensors, config)
    assert causes(report) == ["zero_point"]
    assert "off by one: too high" in str(report)


@pytest.mark.parametrize("name", ["mlx-int4-g64", "mlx-int8-g64", "ct-asym-int8-channel"])
def test_a_zero_point_off_by_one_shows_despite_coarse_scales(name):
    tensors, config, _ = LAYOUTS[name](WEIGHT)
    if "biases" in tensors:
        tensors["biases"] = tensors["biases"] + tensors["scales"]
    else:
        tensors["weight_zero_point"] += 1
    assert causes(compared(tensors, config)) == ["zero_point"]


@pytest.mark.parametrize(
    ("name", "key"),
    [("fp8-32x64", "weight_scale_inv"), ("ct-nvfp4-g16", "weight_global_scale")],
)
def test_an_inverted_scale_is_named_on_either_side(name, key):
    tensors, config, _ = LAYOUTS[name](WEIGHT)
    assert causes(compared(tensors | {key: 1 / tensors[key]}, config)) == ["inverted_scale"]
    report = tm.compare({"fc.weight": WEIGHT}, tm.load("model"), check_dtype=False)
    assert "inverted_scale: in expected" in str(report)


def test_transposed_scales_and_a_wrong_g_idx_are_named():
    tensors, config, _ = q.fp8_blocks(WEIGHT[:, :192] * torch.arange(1, 193))
    tensors["weight_scale_inv"] = tensors["weight_scale_inv"].T
    report = compared(tensors, config, WEIGHT[:, :192] * torch.arange(1, 193))
    assert "wrong blocks, as if transposed" in str(report)
    tensors, config, _ = q.gptq(WEIGHT)
    assert "g_idx is wrong" in str(compared(tensors | {"g_idx": tensors["g_idx"].flip(0)}, config))


@pytest.mark.parametrize("name", ["fp8-32x64", "gptq-int4-g32", "bnb-nf4-g64", "mlx-int4-g64"])
def test_other_damage_is_not_blamed_on_the_parts(name):
    one_value, one_row = WEIGHT.clone(), WEIGHT.clone()
    one_value[3, 5] += 0.1
    one_row[7] *= 1.5
    for other in (one_value, one_row, q.weights(96, 256, seed=1), torch.zeros_like(WEIGHT)):
        found = causes(compared(*LAYOUTS[name](WEIGHT)[:2], other))
        assert not {"wrong_scale", "inverted_scale", "zero_point", "nibble_order"} & set(found)
        assert "misplaced_scales" not in found


def test_calibrated_weights_say_so_and_are_judged_by_their_error():
    tensors, config, _ = q.gptq(WEIGHT + 0.1 * q.weights(96, 256, seed=1))
    report = compared(tensors, config)
    assert causes(report) == []
    assert "calibration (GPTQ) moves weights on purpose" in str(report)
    assert f"is {report.entries[0].rel_l2:.3g}" in str(report)
    assert "--max-rel-l2 0.1" in str(report)
    assert compared(tensors, config, max_rel_l2=0.2).ok
    assert not compared(tensors, config, max_rel_l2=0.1).ok
    assert "calibrat" not in str(compared(tensors, config, q.weights(96, 256, seed=2)))


def test_a_fault_in_a_few_rows_or_in_one_tensor_is_not_put_down_to_calibration():
    tensors, config, _ = q.gptq(WEIGHT)
    tensors["scales"][:, 3:5] *= 1.1
    report = compared(tensors, config)
    assert not report.ok
    assert "calibrat" not in str(report)

    moved = WEIGHT + 0.1 * q.weights(96, 256, seed=1)
    layers = [q.gptq(moved).tensors, *[q.gptq(WEIGHT).tensors] * 4]
    parts = {f"{i}.{key}": t.clone() for i, layer in enumerate(layers) for key, t in layer.items()}
    loaded = tm.load(q.write_model("model", parts, config, prefix=""))
    report = tm.compare(loaded, {f"{i}.weight": WEIGHT for i in range(5)}, check_dtype=False)
    assert not report.ok
    assert "calibrat" not in str(report)


def test_coarse_codes_of_another_training_step_get_no_cause():
    original = torch.randn(128, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    tensors, config, _ = q.gptq(original + 0.3 * q.weights(128, 256), bits=2)
    assert causes(compared(tensors, config, original)) == []


def test_float_codes_are_not_blamed_for_being_rounded():
    original = torch.randn(128, 256, generator=torch.Generator().manual_seed(0)).bfloat16() / 50
    scaled = original.clone()
    scaled[5] *= 1.1
    assert causes(compared(*LAYOUTS["ct-mxfp4-g32"](scaled)[:2], original)) == []


@pytest.mark.parametrize(
    ("name", "key"),
    [("awq-int4-g32", "scales"), ("ct-int4-g32", "weight_scale"), ("mlx-int4-g64", "scales")],
)
def test_lost_scales_are_named(name, key):
    tensors, config, _ = LAYOUTS[name](WEIGHT)
    index = {"weight_map": {f"fc.{part}": "model.safetensors" for part in tensors}}
    del tensors[key]
    refused(q.write_model("model", tensors, config), f"'fc.{key}' is missing")
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    refused("model", f"'fc.{key}' is missing from its shard")


@pytest.mark.parametrize("name", ["fp8-32x64", "gptq-int2-g32", "bnb-nf4-g64"])
def test_a_map_is_inferred_through_quantization(name):
    rows = {"q_proj": 64, "k_proj": 32, "v_proj": 32, "o_proj": 128}
    original = {
        f"layers.{i}.{module}.weight": q.weights(count, 128, seed=4 * i + at)
        for i in range(3)
        for at, (module, count) in enumerate(rows.items())
    }

    def converted(last_order):
        parts = {}
        for i, order in enumerate(["qkv", "qkv", last_order]):
            fused = torch.cat([original[f"layers.{i}.{role}_proj.weight"] for role in order])
            modules = {"qkv": fused, "out": original[f"layers.{i}.o_proj.weight"].T.contiguous()}
            for module, weight in modules.items():
                tensors, config, _ = LAYOUTS[name](weight)
                parts |= {f"blk.{i}.{module}.{key}": part for key, part in tensors.items()}
        return tm.load(q.write_model(last_order, parts, config, prefix=""))

    right, swapped = converted("qkv"), converted("qvk")
    found = tm.infer_map(right, original, check_dtype=False)
    assert found.ok, found.problems
    assert str(found).count("[[rule]]") == 2
    assert not tm.compare(swapped, original, map=found, check_dtype=False).ok
    assert not tm.infer_map(swapped, original, check_dtype=False).ok
    assert tm.infer_map(original, right, check_dtype=False).problems == []
    assert "--ignore-dtype" in tm.infer_map(right, original).problems[0]


def test_two_quantized_folders_compare():
    for name, quantize in {"a": q.gptq, "b": q.gptq, "awq": q.awq, "fp8": q.fp8_blocks}.items():
        q.write_model(name, *quantize(WEIGHT)[:2])
    assert not not_matching("a", "b")
    assert not_matching("a", "awq") == {"fc.weight"}
    assert not not_matching("a", "awq", check_dtype=False)
    assert not not_matching("fp8", "awq", check_dtype=False)
    tensors, config, _ = q.gptq(WEIGHT)
    tensors["qweight"][0, 0] ^= 1
    q.write_model("b", tensors, config)
    assert not_matching("a", "b", check_dtype=False, close=False) == {"fc.weight"}


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_a_repacking_with_its_zero_points_off_by_one_fails(bits):
    tensors, config, _ = q.gptq(WEIGHT, bits, checkpoint_format="gptq_v2")
    q.write_model("original", tensors, config)
    for name, quantize in {
        "ct": partial(PACKED, num_bits=bits),
        "mlx": partial(q.mlx, bits=bits, group_size=32),
    }.items():
        assert not not_matching(
            q.write_model(name, *quantize(WEIGHT)[:2]), "original", check_dtype=False
        )
    for format, wrong in (("gptq_v2", set()), ("gptq", {"fc.weight"})):
        config["quantization_config"] |= {"sym": False, "checkpoint_format": format}
        q.write_model("repacked", tensors, config)
        assert not_matching("repacked", "original", check_dtype=False) == wrong


def test_gpt_oss_experts():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    original = q.weights(3, 48, 64)
    tensors, _, _ = q.mlx(original, mode="mxfp4", bits=4, group_size=32)
    blocks, scales = tensors["weight"].view(torch.uint8).view(3, 48, 2, 16), tensors["scales"]
    q.write_model("model", {"up_blocks": blocks, "up_scales": scales}, q.method("mxfp4"))
    view = tm.load("model").views()["fc.up"]
    check_view(view, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    assert not not_matching("model", {"fc.up": original.mT}, check_dtype=False)
    assert not_matching("model", {"fc.up": original.mT.roll(1, 0)}, check_dtype=False)


@pytest.mark.parametrize("quantize", [q.fp8_blocks, partial(q.mlx, bits=4, group_size=32)])
def test_stacked_experts(quantize):
    original = q.weights(3, 64, 128)
    assert compared(*quantize(original)[:2], original).ok
    assert not compared(*quantize(original)[:2], original.roll(1, 0)).ok


def test_modelopt_multiplies_by_its_second_scale():
    tensors, _, _ = LAYOUTS["ct-nvfp4-g16"](WEIGHT)
    tensors["weight"] = tensors.pop("weight_packed")
    tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale")[0]
    assert compared(tensors, q.method("modelopt", quant_algo="NVFP4")).ok


def test_bitsandbytes_blocks_run_across_rows_of_odd_length():
    original = q.weights(37, 51)
    tensors, config, _ = q.bnb_4bit(original, quant_type="nf4", compress_statistics=True)
    assert compared(tensors, config, original).ok


@pytest.mark.parametrize(
    "name", [name for name in LAYOUTS if "gptq" not in name and "awq" not in name]
)
def test_dead_rows_and_outliers_pass(name):
    original = WEIGHT.clone()
    original[0], original[1], original[2] = 0, original[1] * 1e-4, original[2].abs()
    original[3, 3] = 20
    report = compared(*LAYOUTS[name](original)[:2], original)
    is_wiped_out = name == "ct-asym-int4-tensor"  # One outlier leaves no step for the rest.
    assert report.ok != is_wiped_out, report


def test_layers_with_settings_of_their_own():
    narrow, wide = (q.mlx(WEIGHT, bits=bits, group_size=16 * bits) for bits in (2, 8))
    narrow.config["quantization"] |= {"b": wide.config["quantization"], "c": False}
    pairs = [(narrow, wide)]
    narrow, wide = q.gptq(WEIGHT), q.gptq(WEIGHT, 8, 64)
    narrow.config["quantization_config"]["dynamic"] = {"+:b": {"bits": 8, "group_size": 64}}
    pairs.append((narrow, wide))
    narrow, wide = PACKED(WEIGHT, num_bits=4), FLOATS(WEIGHT, strategy="channel")
    groups = [each.config["quantization_config"]["config_groups"] for each in (narrow, wide)]
    groups[0]["group_1"] = groups[1]["group_0"]
    narrow.config["quantization_config"]["format"] = "mixed-precision"
    for narrow_layer, wide_layer in [*pairs, (narrow, wide)]:
        tensors = {f"a.{key}": value for key, value in narrow_layer.tensors.items()}
        tensors |= {f"b.{key}": value for key, value in wide_layer.tensors.items()}
        q.write_model("model", tensors | {"c.weight": WEIGHT}, narrow_layer.config, prefix="")
        original = {f"{layer}.weight": WEIGHT for layer in "abc"}
        assert not not_matching("model", original, check_dtype=False)


@pytest.mark.parametrize(
    ("packing", "quantize"),
    [
        ("auto_round:auto_gptq", q.gptq),
        ("auto_round", partial(q.gptq, checkpoint_format="gptq_v2")),
        ("auto_round:auto_awq", q.awq),
    ],
)
def test_auto_round(packing, quantize):
    config = q.method("auto-round", packing_format=packing, bits=4, group_size=32)
    assert compared(quantize(WEIGHT).tensors, config).ok


def test_an_old_gptq_folder_with_its_own_config_and_biases_of_zeros():
    tensors, config, _ = q.gptq(WEIGHT)
    q.write_model("model", tensors | {"bias": torch.zeros(96)})
    del config["quantization_config"]["quant_method"]
    Path("model/quantize_config.json").write_text(json.dumps(config["quantization_config"]))
    assert not not_matching("model", {"fc.weight": WEIGHT}, check_dtype=False)
    with_bias = {"fc.weight": WEIGHT, "fc.bias": torch.ones(96)}
    assert not_matching("model", with_bias, check_dtype=False) == {"fc.bias"}


def test_scales_for_activations_are_compared_only_with_each_other():
    tensors, config, _ = q.fp8_rows(WEIGHT)
    assert "fc.input_scale" in compared(tensors, config).not_compared
    q.write_model("other", tensors | {"input_scale": torch.full((1,), 2.0)}, config)
    assert not_matching("model", "other") == {"fc.input_scale"}


def test_a_wider_original_may_have_been_cast_first():
    original = q.weights(96, 256, dtype=torch.float32)
    tensors, config, _ = q.fp8_blocks(original.bfloat16())
    assert compared(tensors, config | {"dtype": "bfloat16"}, original).ok
    assert compared(*LAYOUTS["mlx-int8-g64"](original.bfloat16())[:2], original).ok


def test_a_packer_may_round_the_rounded_weight_again():
    skewed = WEIGHT.abs()
    groups = torch.arange(256) // 32
    _, scale, zero, decoded = q.rounded(skewed, 8, groups, sym=False)
    codes = (decoded.bfloat16() / scale.float()[:, groups] + zero[:, groups]).round().clamp(0, 255)
    tensors, config, _ = q.gptq(skewed, 8, sym=False)
    assert compared(tensors | {"qweight": q.packed(codes.int(), 8).T}, config, skewed).ok


def test_parts_in_different_shards_on_an_executor():
    tensors, config, _ = q.awq(WEIGHT)
    Path("model").mkdir()
    shards = {f"fc.{key}": f"{key}.safetensors" for key in tensors}
    for key, tensor in tensors.items():
        save_file({f"fc.{key}": tensor.contiguous()}, f"model/{key}.safetensors")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    Path("model/config.json").write_text(json.dumps({"text_config": config}))
    original = {"fc.weight": WEIGHT.float().numpy()}
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        assert not not_matching("model", original, check_dtype=False, executor=executor)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("awq-int4-g32", {"quant_method": "aqlm"}, "method 'aqlm' cannot be read; to compare"),
        ("awq-int4-g32", {"version": "marlin"}, "version 'marlin'"),
        ("awq-int4-g32", {"group_size": 64}, r"'fc.weight': scales .* in blocks of \[64\]"),
        ("gptq-int4-g32", {"checkpoint_format": "bitblas"}, "format 'bitblas'"),
        ("gptq-int4-g32", {"bits": 8}, "does not hold rows of 256 codes"),
        ("gptq-int4-g32", {"bits": "4"}, "codes of '4' bits"),
        ("gptq-int4-g32", {"dynamic": 3}, "damaged"),
        ("ct-int4-g32", {"format": "marlin-24"}, "format 'marlin-24'"),
        ("ct-int4-g32", {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        ("ct-int4-g32", {"config_groups": {}}, "no settings for weights"),
        ("mlx-int4-g64", {"mode": "ternary"}, "mode 'ternary'"),
        ("fp8-32x64", {"weight_block_size": [128, 128]}, "do not fit"),
    ],
)
def test_unknown_schemes_and_settings_that_do_not_fit_are_refused(name, settings, cause):
    tensors, config, _ = LAYOUTS[name](WEIGHT)
    next(iter(config.values())).update(settings)
    refused(q.write_model("model", tensors, config), cause)
    assert len(tm.load("model/model.safetensors")) == len(tensors)


@pytest.mark.parametrize(
    "name", ["gptq-int4-g32", "ct-asym-int4-g32", "bnb-nf4-g64-nested", "mlx-int4-g64"]
)
def test_a_lost_or_misshapen_part_never_passes_or_crashes(name):
    tensors, config, _ = LAYOUTS[name](WEIGHT)
    for key, tensor in tensors.items():
        rest = {other: tensors[other] for other in tensors if other != key}
        for damaged in ({}, {key: tensor[:-1]}, {key: tensor.flatten()[:0]}, {key: tensor[None]}):
            try:
                ok = compared(rest | damaged, config).ok
            except tm.Error:
                continue
            is_harmless = damaged[key].numel() == tensor.numel() if damaged else key == "g_idx"
            assert is_harmless or not ok, key
