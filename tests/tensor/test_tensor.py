"""The wrapper itself: what it holds, how it prints, and its class."""

import array
import ast
import ctypes
import pickle
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import tensormatch as tm
from tensormatch import named
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import View


class Counting(View):
    """Lazy values, which say how many of them were read."""

    def __init__(self, *shape):
        super().__init__(DTYPES["int64"], shape, ("row", "col"))
        self.reads = 0

    def block(self, box):
        values = np.add.outer(*[np.arange(part.start, part.stop) for part in box])
        self.reads += values.size
        return values


def test_attributes(make, backend):
    x = make("N=2 C=3")
    assert tm.Tensor(x.array).array is x.array and not hasattr(x, "__dict__")
    assert (x.shape, x.strides, x.nbytes, x.placement) == ((2, 3), (3, 1), 24, "host")
    assert x.dtype == "float32" == x.dtype.name and x.dtype == torch.float32
    assert x.address == np.from_dlpack(x).ctypes.data and x.layout is None
    assert f"{x[0, 0]:.3f}" == f"{float(x[0, 0]):.3f}" and [5, 6][x.argmax() * 0] == 5
    with pytest.raises(AttributeError, match="no attribute 'nonsense'"):
        _ = x.nonsense


def test_what_can_be_wrapped():
    assert tm.Tensor([[1, 2]], "N C").shape == (1, 2) and tm.Tensor(np.float32(1)).shape == ()
    assert tm.Tensor(array.array("h", [1, 2])).tolist() == [1, 2]
    for value in (None, "text", {}, [[1], [2, 3]]):
        with pytest.raises(tm.Error, match="array"):
            tm.Tensor(value)


def test_lazy_data_is_read_only_when_needed():
    view = Counting(10**5, 10**5)
    x = tm.Tensor(view).rename(row="N")
    assert (x.names, x.nbytes, x.dtype, x.address) == (("N", "col"), 8 * 10**10, "int64", None)
    assert not hasattr(x, "nonsense") and view.reads == 0
    assert "199998]" in repr(x) and x.slice(2, offset=10**5).tolist() == [1, 2]
    assert view.reads < 10**6
    small = tm.Tensor(Counting(2, 2))
    assert small.sum("row").tolist() == [1, 3] and pickle.loads(pickle.dumps(small)).equal(small)
    with pytest.raises(tm.Error, match="cannot be changed in place"):
        small.zero_()


def test_from_buffer_sees_later_writes():
    buffer = bytearray(16)
    x = tm.Tensor.from_buffer(buffer, (2, 3), "int16", "N C", offset=2)
    nibbles = tm.Tensor.from_buffer(buffer, 5, "int4")
    buffer[2] = 7
    assert x[0, 0] == 7 and (x == 7).any() and not (x == 7).all()
    assert (nibbles.tolist(), nibbles.nbytes) == ([0, 0, 0, 0, 7], 3)
    assert tm.Tensor.from_buffer(b"\x00\x01", dtype=">u2").tolist() == [1]
    assert tm.Tensor.from_buffer(array.array("f", [1, 2])).dtype == "float32"
    for options in ({"shape": 9}, {"offset": 1}, {"offset": 17}, {"shape": -1}):
        with pytest.raises(tm.Error, match=r"bytes|negative"):
            tm.Tensor.from_buffer(buffer, dtype="int16", **options)


def test_from_address_sees_later_writes_and_keeps_its_owner():
    memory = np.zeros(6, "f4")
    x = tm.Tensor.from_address(memory.ctypes.data, (2, 3), "float32", owner=memory)
    memory[4] = 5
    owner, row = weakref.ref(memory), x[1]
    del memory, x
    assert owner() is not None and row.tolist() == [0, 5, 0]
    assert tm.Tensor.from_address(0, (0, 3), "float32").shape == (0, 3)
    with pytest.raises(tm.Error, match="not the address"):
        tm.Tensor.from_address(ctypes.c_void_p(), 1, "float32")


def test_dtype_codes():
    assert tm.Tensor.from_buffer(bytes(4), dtype=16).dtype == "bfloat16"
    unknown = tm.Tensor.from_buffer(bytes(4), 4, 127)
    assert repr(unknown) == "Tensor(..., shape=(4,), dtype=Unknown(127))"
    with pytest.raises(tm.Error, match=r"Unknown\(127\) cannot be read"):
        tm.assert_equal(unknown, unknown)


def test_slice(make, backend):
    x = make("N=2 C=3", np.arange(6, dtype="f4"))
    part = x.slice((2, 2), offset=1)
    assert (part.tolist(), part.names) == ([[1, 2], [3, 4]], (None, None))
    for offset in (3, -1):
        with pytest.raises(tm.Error, match="overrun"):
            x.slice((2, 2), offset=offset)
    if backend != "jax":
        assert part.address == x.address + 4
        with pytest.raises(tm.Error, match="contiguous"):
            x.t().slice(2)


def test_repr():
    assert repr(tm.Tensor([1, 2])) == "Tensor([1, 2], shape=(2,), dtype=int64)"
    x = named.ones(N=2, dtype="bfloat16", backend="torch", requires_grad=True)
    assert repr(x * 2) == (
        "Tensor([2., 2.], shape=(2,), dtype=bfloat16, backend='torch', grad_fn=<MulBackward0>, "
        "names=('N',))"
    )
    assert repr(tm.Tensor(np.arange(1000), "N")).startswith("Tensor([  0,   1,   2, ..., 997, 998,")
    for shape in ((30, 30, 30), (2,) * 12, (0, 3), ()):
        assert len(repr(named.zeros(shape))) < 3000
    assert repr(named.zeros(2, backend="torch", device="meta")).startswith("Tensor(..., shape")


def test_comparisons_use_the_names(make):
    x = make("N=2 C=2")
    assert tm.compare(x, x.t()).to_dict()["entries"][0]["problems"][0] == "names"
    assert tm.all_equal(x, x.t(), align=True) and x == tm.close_to(x.array)
    assert "N=" in str(tm.compare(x + 1, x))


class Image(tm.Tensor):
    pass


def test_subclasses_survive(make):
    x, plain = Image(make("N=2 C=3")), make("C=3")
    results = plain + x, x.sum("C"), x[0], named.cat([x, x]), np.sin(x), named.ones_like(x)
    assert {type(each) for each in (*results, *x.max("C"), x.align_to("C", "N"))} == {Image}
    x.source = "camera"
    assert vars(pickle.loads(pickle.dumps(x))) == {"source": "camera"}


def test_the_classes():
    assert type(tm.Tensor) is type(Image) is named.TensorMeta
    assert not isinstance(named.zeros(1), named.TensorMeta)
    (base,) = tm.Tensor.__bases__
    with pytest.raises(TypeError, match="cannot be built"):
        base()
    with pytest.raises(TypeError, match="cannot be subclassed"):
        type("Direct", (base,), {})


def test_contracts(make):
    x = make("N=2 C=3 _=4")
    for key in ("N C=3 *", "N ...", "... C 4", "N C ... *", ..., ("* * *", "f16", torch.float32)):
        assert isinstance(x, tm.Tensor[key]), key
    for key in ("N C=2 *", "C N *", "N C W", "N C", "N C * * ...", "", (..., "float16")):
        assert not isinstance(x, tm.Tensor[key]), key
    assert not isinstance(x.array, tm.Tensor[...]) and not isinstance(x, Image[...])
    assert isinstance(None, tm.Tensor["N"] | None)
    for key in ("N=x", "N N", "N,C", 3, ("N", "float33")):
        with pytest.raises(tm.Error):
            tm.Tensor[key]


def test_the_stubs_follow_the_table():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "write_stubs.py")
    for path, text in script["stubs"]().items():
        assert ast.dump(ast.parse(path.read_text())) == ast.dump(ast.parse(text)), path
