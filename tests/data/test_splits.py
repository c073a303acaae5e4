"""`Events.split`, by id and in time."""

import numpy as np
import polars as pl
import pytest

from ppfkit import Poisson, read_events


def test_duplicate_sequences_share_a_split():
    events = read_events(Poisson(1.0).sample(100, 5, seed=0).sequences() * 2)
    distinct_counts = [len(set(split.ids % 100)) for split in events.split()]
    assert distinct_counts == pytest.approx([70, 10, 20], abs=2)
    assert sum(distinct_counts) == 100


@pytest.mark.parametrize("use_string_ids", [False, True])
def test_sequence_keeps_its_split_when_others_are_removed(use_string_ids):
    events = Poisson(1.0).sample(400, t_end=5, seed=0)
    if use_string_ids:
        events = events.replace(ids=np.array([f"user{i}" for i in range(400)]))
    subset = events[events.lengths > 3]
    for split, subset_split in zip(events.split(), subset.split(), strict=True):
        assert set(subset_split.ids) < set(split.ids)


def test_split_in_time_scores_every_event_once():
    events = Poisson(1.0).sample(2, t_end=500, seed=0)
    splits = events.split()
    scored_times = np.concatenate([split.times[split.scored] for split in splits])
    assert sorted(scored_times) == sorted(events.times)
    total = sum(events.oracle.sequence_log_likelihoods(split) for split in splits)
    np.testing.assert_allclose(total, events.oracle.sequence_log_likelihoods(events))


def read_stream(counts, **options):
    """Read one shuffled stream whose split column has these counts of each label, in time order."""
    labels = np.repeat(["train", "validation", "test"], counts)
    order = np.random.default_rng(0).permutation(len(labels))
    return read_events({"time": order + 1.0, "split": labels[order]}, start=0, **options)


@pytest.mark.parametrize(
    ("counts", "scored_counts"),
    [((50, 5, 45), [50, 5, 45]), ((80, 0, 20), [70, 10, 20]), ((90, 10, 0), [90, 10, 0])],
)
def test_split_column_may_change_over_time(counts, scored_counts):
    splits = read_stream(counts).split()
    assert [len(split.scored) for split in splits] == scored_counts
    scored_times = np.concatenate([split.times[split.scored] for split in splits])
    assert scored_times.tolist() == list(range(1, 101))
    # Earlier events are history, and only the last split has the censored interval.
    assert [split.times[0] for split in splits if len(split)] == [1] * np.count_nonzero(
        scored_counts
    )
    assert sum(np.isfinite(split.ends).sum() for split in read_stream(counts, end=120).split()) == 1


def test_split_in_time_survives_truncation():
    splits = read_stream((50, 5, 45)).until(52.5).split()
    assert [len(split.scored) for split in splits] == [50, 2, 0]
    assert [split.ends.tolist() for split in splits[1:]] == [[52.5], []]


def test_sequences_with_a_constant_split_mix_with_those_split_in_time():
    rows = [
        ("a", 1, "train"), ("a", 2, "val"), ("a", 3, "test"),
        ("b", 1, "test"), ("b", 2, "test"), ("c", 1, "train"), ("d", None, "test"),
    ]  # fmt: skip
    table = pl.DataFrame(rows, ["id", "time", "split"], orient="row")
    events = read_events(table.with_columns(window_start=0, window_end=9))
    assert [split.ids.tolist() for split in events.split()] == [["a", "c"], ["a"], ["a", "b", "d"]]
    assert [len(split.scored) for split in events[1:].split()] == [1, 0, 2]


def test_split_that_goes_back_in_time_is_rejected_with_its_row():
    table = {"time": [3, 1, 2], "split": ["train", "train", "test"]}
    with pytest.raises(ValueError, match=r"row 1: the split 'train' .* follows a later split"):
        read_events(table)


@pytest.mark.parametrize("sequence_count", [4, 40])
def test_train_and_validation_labels_leave_no_test_split(sequence_count):
    ids = np.arange(10 * sequence_count) // 10
    labels = np.where(ids % 4, "train", "validation")
    events = read_events({"id": ids, "time": np.arange(len(ids)) ** 1.1, "split": labels})
    assert [len(split.times) for split in events.split()] == [0.75 * len(ids), 0.25 * len(ids), 0]
