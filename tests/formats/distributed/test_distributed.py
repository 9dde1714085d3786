"""PyTorch's distributed checkpoints, from its own writers."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from formats.writers import check_view, not_matching, refused
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat

import tensormatch as tm

SAVE_ON_RANKS = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

rank = (os.fork() == 0) + 2 * (os.fork() == 0)
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=4)
mesh = DeviceMesh("cpu", [[0, 1], [2, 3]])
placements = {
    "rows": [Shard(0), Shard(0)], "columns": [Replicate(), Shard(1)], "tiles": [Shard(0), Shard(2)],
    "few": [Shard(0), Shard(0)], "same": [Shard(0), Shard(0)], "norm": [Replicate(), Replicate()],
}
whole = torch.load("whole.pt")
state = whole | {key: distribute_tensor(whole[key], mesh, at) for key, at in placements.items()}
dcp.save(state, checkpoint_id="distcp")
dcp.save(state, checkpoint_id="by_rank", use_collectives=False)
dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("shards", save_distributed=True))
dist.barrier()
os._exit(0)
"""
FORMS = ["distcp", "by_rank", "shards"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("ranks"), torch.Generator().manual_seed(0)
    shapes = {"rows": (13, 6), "columns": (5, 7), "tiles": (5, 2, 9), "few": (2, 3), "norm": (6,)}
    whole = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    whole |= {"same": whole["rows"].flip(0), "step": torch.tensor(7), "none": torch.ones(0, 3)}
    whole["columns"] = whole["columns"].bfloat16()
    torch.save(whole, folder / "whole.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", SAVE_ON_RANKS]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=120)
    return folder


@pytest.fixture
def whole(saved):
    shutil.copytree(saved, ".", dirs_exist_ok=True)
    return torch.load("whole.pt")


@pytest.mark.parametrize("form", FORMS)
def test_any_sharding_gives_the_whole_tensors(whole, form):
    views = tm.load(form).views()
    assert set(views) == set(whole)
    for key, tensor in whole.items():
        check_view(views[key], tensor.view(torch.uint16) if key == "columns" else tensor)
    whole["tiles"][-1, -1, -1] += 1
    assert not_matching(form, whole) == {"tiles"}


def test_no_pytorch_is_imported(whole):
    code = "import sys, tensormatch as tm; tm.assert_equal(tm.load('distcp'), tm.load('shards'))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("form", "name", "cause"),
    [
        ("distcp", "__3_0.distcp", "'__3_0.distcp' is missing"),
        ("distcp", ".metadata", r"\.metadata is missing"),
        ("by_rank", "__3.metadata", "a chunk is missing"),
        ("shards", "shard-00002-model-00001-of-00001.safetensors", "a chunk is missing"),
    ],
)
def test_a_lost_file_is_an_error(whole, form, name, cause):
    Path(form, name).unlink()
    refused(form, cause)


def test_safetensors_without_their_last_ranks_are_an_error_in_a_comparison(whole):
    assert not_matching("shards", whole | {"rows": torch.ones(16, 6)}) == {"rows"}
    for rank in (2, 3, 4):
        Path("shards", f"shard-0000{rank}-model-00001-of-00001.safetensors").unlink()
    for sides in ((tm.load("shards"), whole), (whole, tm.load("shards"))):
        with pytest.raises(tm.Error, match=r"chunks seem to be missing.* after 'shard-00001-"):
            tm.compare(*sides)


def test_a_file_cut_short_is_an_error(whole):
    os.truncate("distcp/__1_0.distcp", os.path.getsize("distcp/__1_0.distcp") - 1)
    refused("distcp", "cut short")


def drop_chunk(metadata):
    del metadata.state_dict_metadata["rows"].chunks[1]


def repeat_chunk(metadata):
    chunks = metadata.state_dict_metadata["rows"].chunks
    chunks[1] = chunks[0]


def drop_place(metadata):
    del metadata.storage_data[next(at for at in metadata.storage_data if at.fqn == "rows")]


def shrink(metadata):
    metadata.state_dict_metadata["rows"].size = torch.Size([12, 6])


def retype(metadata):
    metadata.state_dict_metadata["rows"].properties.dtype = torch.int32


def compress(metadata):
    for place in metadata.storage_data.values():
        place.transform_descriptors = ["stream.zstd/1"]


def run_code(metadata):
    metadata.state_dict_metadata = type("", (), {"__reduce__": lambda _: (os.mkdir, ("ran",))})()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (drop_chunk, r"'rows' of shape \[13, 6\] lacks \d+ values"),
        (repeat_chunk, "chunks that overlap"),
        (drop_place, "the chunk of 'rows' at .* is missing"),
        (shrink, "no room for its chunk"),
        (retype, "'rows' is int32, but its chunk"),
        (compress, "'stream.zstd/1', which cannot be read"),
        (run_code, "no tensors"),
    ],
)
def test_metadata_that_does_not_fit_is_an_error(whole, edit, cause):
    path = Path("distcp/.metadata")
    metadata = pickle.loads(path.read_bytes())
    edit(metadata)
    path.write_bytes(pickle.dumps(metadata))
    refused("distcp", cause)
    assert not os.path.exists("ran")


def test_a_shard_saved_twice_overlaps(whole):
    name = "shards/shard-0000{}-model-00001-of-00001.safetensors"
    shutil.copy(name.format(1), name.format(5))
    refused("shards", "overlap")
    with safe_open(name.format(5), "pt") as file:
        assert "DCP_SHARDING_INFO" in file.metadata()
    save_file(load_file(name.format(1)), name.format(5))
    refused("shards", "lacks DCP_SHARDING_INFO")


def test_replicas_must_agree(whole):
    path, norm = Path("by_rank/__3_0.distcp"), whole["norm"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(norm, norm[::-1]))
    refused("by_rank", "copies of 'norm' differ")


@pytest.mark.parametrize("format", SerializationFormat)
def test_training_state_and_files_beside_it(format):
    model = {"w": torch.arange(12.0).view(3, 4).T, "v": torch.arange(12.0).view(4, 3)}
    if format is SerializationFormat.SAFETENSORS:
        model["w"] = model["w"].contiguous()
    state = {"model": model, "optimizer": {"param_groups": [{"lr": 0.1, "name": "a"}]}, "step": 3}
    writer = dcp.FileSystemWriter("run", single_file_per_rank=True, serialization_format=format)
    dcp.save(state, storage_writer=writer, no_dist=True)
    torch.save({"iteration": 5}, "run/common.pt")
    assert not not_matching("run", state | {"common": {"iteration": 5}})
    assert not_matching("run", state | {"step": 4}) == {"step", "common.iteration"}
