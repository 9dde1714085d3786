"""torchao's tensors are one quantized tensor, in memory and in both kinds of file."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from formats.quantized import quantizers as q
from formats.writers import check_view, not_matching, refused
from safetensors.torch import save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import (
    Float8Tensor,
    Int4Tensor,
    Int8Tensor,
    IntxUnpackedToInt8Tensor,
    MappingType,
    PerGroup,
    PerRow,
    PerTensor,
)
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import tensormatch as tm
from tensormatch.backends import view_of

WEIGHT = q.weights(160, 256)
FP4 = torch.float4_e2m1fn_x2


def nvfp4(weight, **settings):
    scale = per_tensor_amax_to_scale(weight.abs().max())
    return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale, **settings)


def int4(weight):
    """Its own quantizer needs a GPU library."""
    groups = weight.float().view(len(weight), -1, 32)
    low, scale = groups.amin(2), (groups.amax(2) - groups.amin(2)) / 15
    codes = ((groups - low[..., None]) / scale[..., None]).round().flatten(1).to(torch.int8) - 8
    terms = [term.T.contiguous().to(weight.dtype) for term in (scale, low + 8 * scale)]
    return Int4Tensor(codes[:, ::2] & 15 | codes[:, 1::2] << 4, *terms, [1, 32], weight.shape)


QUANTIZERS = {
    "int8-channel": partial(Int8Tensor.from_hp, granularity=PerRow()),
    "int8-tensor": partial(Int8Tensor.from_hp, granularity=PerTensor()),
    "int8-channel asymmetric": partial(
        Int8Tensor.from_hp, granularity=PerRow(), mapping_type=MappingType.ASYMMETRIC
    ),
    "int8-g32": partial(Int8Tensor.from_hp, granularity=PerGroup(32)),
    "int3-g32": partial(
        IntxUnpackedToInt8Tensor.from_hp, block_size=(1, 32), target_dtype=torch.int3
    ),
    "int4-g32": int4,
    "fp8-channel": partial(Float8Tensor.from_hp, granularity=PerRow()),
    "fp8-tensor": partial(Float8Tensor.from_hp, granularity=PerTensor()),
    "mxfp8-g32": partial(MXTensor.to_mx, elem_dtype=torch.float8_e4m3fn),
    "mxfp6-g32": partial(MXTensor.to_mx, elem_dtype="fp6_e2m3"),
    "mxfp4-g32 swizzled": partial(MXTensor.to_mx, elem_dtype=FP4, is_swizzled_scales=True),
    "nvfp4-g16": nvfp4,
    "nvfp4-g16 swizzled": partial(nvfp4, is_swizzled_scales=True),
    "nf4-g64": partial(to_nf4, scaler_block_size=64),
}


def write_flattened(path, tensor):
    tensors, metadata = flatten_tensor_state_dict({"fc.weight": tensor})
    save_file({key: value.contiguous() for key, value in tensors.items()}, path, metadata)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_in_memory_and_in_files(name):
    tensor = QUANTIZERS[name](WEIGHT)
    view = view_of(tensor)
    assert view.type_name == f"torchao-{name.split()[0]}"
    if name != "int4-g32":
        decoded = tensor.get_original_weight() if "nf4" in name else tensor.dequantize()
        np.testing.assert_allclose(
            view.values(), decoded.float(), rtol=2**-6, atol=2e-3 * ("nf4" in name)
        )
    sides = [{"fc.weight": tensor}, "a.pt"]
    torch.save(sides[0], "a.pt")
    if "nf4" not in name:
        write_flattened("a.safetensors", tensor)
        sides.append("a.safetensors")
    for side in sides:
        assert not not_matching(side, {"fc.weight": WEIGHT}, check_dtype=False)
        assert not_matching(side, {"fc.weight": WEIGHT})
        assert not_matching(side, {"fc.weight": WEIGHT * 1.1}, check_dtype=False)
        assert not not_matching(side, sides[0])
    for path in sides[1:]:
        check_view(tm.load(path).views()["fc.weight"], view.values())


@pytest.mark.parametrize("name", ["fp8-channel", "mxfp8-g32", "nvfp4-g16 swizzled"])
def test_transposed(name):
    tm.assert_close(QUANTIZERS[name](WEIGHT).t(), WEIGHT.T, check_dtype=False)


def test_a_scale_for_the_activations_still_counts():
    tensors = [QUANTIZERS["int8-channel"](WEIGHT) for _ in range(2)]
    for at, tensor in enumerate(tensors):
        tensor.act_pre_scale = torch.full((256,), 1.0 + at)
        torch.save({"fc.weight": tensor}, f"{at}.pt")
        write_flattened(f"{at}.safetensors", tensor)
    for pair in (tensors, ("0.pt", "1.pt"), ("0.safetensors", "1.safetensors")):
        (key,) = not_matching(*pair)
        assert key.endswith("act_pre_scale")


def test_a_class_that_is_not_known_is_named_in_a_folder_and_kept_in_parts_in_a_file():
    tensors, metadata = flatten_tensor_state_dict({"fc.weight": QUANTIZERS["fp8-tensor"](WEIGHT)})
    metadata["fc.weight"] = metadata["fc.weight"].replace("Float8Tensor", "TiledTensor")
    Path("model").mkdir()
    save_file(tensors, "model/model.safetensors", metadata)
    Path("model/config.json").write_text(json.dumps(q.method("torchao")))
    refused("model", "torchao's TiledTensor cannot be read")
    assert set(tm.load("model/model.safetensors")) == set(tensors)


def test_a_file_that_lost_its_scale_for_the_activations():
    tensor = QUANTIZERS["int8-channel"](WEIGHT)
    write_flattened("lost.safetensors", tensor)
    tensor.act_pre_scale = torch.full((256,), 2.0)
    write_flattened("whole.safetensors", tensor)
    assert not_matching("lost.safetensors", "whole.safetensors")
    write_flattened("fp8.safetensors", QUANTIZERS["fp8-channel"](WEIGHT))
    tensor.act_pre_scale = torch.ones(256)
    write_flattened("int8.safetensors", tensor)
    assert not not_matching("fp8.safetensors", "int8.safetensors", check_dtype=False)


def test_a_tensor_that_is_set_on_a_weight_counts(tmp_path):
    def weight(alpha):
        quantized = QUANTIZERS["int8-channel"](WEIGHT)
        quantized.alpha = torch.full((2,), alpha)
        return {"w": quantized}

    torch.save(weight(1.0), tmp_path / "a.pt")
    for expected in (weight(1.0), tm.load(tmp_path / "a.pt")):
        assert tm.all_close(weight(1.0), expected)
        assert not tm.all_close(weight(2.0), expected)
