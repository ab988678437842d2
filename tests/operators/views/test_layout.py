"""A layout must address the very elements that NumPy's own reshape, transpose, take and broadcast do."""

import numpy as np
import pytest

from operators.views.layout import Layout


def addressed(layout):
    """The flat stored position of each element."""
    sizes = [factor.size for factor in layout.factors]
    coordinates = [np.broadcast_to(layout.grid(home), sizes) for home in range(len(layout.stored))]
    return np.ravel_multi_index(coordinates, layout.stored).reshape(layout.shape)


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_of_changes_addresses_what_numpy_does(seed):
    rng = np.random.default_rng(seed)
    layout, expected = Layout.plain((2, 12, 4, 6)), np.arange(576).reshape(2, 12, 4, 6)
    for _ in range(12):
        axis = rng.integers(expected.ndim)
        indices = rng.integers(expected.shape[axis], size=rng.integers(1, 7))
        perm = rng.permutation(expected.ndim).tolist()
        first = rng.choice([size for size in range(1, 13) if expected.size % size == 0])
        shape, wider = (first, 1, expected.size // first), [3 if size == 1 else size for size in expected.shape]
        changed, wanted = [
            (layout.take(axis, indices), expected.take(indices, axis)),
            (layout.transpose(perm), expected.transpose(perm)),
            (layout.reshape(shape), expected.reshape(shape)),
            (layout.expand(wider), np.broadcast_to(expected, wider)),
        ][rng.integers(4)]
        if changed is not None:
            layout, expected = changed, wanted
        np.testing.assert_array_equal(addressed(layout), expected)


def test_a_reshape_that_cuts_through_a_stored_axis_is_not_a_layout():
    assert Layout.plain((6, 4)).reshape((4, 6)) is None
    assert Layout.plain((6, 4)).reshape((2, 12)).shape == (2, 12)


def test_whole_rows_of_a_flattened_map_can_be_taken_and_a_ragged_run_cannot():
    flat = Layout.plain((5, 4)).reshape((20,))
    assert addressed(flat.take(0, np.arange(4, 12))).tolist() == list(range(4, 12))
    assert flat.take(0, np.arange(3, 12)) is None


def test_a_channel_shuffle_is_strided_and_another_permutation_is_not():
    shuffled = Layout.plain((6,)).reshape((2, 3)).transpose((1, 0)).reshape((6,))
    assert shuffled.digits() == [[(3, 1), (2, 3)]]
    assert not Layout.plain((6,)).take(0, np.array([0, 2, 1, 3, 4, 5])).is_strided(0)
