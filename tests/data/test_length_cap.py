"""Exports that keep each sequence's first events, beside processes that finish at a count."""

import numpy as np
import polars as pl
import pytest
from event_logs import fit_quickly

import ppfkit
from ppfkit.data.windows.boundaries import validate_events
from ppfkit.models.inputs.preprocessing import preprocess_events


def make_sequences(length, end=np.inf, max_start=0, count=300):
    """Return the first `length` events up to `end` of Poisson sequences with rate one."""
    rng = np.random.default_rng(0)
    gaps = np.pad(rng.exponential(size=(count, length - 1)), ((0, 0), (1, 0)))
    sequences = rng.uniform(0, max_start or 1, (count, 1)) + gaps.cumsum(1)
    return [times[times <= end] for times in sequences]


def mark_last_steps(sequences, length):
    return [np.arange(1, len(times) + 1) == length for times in sequences]


@pytest.mark.parametrize(
    "edit",
    [
        lambda sequences: [sequences[0][:-1], *sequences[1:]],
        lambda sequences: [np.append(sequences[0], 21), *sequences[1:]],
        lambda sequences: [[21], *sequences],
    ],
    ids=["deleted", "added", "new id"],
)
@pytest.mark.parametrize("count", [12, 500])
def test_one_row_does_not_give_capped_sequences_an_end(edit, count):
    events = ppfkit.read_events(edit(make_sequences(20, count=count)))
    validate_events(events)
    assert np.isnan(events.ends).all()


@pytest.mark.parametrize(("end", "max_start"), [(61, 0), (45, 0), (150, 150)])
def test_only_sequences_below_the_cap_are_censored(end, max_start):
    events = ppfkit.read_events(make_sequences(50, end, max_start))
    validate_events(events)
    assert (events.lengths < 50).sum() > 10
    np.testing.assert_equal(events.ends, np.where(events.lengths < 50, events.times.max(), np.nan))


def test_cutoff_does_not_extend_the_window_of_a_capped_sequence():
    observed = ppfkit.read_events(make_sequences(50, 61)).until(50)
    np.testing.assert_equal(observed.ends, np.where(observed.lengths < 50, 50, np.nan))
    assert ppfkit.read_events([[1, 2], [3, 4]]).until(9).ends.tolist() == [9, 9]


@pytest.mark.parametrize(
    ("length", "end", "max_start", "has_marks"),
    [(5, 16, 16, False), (5, 100, 100, False), (5, 6, 0, True), (20, np.inf, 50, True)],
)
def test_finished_sequences_are_censored(length, end, max_start, has_marks):
    sequences = make_sequences(length, end, max_start)
    marks = mark_last_steps(sequences, length) if has_marks else None
    events = ppfkit.read_events(sequences, marks=marks)
    validate_events(events)
    assert (events.ends == events.times.max()).all()


@pytest.mark.parametrize(("length", "end", "max_start"), [(5, 7, 0), (12, 60, 60)])
def test_undecidable_length_is_an_error_that_either_end_settles(length, end, max_start):
    sequences = make_sequences(length, end, max_start)
    with pytest.raises(ValueError, match=f"exactly {length} events.*--end [0-9].*--end none"):
        fit_quickly(ppfkit.read_events(sequences))
    validate_events(ppfkit.read_events(sequences, end="none"))
    model = fit_quickly(ppfkit.read_events(sequences, end=end))
    assert (ppfkit.forecast(model, ppfkit.read_events(sequences))["now"] == end).all()


def test_regular_sequences_of_full_length_are_not_capped():
    sequences = [np.arange(30.0 if i % 3 else i % 29 + 1) for i in range(90)]
    assert (ppfkit.read_events(sequences).ends == 29).all()


@pytest.mark.parametrize("end", [61, np.inf])
def test_subset_of_a_capped_log_keeps_its_windows(end):
    sequences = make_sequences(50, end, count=200)
    sequences[0] = sequences[0][:-1]
    model = fit_quickly(events := ppfkit.read_events(sequences))
    for indices in [0], [1], [0, 1, 2], [events.lengths.argmin()]:
        rows = pl.DataFrame({"id": indices, "times": [sequences[i].tolist() for i in indices]})
        subset = preprocess_events(model, ppfkit.read_events(rows))
        np.testing.assert_equal(subset.ends, events.ends[indices])


@pytest.mark.slow
@pytest.mark.parametrize(("length", "end", "count"), [(20, np.inf, 500), (50, 61, 300)])
def test_forecast_of_a_capped_log_is_right(length, end, count):
    sequences = make_sequences(length, end, count=count)
    events = ppfkit.read_events([sequences[0][:-1], *sequences[1:]])
    table = ppfkit.forecast(ppfkit.fit(events, progress=False), events, horizon=1)
    assert table["p_within_horizon"].mean() == pytest.approx(1 - np.exp(-1), rel=0.05)


@pytest.mark.parametrize(("length", "end", "max_start"), [(5, 16, 16), (50, 61, 0)])
def test_dropped_outlier_does_not_change_the_decision(length, end, max_start):
    sequences = make_sequences(length, end, max_start)
    expected = ppfkit.read_events(sequences)
    with pytest.raises(ValueError, match="long after"):
        validate_events(events := ppfkit.read_events([*sequences, [1e6]]))
    validate_events(actual := events.until(expected.times.max()))
    np.testing.assert_equal(actual.ends, expected.ends)
