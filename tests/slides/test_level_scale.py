import numpy as np
import pytest

from gpudcis.slides.formats.level_scale import infer_level_scale

TILE_SHAPE = (256, 256)


@pytest.mark.parametrize("factor", [2, 4, 16])
def test_level_has_true_scale_unless_it_is_a_single_ambiguous_tile(factor):
    rng = np.random.default_rng(factor)
    for base_shape in [*rng.integers(3000, 90_000, (200, 2)), *rng.integers(1, 20, (50, 2)) * 2048]:
        unpadded = base_shape // factor
        for shape in (unpadded, unpadded + -unpadded % 256):
            shapes = tuple(base_shape.tolist()), tuple(shape.tolist())
            assert infer_level_scale(*shapes, TILE_SHAPE, factor * 1.001) == (factor, factor)
            scale = infer_level_scale(*shapes, TILE_SHAPE)
            assert scale == (factor, factor) or (scale is None and shapes[1] == TILE_SHAPE)
