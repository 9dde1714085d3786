"""The mistakes of a first use, and the messages that lead out of them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensormatch as tm

MAP = """format = 1
[[rule]]
actual = "blocks.{i}.qk"
expected = ["layers.{i}.q.weight", "layers.{i}.k.weight"]
"""


@pytest.fixture(autouse=True)
def files(run):
    random = np.random.default_rng(0)
    keys = [f"layers.{i}.{name}.weight" for i in range(3) for name in "qk"]
    original = {key: random.normal(size=(16, 32)).astype("f4") for key in keys}
    fused = {
        f"blocks.{i}.qk": np.concatenate([original[key] for key in keys[2 * i : 2 * i + 2]])
        for i in range(3)
    }
    parts = {}
    for key, weight in original.items():
        scale = parts[f"{key}_scale_inv"] = np.asarray(abs(weight).max() / 448)
        parts[key] = (weight / scale).astype(ml_dtypes.float8_e4m3fn)
    tm.save(original, "original/model.safetensors")
    tm.save(fused, "fused.safetensors")
    tm.save(parts, "fp8/model.safetensors")
    Path("fp8/config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    Path("map.toml").write_text(MAP)


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        ("orignal", "; did you mean 'original'?"),
        ("orignal/model.safetensors", "; did you mean 'original/model.safetensors'?"),
        ("original/model.safetensor", "; did you mean 'original/model.safetensors'?"),
        ("fused", "; did you mean 'fused.safetensors'?"),
        ("original --map mapp.toml", "; did you mean 'map.toml'?"),
        ("owner/Model-3.2-1B", "Hub, write hf://owner/Model-3.2-1B"),
        ("elsewhere/model.safetensors", "directory"),
        ("original/nothing", "directory"),
        ("orignal/nothing.npy", "directory"),
    ],
)
def test_a_wrong_path_gets_the_one_that_was_meant(run, arguments, ending):
    code, _, err = run(f"diff fp8 {arguments}")
    assert code == 2 and "No such file" in err and err.rstrip().endswith(ending)


def test_a_forgotten_flag_takes_one_line_for_all_tensors(run):
    code, out, _ = run("diff fp8 original")
    assert code == 1 and out.count("DIFFERS") == 1 and "--ignore-dtype" in out
    assert "and 5 more" in out and "the values are within quantization error" in out


def test_a_pass_says_whether_quantization_was_the_limit(run):
    assert "6 within quantization error" in run("diff fp8 original --ignore-dtype").out
    assert "6 close" in run("diff fp8 original --ignore-dtype --max-rel-l2 0.5").out


def test_a_wrong_scale_is_listed_once(run):
    doubled = {key: 2 * np.asarray(value) for key, value in tm.load("original").items()}
    tm.save(doubled, "doubled.safetensors")
    code, out, _ = run("diff fp8 doubled.safetensors --ignore-dtype")
    listed = out.splitlines()[1]
    assert code == 1 and "wrong_scale: " in listed and "wrong scale: " not in listed
    assert "x rounding" not in out


@pytest.mark.parametrize("sides", ["{} original", "original {}"])
def test_a_quantized_models_file_points_to_its_folder(run, sides):
    code, out, _ = run(f"diff {sides.format('fp8/model.safetensors')}")
    command = f"diff {sides.format('fp8')} --ignore-dtype"
    assert code == 1 and f"tensormatch {command}" in out and "tensormatch map" not in out
    assert run(command).code == 0


@pytest.mark.parametrize("config", ["{", "{}", '{"quantization_config": {"quant_method": "new"}}'])
def test_a_folder_that_would_not_help_is_not_suggested(run, config):
    Path("fp8/config.json").write_text(config)
    code, out, _ = run("diff fp8/model.safetensors original")
    assert code == 1 and "folder" not in out


def test_a_map_with_swapped_sides_says_so(run):
    assert run("diff fused.safetensors original --map map.toml").code == 0
    code, _, err = run("diff original fused.safetensors --map map.toml")
    assert code == 2 and "put the original second" in err
    assert "second" not in run("diff original/model.safetensors fused.safetensors").err
    assert "second" not in run("diff fused.safetensors fused.safetensors --map map.toml").err


def test_a_typo_in_a_source_gets_the_nearest_key(run):
    Path("map.toml").write_text(MAP.replace("k.weight", "k.wieght"))
    code, _, err = run("diff fused.safetensors original --map map.toml")
    assert code == 2 and err.rstrip().endswith("the nearest is 'layers.0.k.weight'")


def test_a_typo_in_a_built_key_is_laid_to_the_map(run):
    Path("map.toml").write_text(MAP.replace(".qk", ".kq"))
    code, out, _ = run("diff fused.safetensors original --map map.toml")
    assert code == 1
    assert "no key like the map's 'blocks.{i}.kq'; the nearest is 'blocks.0.qk'" in out


@pytest.mark.parametrize("command", ["", "diff", "map", "show"])
def test_help_takes_no_value(run, command):
    code, out, _ = run(f"{command} --help")
    assert code == 0 and "--help" in out and "<bool>" not in out
