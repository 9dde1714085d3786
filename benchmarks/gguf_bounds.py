"""Measure how far llama.cpp's own quantizers move real weights, in steps of each GGUF type.

    python benchmarks/gguf_bounds.py PATH/TO/libggml-base.so [VALUES [SEED [TYPE...]]]

The `gguf` package cannot write K and IQ types, so this calls ggml's library. Each type is run
on rows from every matrix of three models, plainly and under an importance matrix.
"""

import ctypes
import sys

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

import tensormatch as tm
from tensormatch.backends import view_of
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.scan import measure
from tensormatch.formats.gguf.bounds import SCHEMES, step_of

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
)
ROW = 512


def sample_rows(count, rng):
    """Random rows of each matrix, and always the row that holds its largest weight."""
    models = [tm.load(hf_hub_download(name, "model.safetensors")).views() for name in MODELS]
    matrices = [
        view
        for views in models
        for view in views.values()
        if len(view.shape) == 2 and view.size > 64 * ROW
    ]
    picked = []
    for view in matrices:
        rows = view.values().reshape(-1)[: view.size // ROW * ROW].reshape(-1, ROW)
        chosen = rng.choice(len(rows), min(len(rows), count // ROW // len(matrices)), replace=False)
        picked.append(rows[[*chosen, abs(rows).argmax() // ROW]])
    return np.concatenate(picked, dtype=np.float32), np.cumsum([len(each) for each in picked])[:-1]


def round_trip(ggml, kind, rows, importance):
    length, width = gguf.GGML_QUANT_SIZES[kind]
    packed = np.empty(rows.size // length * width, np.uint8)
    pointers = [ctypes.c_void_p(each.ctypes.data) for each in (rows, packed)]
    sizes = map(ctypes.c_int64, (0, len(rows), ROW))
    guide = None if importance is None else ctypes.c_void_p(importance.ctypes.data)
    ggml.ggml_quantize_chunk(int(kind), *pointers, *sizes, guide)
    return gguf.dequantize(packed.reshape(len(rows), -1), kind).reshape(-1, length)


def errors_in_steps(decoded, rows, name):
    gap = abs(decoded - rows.reshape(decoded.shape)) - SCHEMES[name].underflow
    return np.maximum(gap, 0) / np.maximum(step_of(decoded, name), 1e-30)[:, None]


def scales(decoded, rows, cuts, name):
    """The range of the matrices' fitted factors, and how many are called a wrong scale."""
    factors, missed = [], 0
    criterion = Criterion(atol=1e30, max_scale_error=SCHEMES[name].max_scale_error)
    for actual, matrix in zip(np.split(decoded, cuts), np.split(rows, cuts), strict=True):
        factors.append(np.vdot(actual, matrix) / np.vdot(matrix, matrix))
        tally = measure(Pair(view_of(actual), view_of(matrix)), criterion)
        missed += criterion.wrong_scale(tally) is not None
    return f"{min(factors):.3f} to {max(factors):.3f}, {missed}"


def main(library, count=8_000_000, seed=0, *types):
    ggml, rng = ctypes.CDLL(library), np.random.default_rng(int(seed))
    ggml.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    rows, cuts = sample_rows(int(count), rng)
    importance = rng.lognormal(0, 1.5, ROW).astype(np.float32)
    print(f"{rows.size:,} weights. Each cell: worst error, bound, share of wrong rows caught;")
    print("the matrices' fitted factors, and how many are mistaken for a wrong scale.\n")
    print("| Type | Plain | With an importance matrix | Worst relative L2 error of a matrix |")
    print("|---|---|---|---|")
    for name in types or SCHEMES:
        scheme = SCHEMES[name]
        kind, cells, noise = gguf.GGMLQuantizationType[name], [], 0
        for guide, bound in ((None, scheme.bound), (importance, scheme.weighted_bound)):
            if guide is None and ggml.ggml_quantize_requires_imatrix(int(kind)):
                cells.append("")
                continue
            decoded = round_trip(ggml, kind, rows, guide)
            worst = errors_in_steps(decoded, rows, name).max()
            wrong = errors_in_steps(decoded, np.roll(rows, 1, 0), name).reshape(rows.shape)
            caught = f"{bound}, {(wrong.max(1) > bound).mean():.0%}" if bound else "no bound"
            fitted = scales(decoded.reshape(rows.shape), rows, cuts, name)
            cells.append(f"{worst:.3f}, {caught}; {fitted}")
            gaps = np.split(decoded.reshape(rows.shape) - rows, cuts)
            for gap, matrix in zip(gaps, np.split(rows, cuts), strict=True):
                noise = max(noise, np.linalg.norm(gap) / np.linalg.norm(matrix))
        print(f"| {name} | {' | '.join(cells)} | {noise:.3f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
