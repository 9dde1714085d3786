"""Large blocks are unpacked by other copies than small ones."""

import numpy as np
import pytest

import tensormatch as tm
from tensormatch.backends import view_of


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("FRACTAL_NZ", (128, 96)),
        ("FRACTAL_NZ", (2, 70, 50)),
        ("FRACTAL_Z", (128, 64, 3, 3)),
        ("FRACTAL_Z", (40, 50, 1, 1)),
        ("FRACTAL_Z", (20, 35, 2, 5)),
        ("NC1HWC0", (9, 40, 3, 2)),
        ("NC1HWC0", (2, 40, 7, 7)),
        ("NHWC", (99, 3, 2, 4)),
    ],
)
def test_any_box_holds_the_logical_values(layout, shape, dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(0, np.iinfo(dtype).max, shape, dtype)
    view = view_of(tm.Tensor(values).to_layout(layout))
    np.testing.assert_array_equal(view.read(), values, strict=True)
    for _ in range(5):
        box = tuple(slice(int(rng.integers(size // 2 + 1)), size) for size in shape)
        np.testing.assert_array_equal(view.read(box), values[box], strict=True)
