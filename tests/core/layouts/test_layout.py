"""Spellings, and which axes their letters find."""

import numpy as np
import pytest

import tensormatch as tm
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.layouts.layout import known_layouts


def counting(shape, names=None, dtype="f4"):
    return tm.Tensor(np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape), names)


@pytest.mark.parametrize(
    ("layout", "shape", "index", "offset"),
    [
        ("NC1HWC0", (2, 19, 2, 3), (1, 17, 1, 2), 369),
        ("FRACTAL_Z", (18, 35, 2, 3), (17, 20, 1, 2), 5908),
        ("FRACTAL_NZ", (18, 35), (17, 20), 788),
        # o = 5 and i = 6 = 1 * 4 + 2, in a block of [4i][16o][4i].
        ("OIHW4i16o4i", (16, 16, 1, 1), (5, 6, 0, 0), 1 * 64 + 5 * 4 + 2),
    ],
)
def test_offsets_worked_by_hand(layout, shape, index, offset):
    plain = counting(shape)
    assert plain.to_layout(layout).storage.ravel()[offset] == plain.array[index]


@pytest.mark.parametrize(
    ("layout", "shape", "storage_shape"),
    [
        ("ND", (2, 19, 5), (2, 19, 5)),
        ("kLINEAR", (), ()),
        ("NHWC", (2, 19, 5, 7), (2, 5, 7, 19)),
        ("HWCN", (2, 19, 5, 7), (5, 7, 19, 2)),
        ("NC1HWC0", (2, 19, 5, 7), (2, 2, 5, 7, 16)),
        ("NDC1HWC0", (2, 19, 3, 5, 7), (2, 3, 2, 5, 7, 16)),
        ("FRACTAL_Z", (33, 19, 5, 7), (70, 3, 16, 16)),
        ("FRACTAL_Z_3D", (33, 19, 3, 5, 7), (210, 3, 16, 16)),
        ("FRACTAL_NZ", (2, 3, 18, 35), (2, 3, 3, 2, 16, 16)),
        ("kCHW4", (19, 5, 7), (5, 5, 7, 4)),
        ("kCHW32", (3, 2, 19, 5, 7), (3, 2, 1, 5, 7, 32)),
        ("kHWC", (2, 19, 5, 7), (2, 5, 7, 19)),
        ("kHWC8", (2, 19, 5, 7), (2, 5, 7, 24)),
        ("kDHWC8", (2, 19, 3, 5, 7), (2, 3, 5, 7, 24)),
        ("kCDHW32", (2, 19, 3, 5, 7), (2, 1, 3, 5, 7, 32)),
        ("nChw8c", (2, 19, 5, 7), (2, 3, 5, 7, 8)),
        ("KM16m32k", (4, 18, 35), (4, 2, 2, 16, 32)),
        ("NC4cHW", (2, 19, 5, 7), (2, 5, 4, 5, 7)),
        ((0, 2, 1), (2, 19, 5), (2, 5, 19)),
    ],
)
def test_storage_shapes(layout, shape, storage_shape):
    stored = counting(shape).to_layout(layout)
    assert (stored.shape, stored.storage_shape) == (shape, storage_shape)
    assert (stored.storage.shape, stored.storage.nbytes) == (storage_shape, stored.nbytes)


@pytest.mark.parametrize(
    "spellings",
    [
        ("NC1HWC0", "nc1hwc0", " NCHW16c\n", "nChw16c", "aBcd16b", "kCHW16", "...CHW16c"),
        ("FRACTAL_Z", "CHWN16n16c", "BcdA16a16b", "IHWO16o16i"),
        ("FRACTAL_NZ", "…KM16m16k", "BA16a16b", "NCWH16h16w"),
        ("NHWC", "nhwc", "acdb", "kHWC", (0, 2, 3, 1), [0, 2, 3, 1], "0,2,3,1", "(0, 2, 3, 1)"),
        ("NC1HWC0:8", tm.Layout("NC1HWC0", c0=8), "NCHW8c"),
    ],
)
def test_spellings_of_one_layout_store_the_same_bytes(spellings):
    plain = counting((17, 19, 2, 3))
    assert len({plain.to_layout(each).storage.tobytes() for each in spellings}) == 1
    for each in spellings:
        assert tm.Layout(str(tm.Layout(each))) == tm.Layout(each) == each


@pytest.mark.parametrize(
    ("dtype", "c0"), [("float32", 16), ("float16", 16), ("int8", 32), ("int4", 64), ("int2", 128)]
)
def test_c0_follows_the_dtype(dtype, c0):
    assert tm.Layout("NC1HWC0").tiling((1, 1, 1, 1), DTYPES[dtype]).storage_shape[-1] == c0
    assert tm.Layout("FRACTAL_NZ").tiling((1, 1), DTYPES[dtype]).storage_shape[-2:] == (16, c0)
    assert tm.Layout("NC1HWC0", c0=4).tiling((1, 1, 1, 1), DTYPES[dtype]).size == 4


@pytest.mark.parametrize(
    "names", ["N H W C", "n h w c", "B H W C", "batch height width channels", (None, "H", "W", "C")]
)
def test_letters_follow_names(names):
    plain = counting((2, 19, 3, 5))
    last = tm.Tensor(plain.array.transpose(0, 2, 3, 1), names)
    for layout in ("NC1HWC0", "FRACTAL_Z", "kCHW4", "NHWC"):
        assert np.array_equal(last.to_layout(layout).storage, plain.to_layout(layout).storage)


@pytest.mark.parametrize("names", ["K M", "B A", "rows columns"])
def test_fractal_nz_takes_the_last_axes_whatever_their_names(names):
    assert counting((18, 35), names).to_layout("FRACTAL_NZ").storage_shape == (3, 2, 16, 16)


@pytest.mark.parametrize(
    ("layout", "shape", "names", "says"),
    [
        ("NC1HWC0", (2, 3), None, "needs 4 axes, not 2"),
        ("NHWC", (1, 2, 3, 4, 5), None, "needs 4 axes, not 5"),
        ("FRACTAL_NZ", (3,), None, "at least 2"),
        ((1, 0), (1, 2, 3), None, "needs 2 axes"),
        ("NCHW8c", (1, 2, 3, 4, 5), "N C D H W", "leaves out an axis"),
        ("FRACTAL_Z", (1, 2, 3, 4), "H W I O", "C or N"),
        ("NCHX8c", (1, 2, 3, 4), "N C H W", "means by X"),
        ("XY4x", (3, 4), None, "X or Y"),
    ],
)
def test_a_layout_that_does_not_suit_the_axes_is_refused(layout, shape, names, says):
    with pytest.raises(tm.Error, match=says):
        counting(shape, names).to_layout(layout)


@pytest.mark.parametrize(
    ("text", "position", "says"),
    [
        ("NCHW16", 4, "small letter after it"),
        ("NCHWc", 4, "a size for a block"),
        ("NCHW16C", 6, "is small"),
        ("NCHW16x", 6, "no axis X"),
        ("NCHW0c", 4, "blocks hold 1 to"),
        ("NCHW9999c9999n", 9, "blocks hold 1 to"),
        ("NCHC", 3, "comes twice"),
        ("NC-HW", 2, "expected an axis"),
        ("", 0, "expected an axis"),
        ("FRACTAL_ZN", 0, "FRACTAL_NZ"),
    ],
)
def test_a_bad_spelling_points_at_the_fault(text, position, says):
    with pytest.raises(tm.Error, match=says) as caught:
        tm.Layout(text)
    _, shown, caret, *_ = str(caught.value).splitlines()
    assert caret.index("^") == shown.index("'") + 1 + position


@pytest.mark.parametrize(
    ("spec", "c0"), [((0, 2, 2), None), ((0.0, 1), None), (None, None), ("NHWC", 8), ("NC1HWC0", 0)]
)
def test_bad_arguments(spec, c0):
    with pytest.raises(tm.Error):
        tm.Layout(spec, c0=c0)


@pytest.mark.parametrize("shape", [(2, 19, 2, 3), (1, 16, 1, 1), (18, 35), (2, 3, 2, 2, 3), (5,)])
def test_known_layouts_are_distinct(shape):
    plain, dtype = counting(shape), DTYPES["float32"]
    layouts = list(known_layouts(shape, dtype))
    stored = [plain.to_layout(layout).storage.tobytes() for layout in layouts]
    assert str(layouts[0]) == "ND"
    assert len(set(stored)) == len(layouts)
    sizes = [dtype.nbytes(layout.tiling(shape, dtype).size) for layout in layouts]
    assert sizes == list(map(len, stored))
