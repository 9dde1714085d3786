"""Tensors inside the frameworks' own functions and transformations."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensormatch as tm
from tensormatch import named


def spelled(tensor):
    return " ".join(name or "_" for name in tensor.names)


def torch_input(**sizes):
    torch.manual_seed(0)
    return named.randn(**sizes, backend="torch", requires_grad=True)


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("np.sin(x) + np.maximum(x, 0.5)", "N C W"),
        ("np.ones(4, 'f4') * x", "N C W"),
        ("np.sum(x, axis=C)", "N W"),
        ("np.mean(x, (N, W), keepdims=True)", "N C W"),
        ("np.max(x)", ""),
        ("np.linalg.norm(x, axis=W)", "N C"),
        ("np.add.reduce(x)", "C W"),
        ("np.add.accumulate(x, axis=1)", "N C W"),
        ("np.multiply.outer(x[0, 0], x[0, 0])", "_ _"),
        ("np.transpose(x)", "W C N"),
        ("np.transpose(x, (C, N, W))", "C N W"),
        ("np.swapaxes(x, axis1=N, axis2=W)", "W C N"),
        ("np.moveaxis(x, N, -1)", "C W N"),
        ("np.concatenate([x, x], axis=C)", "N C W"),
        ("np.concatenate([x, x], axis=None)", "_"),
        ("np.stack([x, x], -1)", "N C W _"),
        ("np.expand_dims(x, 1)", "N _ C W"),
        ("np.where(x > 0.5, x, 0)", "N C W"),
        ("np.take_along_axis(x, np.argsort(x, C), C)", "N C W"),
        ("np.take(x, 0, axis=C)", "_ _"),
        ("np.flip(x, C)", "N C W"),
        ("np.einsum('ijk->ki', x)", "W N"),
        ("np.dot(np.ones((5, 3)), x)", "_ N W"),
        ("np.matmul(x, np.ones((4, 2), 'f4'))", "N C _"),
        ("np.rot90(x)", "_ _ _"),
        ("np.fft.fft(x, axis=W)", "_ _ _"),
    ],
)
def test_numpy_functions(make, expression, names):
    x = make("N=2 C=3 W=4")
    result = eval(expression, {"np": np, "x": x, "N": "N", "C": "C", "W": "W"})
    expected = eval(expression, {"np": np, "x": x.numpy(), "N": 0, "C": 1, "W": 2})
    assert spelled(result) == names
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-5)


def test_numpy_out_and_plain_results():
    x, out = named.ones(N=2, C=3), named.zeros(2, 3)
    assert np.add(x, x, out=out) is out and out.names == x.names
    with pytest.raises(tm.Error, match="Name mismatch"):
        np.negative(x.rename(N="B"), out=out)
    assert (np.shape(x), np.array_equal(x, x), np.asarray(x) is x.array) == ((2, 3), True, True)
    assert spelled(x.astype("f2")) == "N C" and spelled(x.ravel()) == "_"


def test_the_other_operand_keeps_the_framework(make, backend):
    x = make("N=2 C=3")
    for result in (np.float32(2) * x, x * np.float32(2), x.array + x, x + x.array):
        assert (result.backend, result.names, result.dtype) == (backend, x.names, "float32")


def test_frameworks_do_not_mix_silently():
    with pytest.raises(tm.Error, match="cannot combine a numpy tensor with a torch one"):
        named.ones(2) + named.ones(2, backend="torch")
    assert (named.ones(2) + named.ones(2, backend="jax")).backend == "jax"


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("torch.exp(x) + torch.ones(4) * x", "N C W"),
        ("torch.sum(x, 1)", "N W"),
        ("torch.max(x, dim=-1, keepdim=True).values", "N C W"),
        ("torch.cat([torch.empty(0), x, x], 2)", "N C W"),
        ("torch.stack([x, x], dim=1)", "N _ C W"),
        ("torch.permute(x, (2, 0, 1))", "W N C"),
        ("torch.einsum('ijk->ki', x)", "W N"),
        ("torch.zeros_like(x)", "N C W"),
        ("torch.ones(5, 3) @ x", "N _ W"),
        ("torch.arange(9.0)[x.argmax(1), ...]", "N W"),
        ("torch.rot90(x)", "_ _ _"),
        ("x.rot90()", "_ _ _"),
        ("torch.linalg.qr(x).Q", "_ _ _"),
        ("F.scaled_dot_product_attention(x, x, x)", "_ _ _"),
        ("nn.Linear(4, 4)(x)", "N C _"),
        ("nn.Conv1d(3, 3, 2)(x)", "N _ W"),
        ("nn.Sequential(nn.BatchNorm1d(3), nn.LayerNorm(4), nn.GELU(), nn.Dropout())(x)", "N C W"),
        ("nn.Sequential(nn.MaxPool1d(2), nn.AvgPool1d(2), nn.Softmax(1), nn.ReLU())(x)", "N C W"),
        ("nn.Flatten()(x)", "N _"),
        ("nn.Unflatten(2, (2, 2))(x)", "N C _ _"),
        ("torch.special.expit(x)", "N C W"),
        ("torch.unflatten(x, 2, (2, 2))", "N C _ _"),
        ("nn.Embedding(3, 2)(x.argmax(1)) * x.sum()", "N W _"),
        ("nn.MSELoss()(x, x * 2)", ""),
        ("nn.CrossEntropyLoss()(x, x.argmax(1))", ""),
        ("nn.LSTM(4, 2)(x)[0]", "_ _ _"),
        ("nn.MultiheadAttention(4, 2)(x, x, x)[0]", "_ _ _"),
        ("nn.TransformerEncoderLayer(4, 2, 8)(x)", "N C W"),
    ],
)
def test_torch_functions_and_layers(expression, names):
    x, outcomes = torch_input(N=2, C=3, W=4), []
    for given in (x, x.array):
        torch.manual_seed(0)
        result = eval(expression, {"torch": torch, "nn": nn, "F": F, "x": given})
        gradient = (
            torch.autograd.grad((result * result).sum(), given) if result.requires_grad else ()
        )
        outcomes.append((result, *gradient))
    assert spelled(outcomes[0][0]) == names
    for ours, theirs in zip(*outcomes, strict=True):
        assert torch.equal(ours.array, theirs)


def test_torch_checks_names_and_forgets_those_it_cannot_follow():
    x = named.ones(N=2, C=2, backend="torch")
    assert spelled(F.softmax(x, dim="C")) == "N C" and not torch.equal(x, x.t())
    with pytest.raises(tm.Error, match="do not match"):
        F.mse_loss(x, x.t())
    plain = torch.zeros(3)
    plain[named.tensor([2, 0], "K", backend="torch"), ...] = 1
    assert plain.tolist() == [1, 0, 1]
    assert x.tril_() is x and spelled(x) == "N C"
    assert x.swapdims_(0, 1) is x and spelled(x) == "C N"


def test_autograd():
    x, seen = torch_input(N=2, C=3), []
    y = x * 2
    y.retain_grad()
    y.register_hook(seen.append)
    with pytest.warns(UserWarning, match="Autograd was passed a named grad tensor"):
        y.sum("C").backward(named.ones(N=2, backend="torch"))
    assert x.grad.equal(torch.full((2, 3), 2.0)) and y.grad.equal(seen[0])
    x.grad = None
    assert x.array.grad is None and not x.detach().requires_grad


def test_hooks_and_updates_as_people_write_them():
    x = torch_input(N=2, C=3)
    before = x.detach().clone()
    x.register_hook(lambda gradient: tm.Tensor(gradient, "N C") * 2)
    x.sum().backward()
    x.data -= x.grad
    assert x.requires_grad and x.equal(before - 2)
    with pytest.raises(tm.Error, match="do not match"):
        x.data = before.t()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


def test_a_custom_function_never_skips_its_backward():
    x = torch_input(N=2)
    for arguments in ((x, 1), (x, x), (x.detach(), x.array)):
        with pytest.raises(tm.Error, match="would skip its backward"):
            Reversed.apply(*arguments)
    with pytest.raises(RuntimeError, match="would skip its backward"):
        torch.compile(lambda x: Reversed.apply(x * 2, 1), backend="eager")(x)
    double = torch.compile(lambda x: x + x, fullgraph=True, backend="eager")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert spelled(x + x) == spelled(double(x)) == "N"


@pytest.mark.filterwarnings("ignore:For backward hooks")  # Pytest drops our own filter.
def test_module_backward_hooks_fire():
    x, layer, seen = torch_input(N=2, C=3), nn.Linear(3, 4), []
    layer.register_full_backward_hook(lambda _, inputs, outputs: seen.append((*inputs, *outputs)))
    result = layer(x)
    result.sum().backward()
    assert spelled(result) == "N _" and x.grad.equal(seen[0][0]) and seen[0][1].shape == (2, 4)


class Image(tm.Tensor):
    pass


def test_compile_with_a_full_graph():
    layer = nn.Linear(3, 3)

    def model(x):
        y = torch.tanh(layer(x)).refine_names(..., "K") + 1
        y = y.align_to("K", "B", ...).softmax("K") * named.ones(N=2, backend="torch")
        top = y.flatten(["B", "N"], "F").max("F").values[{"K": slice(2)}]
        x = named.vmap(lambda row: row @ layer.weight, "N")(x).where(~(x > 0), x).tril()
        return named.einsum("-> K C", top, x).add_(tm.Tensor(x.array[0], "C"))

    x = Image(torch_input(N=2, C=3))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert type(compiled) is Image and compiled.allclose(model(x)) and spelled(compiled) == "K C"
    gradients = [torch.autograd.grad(each.sum(), x)[0] for each in (compiled, model(x))]
    assert named.allclose(*gradients)


def test_compiled_operators_keep_their_operands_in_order():
    def operators(x, plain):
        changed = x.clone()
        alias = changed
        alias -= plain
        return x @ plain, plain @ x, x - plain, plain - x, x / plain, x < plain, plain**x, changed

    x, plain = torch_input(N=2, C=2).detach().abs(), torch.rand(2, 2)
    compiled = torch.compile(operators, fullgraph=True, backend="eager")(x, plain)
    assert all(map(named.equal, compiled, operators(x, plain)))


def test_torch_save_and_the_meta_device():
    x, file = named.ones(N=2, backend="torch"), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert torch.load(file).equal(x)
    meta = x.to("meta")
    assert isinstance(meta, tm.Tensor) and (meta.placement, spelled(meta + meta)) == ("device", "N")


def test_jit_and_grad():
    x = Image(jnp.arange(6.0).reshape(2, 3), "N C")
    jitted = jax.jit(lambda x: x.align_to("C", "N").softmax("N") * x.sum("N").unsqueeze(1))(x)
    assert type(jitted) is Image and spelled(jitted) == "C N"
    assert jax.grad(lambda x: (x * x).sum("N").sum().array)(x).equal(x * 2)
    loss, gradient = jax.jit(jax.value_and_grad(lambda x: (x * x).sum()))(x)
    assert gradient.equal(x * 2) and loss == 55
    with pytest.raises(TypeError, match="scalar-output"):
        jax.grad(lambda x: x.sum("N"))(x)
    assert spelled(jax.jit(lambda x, at: x[:, [at, 0]])(x, 1)) == "N C"
    assert jax.jacobian(lambda x: x.sum(1))(x.rename(None)).shape == (2, 2, 3)
    assert jax.eval_shape(lambda x: x.t(), x).names == ("C", "N")
    with pytest.raises(TypeError):
        jnp.sum(x)


def test_randomness_under_jit_needs_a_key():
    x = named.ones(N=64, backend="jax")
    with pytest.raises(tm.Error, match="generator="):
        jax.jit(named.dropout)(x)
    drop = jax.jit(lambda x, key: named.dropout(x, generator=key))
    assert not drop(x, jax.random.key(0)).equal(drop(x, jax.random.key(1)))


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_positional_vmap_drops_names_that_it_would_leave_stale(make, backend):
    x = make("N=3 C=3")
    vmap = jax.vmap if backend == "jax" else torch.vmap
    assert spelled(vmap(lambda row: row, 0, 1)(x)) == "_ _"
    with pytest.raises(tm.Error, match="Name 'N' not found"):
        vmap(lambda row: row.sum("N"))(x)


def test_scan_keeps_the_names_of_its_carry_only():
    x = named.ones(T=3, C=3, backend="jax")
    total, steps = jax.lax.scan(lambda total, row: (total + row, total), x[0], x)
    assert (spelled(total), spelled(steps)) == ("C", "_ _")


def test_vmap_by_name(make):
    x, y, scale = make("C=3 N=2"), make("N=2 K=4"), make("C=3")

    def one(x, *, others):
        assert (x.names, others[0].names, others[1].names) == (("C",), ("K",), ("C",))
        return {"outer": (x * others[1]).outer(others[0]), "sum": x.sum("C").array}

    result = named.vmap(one, "N")(x, others=[y, scale])
    assert spelled(result["outer"]) == "N C K" and spelled(result["sum"]) == "N"
    assert result["outer"].allclose(named.einsum("-> N C K", x, y, scale))
    with pytest.raises(tm.Error, match="different sizes"):
        named.vmap(named.add, "N")(x, y[:1])
    with pytest.raises(tm.Error, match="'B' not found"):
        named.vmap(named.neg, "B")(x)
