import numpy as np
import pytest

from tensormatch.core.sampling import sample_points, spread


@pytest.mark.parametrize("shape", [(1000,), (144, 4096), (89, 233, 64)])
@pytest.mark.parametrize("count", [32, 500])
def test_points_reach_every_eighth_of_every_axis(shape, count):
    for indices, size in zip(spread(shape, count), shape, strict=True):
        assert set(indices * 8 // size) == set(range(8))


def test_the_points_that_stored_samples_depend_on():
    assert spread((1000,), 4)[0].tolist() == [618, 236, 854, 472]


def test_a_small_shape_is_sampled_whole():
    assert np.array_equal(sample_points((2, 3), 6), np.indices((2, 3)).reshape(2, -1))
