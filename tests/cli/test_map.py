"""``tensormatch map``, and ``diff`` with its result."""

from pathlib import Path

import numpy as np
import pytest
from pairing import layouts

import tensormatch as tm

WEIGHTS = layouts.decoder(dtype=np.float32)


@pytest.fixture(autouse=True)
def files(run):
    wrong = layouts.swapped(WEIGHTS, "1.self_attn.k_proj", "1.self_attn.v_proj")
    tm.save(WEIGHTS, "e.safetensors")
    tm.save(layouts.vllm(WEIGHTS), "right.safetensors")
    tm.save(layouts.vllm(wrong), "wrong.safetensors")


def test_a_plain_diff_fails_and_points_to_map(run):
    code, out, _ = run("diff right.safetensors e.safetensors")
    assert code == 1 and "tensormatch map right.safetensors e.safetensors" in out


def test_the_printed_map_passes_the_right_file_only(run):
    code, out, err = run("map right.safetensors e.safetensors")
    assert (code, err) == (0, "")
    Path("map.toml").write_text(out)
    assert run("diff right.safetensors e.safetensors --map map.toml").code == 0
    code, out, _ = run("diff wrong.safetensors e.safetensors --map map.toml")
    assert code == 1 and "rows 64:80 hold model.layers.1.self_attn.v_proj.weight, not" in out


def test_problems_go_to_standard_error(run):
    code, out, err = run("map wrong.safetensors e.safetensors")
    assert code == 1 and out == run("map right.safetensors e.safetensors").out
    assert err.startswith("tensormatch: model.layers.1.self_attn.qkv_proj.weight: ")
    assert run("map wrong.safetensors e.safetensors --exclude '*.1.self_attn'").code == 0


def test_a_cast_needs_its_flag(run):
    tm.save(layouts.changed(layouts.vllm(WEIGHTS), "", np.float16), "half.safetensors")
    assert "--ignore-dtype" in run("map half.safetensors e.safetensors").err
    assert run("map half.safetensors e.safetensors --ignore-dtype").code == 0


def test_a_bad_map_exits_2_before_any_file_is_read(run):
    Path("map.toml").write_text("format = 1\n[[rule]]\nactual = 'a'\n")
    code, _, err = run("diff absent absent --map map.toml")
    assert (code, err) == (2, "tensormatch: map.toml: rule 1 (a): it lacks the field expected\n")
