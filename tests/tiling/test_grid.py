import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.tiling import grid

seeded = settings(derandomize=True, deadline=None, max_examples=60)


@seeded
@given(st.integers(0, 99), st.integers(0, 999), st.integers(1, 99), st.integers(1, 99))
def test_tiles_lie_inside_and_no_further_one_fits(first, length, extent, stride):
    starts = grid.starts(first, length, extent, stride)
    assert all(first <= start <= first + length - extent for start in starts)
    assert first + len(starts) * stride + extent > first + length


@seeded
@given(st.integers(0, 999), st.integers(1, 40))
def test_coverage_equals_counting_on_a_finer_mask(seed, quarters):
    rng = np.random.default_rng(seed)
    mask, (xs, ys) = rng.random((20, 30)) < 0.5, rng.integers(0, 40, (2, 4))
    fine = mask.repeat(4, 0).repeat(4, 1)
    expected = [[fine[y : y + quarters, x : x + quarters].mean() for x in xs] for y in ys]
    assert np.allclose(grid.coverage(mask, xs / 4, ys / 4, quarters / 4), expected, atol=1e-4)


@seeded
@given(st.integers(0, 999), st.integers(1, 10), st.booleans())
def test_runs_cover_every_tile_once(seed, stride, in_strips):
    cells = np.argwhere(np.random.default_rng(seed).random((50, 6)) < 0.8)
    corners = grid.reading_order(cells, in_strips=in_strips) * stride
    runs = list(grid.runs(corners, 10))
    found = [(x, box.y) for box, xs in runs for x in xs]
    assert sorted(found) == sorted(map(tuple, cells * stride))
    assert all(box.x <= x <= box.x + box.width - 10 for box, xs in runs for x in xs)


def test_a_sample_is_seeded_and_spread():
    cells = np.argwhere(np.ones((64, 64)))
    sample = grid.spread_sample(cells, 64, seed=1)
    assert len({tuple(cell // 8) for cell in sample}) == 64
    assert np.array_equal(sample, grid.spread_sample(cells, 64, seed=1))
    assert not np.array_equal(sample, grid.spread_sample(cells, 64, seed=2))
