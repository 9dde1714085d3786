"""The command as a process of its own: terminals, pipes, signals and imports."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensormatch as tm

COMMAND = [sys.executable, "-m", "tensormatch"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    tm.save({"[blink]é": np.ones((64, 64))}, "a.safetensors")
    tm.save({"[blink]é": np.tri(64)}, "e.safetensors")


def imported(*arguments):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_a_small_job_imports_nothing_heavy():
    assert "numpy" not in imported("--version")
    modules = imported("diff", "a.safetensors", "e.safetensors")
    assert "numpy" in modules
    assert not modules & {"torch", "numba", "ml_dtypes", "rich.console", "safetensors", "dask"}


def test_version_and_help(run):
    assert run("--version") == (0, f"tensormatch {tm.__version__}\n", "")
    assert run("diff -h").code == 0
    code, out, _ = run("")
    assert code == 2 and "diff" in out and "show" in out


def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, *arguments], stdout=theirs, stderr=theirs):
        os.close(theirs)
        chunks = []
        with contextlib.suppress(OSError):  # Linux raises at the end of a terminal's output.
            while chunk := os.read(ours, 1 << 16):
                chunks.append(chunk)
    os.close(ours)
    return b"".join(chunks).decode()


def test_a_terminal_gets_color_and_progress_but_no_markup_from_keys():
    out = on_terminal("diff", "a.safetensors", "e.safetensors")
    assert "\x1b[1;31m1 of 1 tensors differs" in out and "comparing" in out
    assert "[blink]é" in out


def test_an_ascii_pipe_gets_plain_text(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = subprocess.run([*COMMAND, "diff", "a.safetensors", "e.safetensors"], capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
    assert rb"[blink]\xe9" in done.stdout and b"\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["diff", "a.safetensors", "a.safetensors"], 0),
        (["diff", "a.safetensors", "e.safetensors"], 1),
        (["--help"], 141),
    ],
)
def test_a_closed_pipe_is_quiet_and_keeps_the_verdict(arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (code, b"")


def test_ctrl_c_is_quiet():
    with open("huge.bin", "wb") as sparse:
        sparse.truncate(1 << 36)
    ours, theirs = pty.openpty()
    command = [*COMMAND, "diff", "huge.bin", "huge.bin", "--dtype", "float32"]
    # A background job ignores Ctrl-C, and the child would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs) as process:
        signal.signal(signal.SIGINT, before)
        os.close(theirs)
        shown = b""
        while b"comparing" not in shown:
            shown += os.read(ours, 1 << 16)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
        assert (process.wait(), process.stdout.read()) == (130, b"")
    os.close(ours)
    os.remove("huge.bin")
    assert b"Traceback" not in shown


def test_the_demo_finds_its_faults():
    demo = Path(__file__).parents[2] / "examples" / "demo.py"
    done = subprocess.run([sys.executable, demo], capture_output=True, text=True, check=True)
    for finding in ("N is a multiple of 32", "the kernel is right", "rank{rank}.blocks.{i}.qkv"):
        assert finding in done.stdout
    assert "hold layers.4.v_proj, not layers.4.k_proj" in done.stderr


CUT_WHILE_MAPPED = """
import mmap, os, sys
from tensormatch.cli import main

class Cutting(mmap.mmap):
    def __init__(self, *arguments, **options):
        os.truncate("large.npy", 0)

import numpy
mmap.mmap = Cutting
sys.exit(main(["diff", "large.npy", "other.npy"]))
"""


def test_a_file_that_is_cut_while_it_is_mapped_exits_2():
    np.save("large.npy", np.ones(1 << 21))
    np.save("other.npy", np.zeros(1 << 21))
    done = subprocess.run([sys.executable, "-c", CUT_WHILE_MAPPED], capture_output=True, text=True)
    assert done.returncode == 2 and "has changed" in done.stderr
