import pytest

import tensormatch as tm
from tensormatch import named


@pytest.mark.parametrize("kind", ["empty", "zeros", "ones", "rand", "randn"])
def test_factories(backend, kind):
    make, like = getattr(named, kind), getattr(named, f"{kind}_like")
    x = make(N=2, C=3, backend=backend, device="cpu")
    for made in (x, make(2, 3, names="N C", backend=backend), like(x)):
        assert isinstance(made, tm.Tensor["N=2 C=3", "float32"]) and made.backend == backend
    assert isinstance(like(x, dtype="bfloat16", names="A B"), tm.Tensor["A B", "bfloat16"])
    assert like(x.array).names == (None, None) and make((), backend=backend).shape == ()


def test_full_and_tensor(backend):
    for x in (
        named.full((2,), 7.5, names="N", backend=backend),
        named.full(7.5, N=2, backend=backend),
    ):
        assert (x.tolist(), x.names, x.dtype) == ([7.5, 7.5], ("N",), "float32")
    assert named.full_like(x, 2).equal(named.tensor([2.0, 2.0], "N", backend=backend))
    assert named.full(3, 1, backend=backend).dtype.kind == "int"
    assert named.tensor([1], names=[], backend=backend).names == (None,)
    copied = named.tensor(x, names=None)
    assert copied.equal(x) and copied.address != x.address
    assert named.tensor(x, backend="numpy", dtype="bfloat16").tolist() == [7.5, 7.5]


@pytest.mark.parametrize(
    ("expression", "phrase"),
    [
        ("named.zeros(2, C=3)", "not both"),
        ("named.zeros(-1)", "negative"),
        ("named.zeros(2, dtpye='float32')", "dtpye"),
        ("named.zeros(2, backend='tf')", "unknown backend"),
        ("named.zeros(2, device='cuda')", "cannot be on 'cuda'"),
        ("named.zeros(2, requires_grad=True)", "only PyTorch"),
        ("named.zeros(2, dtype='float64', backend='jax')", "jax_enable_x64"),
        ("named.rand(2, dtype='int32')", "floats"),
        ("named.full((2, 3))", "fill_value"),
    ],
)
def test_refusals(expression, phrase):
    with pytest.raises(tm.Error, match=phrase):
        eval(expression, {"named": named})
