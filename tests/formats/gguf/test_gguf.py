import os
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from formats.writers import check_view, normal, not_matching, refused, write_gguf

import tensormatch as tm
from tensormatch.formats.gguf.bounds import SCHEMES

WRITABLE = ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "TQ1_0", "TQ2_0", "MXFP4"]
HEADS = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_plain_types(order):
    tensors = {name: (normal(2, 3, 4) * 9).astype(name) for name in ("f2", "f4", "f8", "i1", "i8")}
    copies = {name: values.copy() for name, values in tensors.items()}
    write_gguf("model", copies, "llama", fields=HEADS, endianess=order)
    loaded = tm.load("model")
    tm.assert_equal(loaded, tensors)
    assert loaded.metadata.items() >= {"format": "gguf", "llama.attention.head_count": "4"}.items()


@pytest.mark.parametrize("name", SCHEMES)
def test_any_box_decodes_as_the_whole_does(name):
    kind = gguf.GGMLQuantizationType[name]
    width = gguf.GGML_QUANT_SIZES[kind][1]
    packed = np.random.default_rng(0).integers(0, 100, (5, 3 * width), np.uint8)
    write_gguf("a.gguf", {"w": packed}, kind=name)
    view = tm.load("a.gguf").views()["w"]
    assert (view.type_name, view.dtype) == (name, "float32")
    check_view(view, gguf.dequantize(packed, kind).astype(np.float32))
    if max_error := view.quantization.max_error:
        check_view(max_error, max_error.read())


@pytest.mark.parametrize("fields", [{}, {"quantize.imatrix.file": "imatrix.dat"}])
@pytest.mark.parametrize("name", SCHEMES)
def test_no_bound_is_so_wide_that_zeros_pass(name, fields):
    kind = gguf.GGMLQuantizationType[name]
    packed = np.random.default_rng(0).integers(
        32, 64, (4, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8
    )
    write_gguf("a.gguf", {"w": packed}, kind=name, fields=fields)
    zeros = np.zeros(tm.load("a.gguf")["w"].shape)
    assert not_matching("a.gguf", {"w": zeros}, check_dtype=False)


@pytest.mark.parametrize("kind", WRITABLE)
def test_a_correct_quantization_passes_and_a_wrong_one_does_not(kind):
    values = normal(64, 256) * np.logspace(-4, 2, 64, dtype=np.float32)[:, None]
    zeroed = values * (np.arange(64) != 9)[:, None]
    tensors = {
        "right": values,
        "offset": values + 5,
        "zeroed": zeroed,
        "shifted": np.roll(values, 1),
    }
    write_gguf("a.gguf", tensors, kind=kind)
    expected = dict.fromkeys(tensors, values) | {"offset": values + 5}
    assert not_matching("a.gguf", expected, check_dtype=False) == {"zeroed", "shifted"}
    assert not_matching("a.gguf", expected) == set(tensors)


def test_split_files():
    tensors = {name: normal(2, 3, seed=seed) for seed, name in enumerate("abc")}
    os.mkdir("model")
    write_gguf("model/m.gguf", tensors, split_max_tensors=2)
    for path in ("model/m-00001-of-00002.gguf", "model/m-00002-of-00002.gguf", "model"):
        tm.assert_equal(tm.load(path), tensors)
        assert tm.load(path).metadata["general.architecture"] == "demo"
    os.rename("model/m-00002-of-00002.gguf", "renamed.gguf")
    refused("model/m-00001-of-00002.gguf", "00002-of-00002.gguf' is missing")
    refused("renamed.gguf", "one of 2 parts")


def llama():
    shapes = {"self_attn.q_proj": 32, "self_attn.k_proj": 16, "self_attn.v_proj": 16}
    original = {
        f"model.layers.0.{k}.weight": normal(n, 32, seed=ord(k[10])) for k, n in shapes.items()
    }
    q, k, v = original.values()
    q, k = (w.reshape(n, 2, -1, 32).swapaxes(1, 2).reshape(w.shape) for w, n in ((q, 4), (k, 2)))
    return original, {"blk.0.attn_q.weight": q, "blk.0.attn_k.weight": k, "blk.0.attn_v.weight": v}


def test_hugging_face_names_and_row_order_on_either_side():
    original, converted = llama()
    write_gguf("a.gguf", converted, "llama", "Q8_0", HEADS)
    for sides in ((tm.load("a.gguf"), original), (original, tm.load("a.gguf"))):
        report = tm.compare(*sides, check_dtype=False)
        assert report.ok and "query or key rows" in str(report)
        assert {entry["path"] for entry in report.to_dict()["entries"]} == set(original)
    assert not not_matching("a.gguf", "a.gguf") | not_matching(
        "a.gguf", converted, check_dtype=False
    )


def test_a_conversion_that_forgot_the_row_order_differs():
    original, converted = llama()
    write_gguf("a.gguf", dict(zip(converted, original.values(), strict=True)), "llama", None, HEADS)
    assert not_matching("a.gguf", original) == set(list(original)[:2])


def test_stacked_experts():
    stacked = normal(3, 4, 32)
    write_gguf("a.gguf", {"blk.0.ffn_gate_exps.weight": stacked}, "llama", "Q8_0")
    keys = [f"model.layers.0.block_sparse_moe.experts.{n}.w1.weight" for n in range(3)]
    original = dict(zip(keys[:2], stacked, strict=False))
    assert not_matching("a.gguf", original, check_dtype=False) == {keys[2]}


def test_a_type_that_cannot_be_decoded_never_passes():
    write_gguf("a.gguf", {"w": np.zeros((1, 292), np.uint8)}, kind="Q8_K")
    loaded = tm.load("a.gguf")
    assert not tm.all_close(loaded, loaded)
    assert "Q8_K, which the gguf package cannot decode" in str(tm.compare(loaded, loaded))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    write_gguf("a.gguf", {"w": normal(2)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    refused("a.gguf", r"pip install gguf .*\[gguf\]")


def test_quantized_values_are_not_saved_as_floats_in_silence():
    write_gguf("a.gguf", {"w": normal(2, 32)}, kind="Q8_0")
    with pytest.raises(tm.Error, match="lose its Q8_0"):
        tm.save(tm.load("a.gguf"), "a.safetensors")


@pytest.mark.parametrize(("kind", "steps"), [("Q4_0", 8), ("Q5_0", 16)])
def test_truncating_in_place_of_rounding_differs(kind, steps):
    values = normal(64, 32).clip(-3, 3)
    values[:, 0] = -4
    write_gguf("a.gguf", {"w": np.trunc(values * steps / 4) * 4 / steps}, kind=kind)
    assert not_matching("a.gguf", {"w": values}, check_dtype=False) == {"w"}


@pytest.mark.parametrize("kind", ["Q5_0", "Q5_1", "Q4_0", "Q4_1"])
def test_an_importance_matrix_does_not_excuse_a_wrong_scale(kind):
    values, names = normal(64, 256), {"blk.0.attn_q.weight": 1.3, "blk.0.attn_k.weight": 1}
    fields = HEADS | {"quantize.imatrix.file": "imatrix.dat"}
    rows = np.broadcast_to(values[0], values.shape)
    write_gguf("a.gguf", {name: rows * by for name, by in names.items()}, "llama", kind, fields)
    q, k = (f"model.layers.0.self_attn.{each}_proj.weight" for each in "qk")
    assert not_matching("a.gguf", {q: rows, k: rows}, check_dtype=False) == {q}


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_a_wrong_scale_differs_in_mxfp4(factor):
    values = normal(64, 256)
    write_gguf("a.gguf", {"right": values, "wrong": values * factor}, kind="MXFP4")
    original = {"right": values, "wrong": values}
    assert not_matching("a.gguf", original, check_dtype=False) == {"wrong"}


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_the_header_reads_as_the_gguf_package_reads_it(order):
    writer = gguf.GGUFWriter("a.gguf", "demo", endianess=order)
    writer.add_custom_alignment(64)
    for kind in ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"):
        getattr(writer, f"add_{kind}")(kind, 100 if kind.startswith("u") else -100)
    writer.add_array("nested", [["a", "bc"], ["def"]])
    writer.add_array("numbers", [1.5, 2.5])
    writer.add_float32("float32", 0.25)
    writer.add_float64("float64", 1e-300)
    writer.add_bool("bool", True)
    writer.add_string("text", "é")
    writer.add_tensor("w", normal(2, 3))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    expected = {
        name: str(field.contents())
        for name, field in gguf.GGUFReader("a.gguf").fields.items()
        if not name.startswith("GGUF.") and name != "nested"
    }
    loaded = tm.load("a.gguf")
    assert loaded.metadata == expected | {"format": "gguf", "path": "a.gguf"}
    tm.assert_equal(loaded, {"w": normal(2, 3)})


def test_an_unknown_type_fails_only_its_own_tensor():
    write_gguf("a.gguf", {"new": np.zeros((1, 32), np.int16), "w": normal(2)})
    known, unknown = (code.to_bytes(4, "little") for code in (gguf.GGMLQuantizationType.I16, 999))
    rows = (1).to_bytes(8, "little")
    Path("a.gguf").write_bytes(Path("a.gguf").read_bytes().replace(rows + known, rows + unknown))
    loaded = tm.load("a.gguf")
    assert loaded.views()["new"].type_name == "type 999"
    tm.assert_equal(loaded, {"w": normal(2)}, exclude="new")
    for shape in ((1, 32), (32, 1)):
        for wrong in ({}, {"w": -normal(2)}):
            original = {"new": normal(*shape), "w": normal(2)} | wrong
            report = tm.compare(loaded, original, check_dtype=False)
            assert {entry.path for entry in report.entries if not entry.ok} == {"new", *wrong}
            assert "actual has the unknown type 999" in str(report)
    assert not tm.compare(loaded, {"other": normal(1, 32), "w": normal(2)}).ok
    with pytest.raises(tm.Error, match="'new' has the unknown type 999"):
        loaded.views()["new"].read()
