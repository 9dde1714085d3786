"""When PyTorch and JAX are patched. A patch is permanent, so each test has its own interpreter."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import tensormatch as tm


def run(script, cwd=None):
    subprocess.run([sys.executable, "-c", script], check=True, cwd=cwd)


def test_classes_made_before_a_framework_is_imported_are_pytrees():
    run("""
import importlib.util, sys
import numpy as np, tensormatch as tm
class Early(tm.Tensor): pass
x = Early(np.ones(2), "N")
repr(tm.named.sum(x + x, "N"))
assert not {"torch", "jax", "ml_dtypes", "numba", "scipy"} & set(sys.modules)
assert importlib.util.find_spec("jax")
import jax, torch.utils._pytree
assert jax.tree.leaves(x)[0] is torch.utils._pytree.tree_leaves(x)[0] is x.array
""")


def test_a_framework_is_patched_only_once_a_tensor_holds_its_array(tmp_path):
    tm.save({"w": np.ones(2, "float32")}, tmp_path / "model.safetensors")
    (tmp_path / "tensor.pickle").write_bytes(pickle.dumps(tm.Tensor(torch.ones(2), "N")))
    script = """
import pickle, warnings
import jax, torch, tensormatch as tm
from torch.utils.hooks import BackwardHook

def in_torch():
    filters = [each for each in warnings.filters if "backward hooks" in str(each)]
    return BackwardHook.setup_input_hook, BackwardHook.setup_output_hook, filters

def in_jax():
    return jax._src.api._check_scalar, jax._src.lax.lax._one_vjp

torch_before, jax_before = in_torch(), in_jax()
w = tm.load("model.safetensors")["w"]
plain = torch.ones(2)
tm.assert_close(plain, w * 1)
tm.assert_close(jax.numpy.ones(2), w)
tm.assert_same_memory(plain, plain)
assert torch.zeros(2, dtype=w.dtype).dtype is torch.float32
assert (in_torch(), in_jax()) == (torch_before, jax_before)

# Under grad the Tensor holds a tracer, just in time for it to be the loss.
assert jax.grad(lambda w: (w * w).sum())(w).tolist() == [2, 2]
assert in_jax() != jax_before and in_torch() == torch_before

with open("tensor.pickle", "rb") as file:
    assert pickle.load(file).names == ("N",)
assert all(new != old for new, old in zip(in_torch(), torch_before))
"""
    run(script, cwd=tmp_path)


def test_the_first_tensor_may_be_built_in_a_compiled_function():
    run("""
import torch
from tensormatch import Tensor
from torch._dynamo.variables import BuiltinVariable

before = BuiltinVariable.call_function
assert before.__module__.startswith("torch")
a, b = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([[0.0, 1], [1, 0]])
product = torch.compile(lambda a, b: (Tensor(a, "N C") @ b).array, fullgraph=True, backend="eager")
assert torch.equal(product(a, b), a @ b) and BuiltinVariable.call_function is not before
""")


@pytest.mark.parametrize(
    "release",
    [
        "Builtin.call_function = lambda self, tx, a, k, new=0: call(self, tx, a, k)",
        "torch.__version__ = type(torch.__version__)('3.0.0')",
    ],
    ids=["other parameters", "other version"],
)
def test_an_unknown_compiler_is_left_alone_and_refuses_tensors(release):
    run(f"""
import pytest, torch, tensormatch as tm
from torch._dynamo.variables import BuiltinVariable as Builtin

call = Builtin.call_function
{release}
before, plain = Builtin.call_function, torch.ones(2)
x = tm.Tensor(plain, "N")
assert Builtin.call_function is before
assert torch.compile(lambda p: p @ p, fullgraph=True, backend="eager")(plain) == 2
with pytest.raises(RuntimeError, match="cannot compile a Tensor safely"):
    torch.compile(lambda x: x @ plain, fullgraph=True, backend="eager")(x)
""")
