"""Quantizes one weight as each library does. A quantizer returns a `Quantized`.

Transformers, compressed-tensors, bitsandbytes and MLX do their own work here. GPTQ's and AWQ's
writers take long to install, so their packing is spelled out, value by value.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import save_file


class Quantized(NamedTuple):
    tensors: dict
    """By their keys within the module."""
    config: dict
    decoded: torch.Tensor
    """What the library itself takes the tensors to mean."""


def weights(*shape, dtype=torch.bfloat16, seed=0):
    """Rows of different sizes with heavy tails, as trained weights have."""
    rng = np.random.default_rng(seed)
    values = rng.standard_t(6, shape) * rng.uniform(0.01, 0.05, (*shape[:-1], 1))
    return torch.from_numpy(values).to(dtype)


def write_model(folder, tensors, config=None, prefix="fc."):
    Path(folder).mkdir(exist_ok=True)
    save_file(
        {prefix + k: v.contiguous() for k, v in tensors.items()}, f"{folder}/model.safetensors"
    )
    Path(folder, "config.json").write_text(json.dumps(config or {}))
    return folder


def method(name, **settings):
    return {"quantization_config": {"quant_method": name, **settings}}


def fp8_blocks(weight, block=(32, 64), scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = {"weight_block_size": block, "scale_fmt": scale_fmt}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**settings))
    rows, columns = weight.shape[-2:]
    padding = (0, -columns % block[1], 0, -rows % block[0]) if block else (0, 0)
    padded = torch.nn.functional.pad(weight, padding)
    codes, scale = Fp8Quantize(quantizer).convert({"fc.weight": padded}).values()
    decoded = Fp8Dequantize(quantizer)._dequantize_one(codes, scale, torch.float32)
    tensors = {"weight": codes[..., :rows, :columns], "weight_scale_inv": scale}
    return Quantized(tensors, method("fp8", **settings), decoded[..., :rows, :columns])


def fp8_rows(weight):
    scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(1)}
    return Quantized(tensors, method("fbgemm_fp8"), codes.float() * scale)


def compressed(weight, format, **settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = QuantizationArgs(**settings)
    rows, columns = weight.shape
    down, across = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    blocks = weight.view(rows // down, down, columns // across, across)
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    ends = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero = calculate_qparams(*ends, args, state.get("weight_global_scale"))
    state |= {"weight_scale": scale.to(weight.dtype), "weight_zero_point": zero}
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    groups = {"group_0": scheme.model_dump(mode="json")}
    config = method("compressed-tensors", format=format, config_groups=groups)
    return Quantized(tensors, config, compressor.decompress(tensors, scheme)["weight"])


def bitsandbytes():
    """Where the `kernels` package is installed, importing it would look for one on the Hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        import bitsandbytes.functional

    return bitsandbytes.functional


def bnb_4bit(weight, **settings):
    codes, state = bitsandbytes().quantize_4bit(weight, **settings)
    tensors = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    decoded = bitsandbytes().dequantize_4bit(codes, state)
    config = method("bitsandbytes", load_in_4bit=True)
    return Quantized({"weight": codes, **tensors}, config, decoded)


def bnb_8bit(weight):
    codes, largest, _ = bitsandbytes().int8_vectorwise_quant(weight.half())
    tensors = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    config = {"quantization_config": {"load_in_8bit": True}}
    return Quantized(tensors, config, bitsandbytes().int8_vectorwise_dequant(codes, largest))


def mlx(weight, global_scale=False, **settings):
    import mlx.core as mx

    array = mx.array(weight.float().numpy()).astype(getattr(mx, str(weight.dtype)[6:]))
    shared = {"global_scale": mx.abs(array).max().astype(mx.float32)} if global_scale else {}
    parts = mx.quantize(array, **settings, **shared)
    decoded = mx.dequantize(*parts, **settings, **shared, dtype=array.dtype).astype(mx.float32)
    tensors = {}
    for key, part in (
        dict(zip(("weight", "scales", "biases"), parts, strict=False)) | shared
    ).items():
        is_narrow = part.dtype == mx.bfloat16
        tensor = torch.from_numpy(np.array(part.astype(mx.float32) if is_narrow else part))
        tensors[key] = tensor.bfloat16() if is_narrow else tensor
    return Quantized(tensors, {"quantization": settings}, torch.from_numpy(np.array(decoded)))


def packed(codes, bits):
    """Each row as a stream of bits in 32-bit words, with the first code lowest."""
    size = -(-codes.shape[1] * bits // 32) * 4
    rows = [sum(code << at * bits for at, code in enumerate(row)) for row in codes.tolist()]
    data = bytearray(b"".join(row.to_bytes(size, "little") for row in rows))
    return torch.frombuffer(data, dtype=torch.int32).view(len(rows), -1)


def rounded(weight, bits, groups, sym):
    """Codes, scales and zero points by rounding to nearest, as (out, in) and (out, group)."""
    top, weight = 2**bits - 1, weight.float()
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([each.amin(1) for each in members], 1).clamp(max=0)
    high = torch.stack([each.amax(1) for each in members], 1).clamp(min=0)
    if sym:
        high = torch.maximum(high, -low)
        low = -high
    scale = (high - low) / top
    zero = torch.full_like(scale, (top + 1) / 2) if sym else (-low / scale).round()
    codes = ((weight / scale[:, groups]).round() + zero[:, groups]).clamp(0, top)
    decoded = (codes - zero[:, groups]) * scale.half()[:, groups]
    return codes.int(), scale.half(), zero.int(), decoded


def gptq(weight, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    columns = weight.shape[1]
    groups = torch.arange(columns) // (group_size if group_size > 0 else columns)
    if desc_act:
        groups = groups[torch.from_numpy(np.random.default_rng(0).permutation(columns))]
    codes, scale, zero, decoded = rounded(weight, bits, groups, sym)
    zero = (zero - int(checkpoint_format == "gptq")) % 2**bits
    tensors = {"qweight": packed(codes, bits).T, "qzeros": packed(zero.T, bits), "scales": scale.T}
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config = method("gptq", **settings, checkpoint_format=checkpoint_format)
    return Quantized(tensors | {"g_idx": groups.int()}, config, decoded)


def awq(weight, group_size=32, version="gemm"):
    groups = torch.arange(weight.shape[1]) // group_size
    codes, scale, zero, decoded = rounded(weight, 4, groups, sym=False)
    if version == "gemm":
        order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        codes, zero, scale = codes[order].T, zero[order].T, scale.T
    else:
        zero, scale = (torch.nn.functional.pad(t, (0, 32 - t.shape[1])) for t in (zero, scale))
    tensors = {"qweight": packed(codes, 4), "qzeros": packed(zero, 4), "scales": scale}
    return Quantized(
        tensors, method("awq", bits=4, group_size=group_size, version=version), decoded
    )
