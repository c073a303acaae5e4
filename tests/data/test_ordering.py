import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ppfkit.data.io.table.ordering import sort_rows

# Extreme values make the other times quantize to one value, and small integers produce ties.
TIMES = st.one_of(st.floats(allow_nan=False, allow_infinity=False), st.integers(0, 3).map(float))


@given(st.lists(st.tuples(st.sampled_from([0, 1, 2, 2**30]), TIMES), min_size=1, max_size=60))
def test_sort_rows_matches_a_stable_sort(rows):
    sequence_indices, times = map(np.array, zip(*rows, strict=True))
    order, sorted_times = sort_rows(sequence_indices, times)
    expected = np.lexsort((times, sequence_indices))
    assert np.arange(len(rows))[order].tolist() == expected.tolist()
    assert sorted_times.tolist() == times[expected].tolist()
