"""A scale so large that it leaves only zeros does not excuse them."""

import pytest
import torch

import tensormatch as tm


def quantized(weight, axis, factor):
    scale = weight.abs().amax(1 - axis).clamp(min=1e-9) / 127
    scale[[3, 40]] *= factor
    zero = torch.zeros(len(scale), dtype=torch.int64)
    return torch.quantize_per_channel(weight, scale, zero, axis, torch.qint8)


@pytest.mark.filterwarnings("ignore:.*deprecated")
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
