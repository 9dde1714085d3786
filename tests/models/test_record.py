import copy
import subprocess
import sys
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from models import nets
from torch import nn

import tensormatch as tm
from tensormatch.models import compare_recordings


def test_keys_follow_the_order_of_running():
    recording = tm.record(nets.Residual().eval(), torch.randn(1, 8, 4, 4))
    assert list(recording) == ["conv1", "bn1", "relu", "conv2", "bn2", "relu#2", ""]


def test_tuples_and_dicts_give_a_key_for_each_part():
    model, inputs = nets.encoder()
    recording = tm.record(model, inputs)
    assert {"blocks.0.attn:0", "blocks.0.attn:1"} < set(recording)
    assert list(recording)[-2:] == [":hidden", ":pooled"]
    tm.assert_equal(recording[":pooled"], model(**inputs)["pooled"])
    tm.assert_equal(tm.record(model, tuple(inputs.values())), recording)
    tm.assert_equal(tm.record(model, {k: v.numpy() for k, v in inputs.items()}), recording)


def test_values_are_from_before_any_change_in_place():
    def unversioned(x):
        x.numpy()[1:] = 7
        return x

    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True), nets.Function(unversioned))
    x = torch.tensor([1.0, -2.0, 3.0])
    recording = tm.record(model, x)
    tm.assert_equal(recording, {"0": [1, -2, 3], "1": [1, 0, 3], "2": [1, 7, 7], "": [1, 7, 7]})
    assert x.tolist() == [1, -2, 3]


def test_a_module_name_may_hold_the_separators():
    model = nn.Sequential()
    model.add_module("a:b#2%41", nn.Linear(4, 4))
    report = tm.compare_models(nets.scaled(model, "a:b#2%41"), model, torch.randn(8, 4))
    assert report.first_divergence == "a:b#2%41"


class Stateful(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.norm, self.fails, self.calls = nn.BatchNorm1d(4), fails, 0
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        self.total = self.total + self.norm(x).sum(0)
        self.cache = x
        if self.fails:
            raise ZeroDivisionError
        return x


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails, tmp_path):
    model, x = Stateful(fails), torch.randn(8, 4)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if fails:
        (tmp_path / "run.npz").write_text("an earlier run")
        with pytest.raises(ZeroDivisionError):
            tm.record(model, x, tmp_path / "run.npz", layer_inputs=True)
        assert [file.read_text() for file in tmp_path.iterdir()] == ["an earlier run"]
    else:
        tm.record(model, x, layer_inputs=True)
    tm.assert_equal(model.state_dict(), state)
    assert model.training and model.calls == 0 and not hasattr(model, "cache")
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), generator)


def test_lists_hooks_and_renormalized_weights_are_put_back_too():
    def install(model, _):  # As Transformers does, to collect hidden states.
        model.history.append("called")
        if not hasattr(model, "installed"):
            model.installed = True
            model[0].register_forward_hook(lambda *_: model.history.append("hook"))

    model = nn.Sequential(nn.Embedding(4, 8, max_norm=0.1))
    model.history = ["built"]
    model.register_forward_pre_hook(install)
    weight = model[0].weight.detach().clone()
    tm.record(model, torch.arange(4))
    tm.assert_equal(model[0].weight, weight)
    model(torch.arange(4))
    assert model.history == ["built", "called", "hook"]


def test_tensors_that_are_plain_attributes_are_put_back():
    def forward(x):
        model.position += 1
        model.last.data = x + model.position
        return model.last

    model = nets.Function(forward)
    model.position, model.last = torch.zeros(()), torch.zeros(20)
    address = model.last.data_ptr()
    assert tm.compare_models(model, model, torch.ones(20)).ok
    assert not model.position and not model.last.any() and model.last.data_ptr() == address


def test_weights_that_are_rescaled_once_stay_rescaled_once():
    def rescale(model, _):  # As RWKV does.
        if not model.rescaled:
            model[0].weight.div_(2)
            model.rescaled = True

    model, x = nn.Sequential(nn.Linear(8, 8)).requires_grad_(False), torch.randn(4, 8)
    model.rescaled = False
    model.register_forward_pre_hook(rescale)
    untouched = copy.deepcopy(model)
    tm.record(model, x)
    tm.assert_equal(model(x), untouched(x))
    assert not model[0]._forward_hooks and not model[0]._forward_pre_hooks


def test_a_stored_recording_of_format_1_still_opens():
    """Never write this file again: it stands for those that users keep."""
    stored = tm.load(Path(__file__).parent / "data/recording_1.safetensors")
    fresh = tm.record(*nets.every_kind_of_key(), layer_inputs=True)
    assert list(stored) == [
        *("a%231:<input>", "a%231", "a%231#2:<input>", "a%231#2"),
        *("split:<input>", "split:0", "split:1", ":half", ":best"),
    ]
    tm.assert_equal(stored, fresh)
    report = compare_recordings(fresh, stored)
    assert report.ok and len(report.layers) == 6 and report.not_compared == {":cache": "object"}


def test_dropout_in_training_mode_is_refused():
    model, inputs = nets.encoder()
    with pytest.raises(tm.Error, match=r"blocks.0.drop is a Dropout .* model.eval\(\)"):
        tm.record(model.train(), inputs)
    with pytest.raises(tm.Error, match="random numbers in training mode"):
        tm.record(nets.chain(nn.functional.dropout), torch.ones(4))
    assert list(tm.record(nn.Sequential(nn.Dropout(0)), torch.ones(4))) == ["0", ""]


def test_sampling_models_draw_the_same_numbers():
    model = nets.chain(lambda x: x + torch.randn_like(x)).eval()
    assert tm.compare_models(model, model, torch.ones(20)).ok


def test_a_compiled_model_keeps_its_paths():
    model, x = nets.resnet()
    compiled = torch.compile(model, backend="eager")
    tm.assert_equal(tm.record(compiled, x), tm.record(model, x))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (len, "has no modules to record"),
        (nn.LazyLinear(2), "no weights yet"),
        ("no.onnx", "No such file"),
    ],
)
def test_what_cannot_be_recorded(model, message):
    with pytest.raises(tm.Error, match=message):
        tm.record(model, torch.ones(2))


def test_objects_without_tensors_are_listed_and_never_enough():
    box = types.SimpleNamespace
    model = nets.chain(abs, lambda x: (x, box(steps=1)))
    report = tm.compare_models(model, model, torch.ones(2))
    assert report.not_compared == {":1": "SimpleNamespace"}
    model = nets.chain(abs, lambda x: box(steps=1))
    with pytest.raises(tm.Error, match="holds no tensor, only a SimpleNamespace"):
        tm.compare_models(model, model, torch.ones(2))


@pytest.mark.parametrize("name", ["run.safetensors", "run.npz", "run"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_file_holds_the_same_in_the_same_order(name, dtype, tmp_path):
    model, x = nets.resnet()
    model, x = model.to(dtype), x.to(dtype)
    streamed = tm.record(model, x, tmp_path / name)
    held, loaded = tm.record(model, x), tm.load(tmp_path / name)
    assert list(streamed) == list(loaded) == list(held)
    tm.assert_equal(loaded, held, bitwise=True)
    assert [file.name for file in tmp_path.iterdir()] == [name]
    faulty = tm.record(nets.scaled(model, "1.1.bn1", 1.5), x)
    assert compare_recordings(faulty, loaded).first_divergence == "1.1.bn1"
    assert tm.compare_models(model, loaded, x).ok


def test_the_command_compares_two_recordings(tmp_path):
    model, inputs = nets.encoder()
    tm.record(nets.scaled(model, "blocks.1.ln_2"), inputs, tmp_path / "port.safetensors")
    tm.record(model, inputs, tmp_path / "reference.npz")
    np.save(tmp_path / "mask.npy", inputs["mask"])
    arguments = [
        "diff",
        "port.safetensors",
        "reference.npz",
        "--first-divergence",
        "--mask=mask.npy",
    ]
    command = [sys.executable, "-c", "from tensormatch.cli import main; exit(main())", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "first divergence: blocks.1.ln_2\n" in result.stdout


def test_streaming_holds_no_more_than_a_layer(tmp_path):
    model, x = nets.chain(*[lambda x: x + 1] * 24), torch.zeros(1 << 18)

    def peak(*path):
        tracemalloc.start()
        tm.record(model, x, *path)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used / x.nbytes

    assert peak() > 24
    assert peak(tmp_path / "run.safetensors") < 4


def test_only_recordings_of_a_known_format_are_compared():
    recording = tm.record(*nets.resnet())
    with pytest.raises(tm.Error, match="expected is not a recording"):
        compare_recordings(recording, tm.TensorMap({"": np.ones(2)}))
    with pytest.raises(tm.Error, match="in format 2"):
        compare_recordings(tm.TensorMap(recording, metadata={"recording": "2"}), recording)


def test_importing_loads_no_framework():
    code = "import sys, tensormatch.models; print(*{'torch', 'onnx', 'numpy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["numpy"]


@pytest.mark.parametrize("depth", [300, 800])
def test_the_samples_of_a_deep_model_fit_an_npz_file(depth, tmp_path):
    model = nets.chain(*[lambda x: x * 1.001] * depth)
    saved = tm.record(model, torch.randn(100), tmp_path / "run.npz")
    assert len(saved) == depth + 1


def test_stored_samples_keep_their_meaning():
    """Never write this text again: it stands for the recordings that users keep."""
    model = nets.Function(lambda x: model.child(x * model.factor))
    model.child, model.factor, x = nn.Identity(), 1, torch.arange(30.0).reshape(5, 6).bfloat16()
    recording = tm.record(model, x)
    samples = (
        "eJx1j7sOwjAMRX8l8pzBaR64FeJHqg55UFGpAoYyIf4d57XBYMW+SY6O3xBv256m83Z/vo4LTGKGsO4PfygHUsxW"
        "CrdIASMadUWDkYxy3CP3nntVc0VcnrPAmSmzXkcq71TiOmHJMfA55D98R1wxM3m2nYmVmagyqTF1uUfsHpnpGjN7"
        "DN2DqkfEHx5UPah56OaRmbHtZv/sBsvnC8G7RMw="
    )
    stored = tm.TensorMap(recording, metadata=recording.metadata | {"samples": samples})
    model.child.register_forward_hook(lambda _, __, x: x * 2)
    assert tm.compare_models(model, stored, x).first_divergence == "child"
    model.factor = 2
    assert tm.compare_models(model, stored, x).first_divergence == ""
    stored.metadata["samples"] = samples[:40]
    with pytest.raises(tm.Error, match="expected is a damaged recording"):
        tm.compare_models(model, stored, x)


def test_an_expanded_buffer_of_nan_is_left_alone():
    model = nn.Linear(2, 2)
    model.register_buffer("unset", torch.tensor(float("nan")).expand(3))
    assert list(tm.record(model, torch.ones(2))) == [""]
    assert model.unset.isnan().all()
