"""A scale that wastes most of the codes does not excuse what correct rounding to it loses."""

import pytest
import torch
from formats.quantized import quantizers as q

import tensormatch as tm
from tensormatch.backends import view_of
from tensormatch.core.quantized import terms

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
WEIGHT = q.weights(96, 256, dtype=torch.float32)


def quantized(weight, axis, factor):
    scale = weight.abs().amax(1 - axis).clamp(min=1e-9) / 127
    scale[[3, 40]] *= factor
    zero = torch.zeros(len(scale), dtype=torch.int64)
    return torch.quantize_per_channel(weight, scale, zero, axis, torch.qint8)


@pytest.mark.parametrize("axis", [0, 1])
def test_channels_that_an_oversized_scale_wiped_out_fail(axis):
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    assert tm.all_close(quantized(weight, axis, 1), weight, check_dtype=False)
    (entry,) = tm.compare(quantized(weight, axis, 1000), weight, check_dtype=False).entries
    assert not entry.ok and 120 < entry.mismatched <= 128

    weight.movedim(axis, 0)[3, -1] = 1e4  # Beside an outlier, the rest is rightly zero.
    assert tm.all_close(quantized(weight, axis, 1), weight, check_dtype=False)
    weight.movedim(axis, 0)[[3, 40]] = 0  # Quantizers give an empty channel any scale.
    assert tm.all_close(quantized(weight, axis, 1e11), weight, check_dtype=False)


def in_groups(weight, bits, size, change):
    """Rounded correctly to symmetric scales that ``change`` has had its way with."""
    groups = weight.view(len(weight), -1, size)
    scale = change(groups.abs().amax(2) / (2 ** (bits - 1) - 1))
    codes = (groups / scale[..., None]).round().view(weight.shape).to(torch.int8)
    return terms.weight("", view_of(codes), view_of(scale), bits=bits).view()


def cause(actual, expected):
    (entry,) = tm.compare(actual, expected, check_dtype=False).entries
    assert entry.ok == tm.all_close(actual, expected, check_dtype=False)
    return None if entry.ok else [each.kind for each in entry.causes if each.verified]


@pytest.mark.parametrize(
    ("bits", "size", "factor"), [(8, 256, 10), (8, 32, 18), (4, 32, 3), (4, 256, 5), (3, 64, 3)]
)
def test_scales_that_waste_most_codes_fail(bits, size, factor):
    wasteful = in_groups(WEIGHT, bits, size, lambda scale: scale * factor)
    assert cause(wasteful, WEIGHT) == cause(WEIGHT, wasteful) == ["oversized_scale"]
    assert tm.all_close(wasteful, WEIGHT, check_dtype=False, max_rel_l2=0.9)
    assert cause(wasteful, wasteful.values()) is None  # Nothing is lost.


@pytest.mark.parametrize(("size", "part"), [(32, (5, 3)), (32, 7), (256, slice(12, 24))])
def test_so_do_one_group_one_row_of_groups_and_one_expert(size, part):
    factors = torch.ones(96, 256 // size)
    factors[part] = 18
    assert cause(in_groups(WEIGHT, 8, size, factors.mul), WEIGHT) == ["oversized_scale"]


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("size", [32, 256])
def test_powers_of_two_and_clamped_scales_pass(bits, size):
    weight = torch.sign(WEIGHT) * WEIGHT.abs().sqrt()
    assert cause(in_groups(weight, bits, size, lambda s: s.log2().ceil().exp2()), weight) is None
    weight[:60] *= 1e-8
    assert cause(in_groups(weight, bits, size, lambda s: s.clamp(min=1e-7)), weight) is None


def test_shared_and_hand_picked_scales_pass():
    weight = WEIGHT.clone()
    weight[3, 0], weight[:, 1] = 4, 3 * weight.abs().amax(1)
    scale, zero = weight.abs().amax(1) / 63, torch.zeros(96).long()  # As `reduce_range` does.
    for shard in weight.chunk(2, 1):
        assert cause(torch.quantize_per_channel(shard, scale, zero, 0, torch.qint8), shard) is None
    torch.manual_seed(0)
    for values in (torch.randn(3), torch.randn(64, 64), torch.rand(64, 64), WEIGHT[0, :9]):
        assert cause(torch.quantize_per_tensor(values, 0.1, 128, torch.quint8), values) is None
    peak = WEIGHT.abs().max().item()
    for waste, found in ((10, None), (18, ["oversized_scale"])):
        only_scale = torch.quantize_per_tensor(WEIGHT, peak / 127 * waste, 0, torch.qint8)
        assert cause(only_scale, WEIGHT) == found


@pytest.mark.parametrize(("factor", "found"), [(1e3, None), (5e4, ["oversized_scale"])])
def test_floating_codes_fail_only_once_they_underflow(factor, found):
    scale = WEIGHT.abs().amax(1, keepdim=True) / 448 * factor
    codes = view_of((WEIGHT / scale).to(torch.float8_e4m3fn))
    assert cause(terms.weight("", codes, view_of(scale)).view(), WEIGHT) == found


def test_groups_in_the_order_of_the_activations():
    for factor, found in ((1, None), (6, ["oversized_scale"])):
        order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
        parts = in_groups(WEIGHT, 4, 32, torch.tensor(factor).mul).parts
        parts = parts._replace(codes=parts.codes.select(1, order.numpy()))
        shuffled = terms.with_column_groups(parts, view_of(order // 32)).view()
        assert cause(shuffled, WEIGHT[:, order]) == found


def test_a_global_scale_under_which_the_blocks_scales_underflow():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    right = WEIGHT.abs().max() / (448 * 6)
    assert cause(NVFP4Tensor.to_nvfp4(WEIGHT, per_tensor_scale=right), WEIGHT) is None
    assert cause(NVFP4Tensor.to_nvfp4(WEIGHT / 3), WEIGHT / 3) is None  # No scale is smaller.
    wrong = NVFP4Tensor.to_nvfp4(WEIGHT, per_tensor_scale=right * 6e4)
    assert cause(wrong, WEIGHT) == ["oversized_scale"]
