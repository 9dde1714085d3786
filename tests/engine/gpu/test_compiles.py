import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_kernels_compile_for_sm_90():
    pytest.importorskip("triton")
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here.parents[1]), *sys.path])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    script = [sys.executable, here / "compile_for_hopper.py"]
    result = subprocess.run(script, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(kernels) == 12
    for ptx in kernels:
        assert ".target sm_90" in ptx
        assert "fma.rn.f64" not in ptx, "a fused multiply-add would move the limit"
    assert "ld.global.v4.b32" in kernels[0], "contiguous values should load 16 bytes at a time"
