"""Opening and reading files from the page cache, against each format's own library.

python benchmarks/formats.py
"""

import os
import tempfile

import gguf
import numpy as np
import onnx
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from timing import best, duration, header, ratio, row

import tensormatch as tm
from tensormatch.core.boxes import tiles
from tensormatch.engine.cpu.host import SMALL


def touch(array):
    return array.reshape(-1).view(np.uint8).max()


def read_ours(path):
    """As a scan does: a small tensor whole, and a large one in blocks."""
    for view in tm.load(path).views().values():
        for box in [None] if view.size <= SMALL else tiles(view.shape, 1 << 21):
            touch(view.read(box))


def read_safetensors(path):
    with safe_open(path, "np") as file:
        for key in file.keys():  # noqa: SIM118
            touch(file.get_tensor(key))


def read_npz(path):
    with np.load(path) as archive:
        for key in archive:
            touch(archive[key])


def read_torch(path):
    for tensor in torch.load(path, mmap=True).values():
        touch(tensor.numpy())


def read_onnx(path):
    for tensor in onnx.load(path).graph.initializer:
        touch(onnx.numpy_helper.to_array(tensor))


def read_gguf(path):
    for tensor in gguf.GGUFReader(path).tensors:
        touch(gguf.dequantize(tensor.data, tensor.tensor_type))


def write_torch(arrays, path):
    torch.save({key: torch.from_numpy(array) for key, array in arrays.items()}, path)


def write_onnx(arrays, path):
    tensors = [onnx.numpy_helper.from_array(array, key) for key, array in arrays.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors)), path)


def write_gguf(arrays, path):
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q8_0
    writer.add_token_list([f"token{number}" for number in range(128_000)])
    for key, array in arrays.items():
        writer.add_tensor(key, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder):
    rng = np.random.default_rng(0)
    large = {f"w{n}": rng.standard_normal((2048, 4096), np.float32) for n in range(8)}
    small = {f"w{n}": rng.standard_normal(16, np.float32) for n in range(100_000)}
    some = dict(list(small.items())[:10_000])
    header("File", "tensormatch", "Its own library", "Ratio")
    for label, name, arrays, write, read in (
        ("safetensors, 256 MiB", "a.safetensors", large, save_file, read_safetensors),
        ("safetensors, 100,000 tensors", "a.safetensors", small, save_file, read_safetensors),
        ("npz, 256 MiB", "a.npz", large, lambda a, path: np.savez(path, **a), read_npz),
        ("npz, 10,000 tensors", "a.npz", some, lambda a, path: np.savez(path, **a), read_npz),
        (
            "npz, compressed, 32 MiB",
            "a.npz",
            {"w": large["w0"]},
            lambda a, path: np.savez_compressed(path, **a),
            read_npz,
        ),
        ("PyTorch, 256 MiB", "a.pt", large, write_torch, read_torch),
        ("PyTorch, 10,000 tensors", "a.pt", some, write_torch, read_torch),
        ("ONNX, 256 MiB", "a.onnx", large, write_onnx, read_onnx),
        ("GGUF, 67M Q8_0 values, 128,000 tokens", "a.gguf", large, write_gguf, read_gguf),
    ):
        path = os.path.join(folder, name)
        write(arrays, path)
        ours, peer = (best(lambda f=f, path=path: f(path), 0.3, 2) for f in (read_ours, read))
        row([label, duration(ours), duration(peer), ratio(peer, ours)])
        os.remove(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
