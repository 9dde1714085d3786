import multiprocessing
import os
import pickle
import signal
import socket
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import dask
import gguf
import h5py
import numpy as np
import onnx
import pytest
import torch
from distributed import Client, LocalCluster, WorkerPlugin

import tensormatch as tm
from tensormatch.engine import cluster


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(cluster, "TASK", 1 << 17)
    monkeypatch.setattr(cluster, "_PER_PAIR", 1 << 13)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    rng = np.random.default_rng(0)
    expected = {f"big.{n}": rng.normal(size=(900, 700)).astype(np.float32) for n in range(4)}
    expected |= {f"small.{n}": rng.normal(size=5) for n in range(40)}
    expected |= {"tiny": expected["big.0"] * 1e-9, "empty": np.zeros((0, 2)), "step": np.array(3)}
    actual = {key: value.copy() for key, value in expected.items()}
    actual["big.1"][500:504] = 0
    actual["big.2"][[3, 800], 7] = np.nan
    actual["big.3"] = actual["big.3"].T
    actual["tiny"] *= 2  # Fails only in a second scan, under the capped tolerance.
    actual["small.7"][2] += 1
    folder = tmp_path_factory.mktemp("cluster")
    tm.save(actual, folder / "a.safetensors")
    tm.save(expected, folder / "e.safetensors")
    return folder / "a.safetensors", folder / "e.safetensors"


class Watched(ThreadPoolExecutor):
    """Sends tasks as another process would get them, and notes their sizes."""

    def __init__(self):
        super().__init__(2)
        self.sizes = []

    def submit(self, *call):
        sent = pickle.dumps(call)
        self.sizes.append(len(sent))
        return super().submit(*pickle.loads(sent))


@pytest.mark.parametrize("ahead", [0, 2, 512])
def test_workers_get_ranges_and_the_report_is_the_local_one(paths, monkeypatch, ahead):
    monkeypatch.setattr(cluster, "_TASKS_AHEAD", ahead)
    sides = [tm.load(path) for path in paths]
    with Watched() as executor:
        assert tm.compare(*sides, executor=executor).to_dict() == tm.compare(*sides).to_dict()
    assert 30 < len(executor.sizes) < 50, "large tensors are cut, and small ones share a task"
    assert max(executor.sizes) < 20_000


def test_many_tensors_are_in_flight_before_the_first_result_is_needed():
    with Watched() as executor:
        sides = [dict.fromkeys("abcdef", np.full(1 << 17, value)) for value in (1, 2)]
        assert not tm.all_equal(*sides, executor=executor)
    assert len(executor.sizes) == 6


def test_assertions_use_the_executor(paths):
    actual, expected = map(tm.load, paths)
    with Watched() as executor:
        tm.assert_close(expected, expected, executor=executor)
        assert executor.sizes
        with pytest.raises(tm.MismatchError, match=r"big\.1"):
            tm.assert_close(actual, expected, executor=executor)
        assert not tm.all_close(actual, expected, include="tiny", executor=executor)
        assert not tm.all_close({"a": 1}, {"a": 1, "b": 2}, executor=executor)
        with pytest.warns(tm.WeakCheckWarning):
            tm.assert_close(np.ones(3), np.ones(3), atol=5, executor=executor)


@pytest.mark.parametrize("name", ["f.npz", "f.pt", "f.h5", "f.gguf", "f.onnx"])
def test_every_format_travels_as_offsets(tmp_path, name):
    path, values = tmp_path / name, np.random.default_rng(0).random((600, 512), np.float32)
    if name == "f.npz":
        np.savez_compressed(path, w=values)
    elif name == "f.pt":
        torch.save({"w": torch.from_numpy(values)}, path)
    elif name == "f.h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("w", data=values, compression="gzip")
    elif name == "f.onnx":
        weights = [onnx.numpy_helper.from_array(values, "w")]
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "", [], [], weights)), path)
    else:
        writer, kind = gguf.GGUFWriter(path, "test"), gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor("w", gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    values[550] = 0
    tm.save({"w": values}, tmp_path / "e.safetensors")
    sides = tm.load(path), tm.load(tmp_path / "e.safetensors")
    with Watched() as executor:
        report = tm.compare(*sides, check_dtype=False, executor=executor)
    assert report.to_dict() == tm.compare(*sides, check_dtype=False).to_dict()
    assert not report.ok and max(executor.sizes) < 20_000


def test_a_process_pool_with_a_mask(paths):
    sides = [tm.load(path) for path in paths]
    options = {"include": "big.[012]", "mask": np.arange(700) != 7}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        report = tm.compare(*sides, **options, executor=executor)
    assert report.to_dict() == tm.compare(*sides, **options).to_dict()
    assert [entry.path for entry in report.entries if not entry.ok] == ["big.1"]


def test_trouble_is_an_error_and_no_verdict(tmp_path):
    with pytest.raises(tm.Error, match="executor must be"):
        tm.assert_close(1.0, 1.0, executor=4)
    np.save(tmp_path / "gone.npy", np.ones(3))
    gone = tm.load(tmp_path / "gone.npy")
    (tmp_path / "gone.npy").unlink()
    with Watched() as executor, pytest.raises(tm.Error, match=r"on a worker: .*gone\.npy"):
        tm.compare(gone, gone, executor=executor)
    with pytest.raises(tm.Error, match="after shutdown"):
        tm.assert_close(np.ones(3), np.ones(3), executor=executor)


def test_a_task_that_is_lost_runs_again(paths):
    class LosesFirstTask(Watched):
        def submit(self, *call):
            return super().submit(*call) if self.sizes else super().submit(int, "lost")

    sides = [tm.load(path) for path in paths]
    with LosesFirstTask() as executor:
        assert tm.compare(*sides, executor=executor).to_dict() == tm.compare(*sides).to_dict()


@pytest.fixture
def impatient():
    """Dask tries a dead worker or an absent scheduler for 30 seconds."""
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        yield


def test_a_dask_cluster_that_loses_a_worker_midway(paths, run, impatient):
    class DiesInThirdTask(WorkerPlugin):
        started = 0

        def __init__(self, pid):
            self.pid = pid

        def transition(self, key, start, finish, **_):
            self.started += finish == "executing"
            if os.getpid() == self.pid and self.started == 3:
                os.kill(os.getpid(), signal.SIGKILL)

    line = f"diff {paths[0]} {paths[1]} --json"
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **settings) as local, Client(local) as client:
        process = local.workers[0].process.process
        client.register_plugin(DiesInThirdTask(process.pid))
        remote = run(f"{line} --scheduler {local.scheduler_address}")
        assert process.exitcode == -signal.SIGKILL
    assert (remote.code, remote.json) == (1, run(line).json)


def test_a_scheduler_that_does_not_answer(paths, run):
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        code, _, err = run(f"diff {paths[0]} {paths[1]} --scheduler {address}")
    assert code == 2 and address in err and err.count("\n") == 1
