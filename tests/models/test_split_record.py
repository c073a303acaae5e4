"""A model recognizes the sequences that `fit` saw in a later export, and no other sequences."""

import json
import pickle
from datetime import datetime

import numpy as np
import polars as pl
import pytest
import torch

import ppfkit
from ppfkit import legacy_formats
from ppfkit.cli import main
from ppfkit.data.events import Events
from ppfkit.models.split_record import SplitRecord

FIT_OPTIONS = {"model": "app-lstm", "hidden": 4, "epochs": 1, "progress": False}
FIT_END = 100
SPLIT_NAMES = ["train", "validation", "test"]


def make_table(sequence_count, mean_length, whole_days=False, seed=0):
    """Poisson events up to time 130, with a split column that the default split differs from."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(sequence_count, size=sequence_count * mean_length)
    times = rng.uniform(0, 130, len(ids))
    table = pl.DataFrame({"id": ids, "time": np.floor(times) if whole_days else times})
    splits = pl.Series(SPLIT_NAMES).gather(ids % 3)
    return table.with_columns(split=splits).sort("id", "time").with_row_index("row")


def read_table(table, *columns):
    return ppfkit.read_events(table.select("id", "time", *columns), start=-1)


def select_fit_rows(table):
    return table.filter(pl.col("time") < FIT_END)


def record_events(events, record=None):
    return (record or SplitRecord()).add_sequences(events, events.compute_split_bounds())


def get_event_splits(events, bounds):
    positions = np.arange(len(events.times)) - events.offsets[events.sequence_indices]
    return (positions[:, None] >= bounds[events.sequence_indices]).sum(1)


EXPORT_FILTERS = {
    "unchanged": pl.col("time") < FIT_END,
    "appended": pl.lit(True),
    "rolling": pl.col("time") >= 10,
    "mostly_later": pl.col("time") >= 95,
    "only_later": pl.col("time") >= FIT_END,
    "middle": pl.col("time").is_between(40, 75),
    "missing_rows": pl.col("row") % 41 != 0,
    "missing_first_rows": ~pl.col("id").is_first_distinct(),
    "missing_last_rows": ~pl.col("id").is_last_distinct() & (pl.col("time") < FIT_END),
    "subset": (pl.col("id") < 4) & (pl.col("time") >= 10),
}


@pytest.mark.parametrize("export_name", EXPORT_FILTERS)
@pytest.mark.parametrize("whole_days", [False, True])
@pytest.mark.parametrize("mean_length", [3, 25, 300])
def test_sequences_keep_their_splits(mean_length, whole_days, export_name):
    table = make_table(90, mean_length, whole_days)
    fit_rows = select_fit_rows(table)
    record = record_events(read_table(fit_rows, "split"))
    export = table.filter(EXPORT_FILTERS[export_name])
    events, ids = read_table(export), export["id"].to_numpy()
    is_recorded = np.isin(ids, fit_rows["id"])
    actual = get_event_splits(events, record.get_split_bounds(events))
    np.testing.assert_array_equal(actual[is_recorded], ids[is_recorded] % 3)
    expected_count = (select_fit_rows(export)["split"] != "test").sum()
    assert record.count_seen_events(events) == expected_count


@pytest.mark.parametrize("export_name", EXPORT_FILTERS)
@pytest.mark.parametrize("whole_days", [False, True])
@pytest.mark.parametrize("length", [130, 600, 9000])
def test_stream_keeps_its_boundaries(length, whole_days, export_name):
    table = make_table(1, length, whole_days)
    fit_events = read_table(select_fit_rows(table))
    bounds = fit_events.compute_split_bounds()[0, :2]
    export = table.filter(EXPORT_FILTERS[export_name])
    # A missing row that ties with a boundary is the subject of the next test.
    tied_rows = table.filter(pl.col("time").is_in(fit_events.times[bounds - 1]))
    export = pl.concat([export, tied_rows.filter(pl.col("time").is_in(export["time"].implode()))])
    export = export.unique().sort("row")
    record, events = record_events(fit_events), read_table(export)
    expected = np.searchsorted(bounds, export["row"], "right")
    actual = get_event_splits(events, record.get_split_bounds(events))
    np.testing.assert_array_equal(actual, expected)
    assert record.count_seen_events(events) == (expected < 2).sum()


def test_missing_tie_at_a_boundary_moves_no_seen_event_to_the_test_split():
    times = np.repeat(np.arange(20.0), 5)
    record = SplitRecord().add_sequences(ppfkit.read_events([times]), np.array([[72, 82, 101]]))
    for missing_indices, expected in [
        ([0, 1, 2], [69, 79, 98]),
        ([80], [72, 82, 100]),
        (range(80, 85), [72, 80, 96]),
    ]:
        events = ppfkit.read_events([np.delete(times, missing_indices)])
        assert record.get_split_bounds(events).tolist() == [expected]


@pytest.mark.parametrize("whole_days", [False, True])
@pytest.mark.parametrize(
    ("sequence_count", "mean_length"),
    [(2000, 1), (300, 3), (300, 25), (12, 25), (40, 300), (1, 130), (1, 9000)],
)
def test_independent_sequences_with_the_same_ids_are_new(sequence_count, mean_length, whole_days):
    record = record_events(read_table(make_table(sequence_count, mean_length, whole_days), "split"))
    for seed in range(1, 6):
        events = read_table(make_table(sequence_count, mean_length, whole_days, seed))
        assert record.count_seen_events(events) == 0
        assert (record.get_split_bounds(events) == events.compute_split_bounds()).all()


@pytest.mark.parametrize("sequence_count", [1, 200])
def test_common_first_time_is_no_evidence(sequence_count):
    gaps = np.random.default_rng(0).exponential(size=(2, sequence_count, 4))
    recorded, independent = map(ppfkit.read_events, map(list, gaps.cumsum(2) - gaps[..., :1]))
    assert record_events(recorded).count_seen_events(independent) == 0


@pytest.mark.parametrize("removed_index", [0, 70])
def test_list_with_shifted_indices_keeps_its_splits(removed_index):
    events = read_table(make_table(90, 25), "split")
    sequences = events.sequences()
    del sequences[removed_index]
    shifted = ppfkit.read_events(sequences)
    actual = (record_events(events).get_split_bounds(shifted) == 0).sum(1)
    np.testing.assert_array_equal(actual, np.delete(events.splits, removed_index))


def test_independent_sequences_among_recorded_ones_are_new():
    recorded, independent = (make_table(90, 25, seed=seed) for seed in (0, 1))
    record = record_events(read_table(recorded, "split"))
    for boundary_id in 10, 80:
        kept = recorded.filter(pl.col("id") < boundary_id)
        events = read_table(pl.concat([kept, independent.filter(pl.col("id") >= boundary_id)]))
        assert record.count_seen_events(events) == (kept["split"] != "test").sum()


def test_identical_sequences_are_recognized_by_id():
    table = make_table(30, 20).select("id", "split").unique()
    table = table.join(pl.DataFrame({"time": np.arange(6.0)}), how="cross")
    events = read_table(table, "split")
    assert record_events(events).count_seen_events(events) == 20 * 6


@pytest.mark.parametrize("mean_length", [25, 2000])
def test_truncated_sequences_on_a_grid_are_recognized(mean_length):
    events = read_table(make_table(12, mean_length, whole_days=True), "split")
    assert record_events(events).count_seen_events(events.first(3)) == 8 * 3


def test_sequences_with_a_repeated_id_keep_their_splits():
    events = read_table(make_table(30, 25), "split")
    events = events.replace(ids=events.ids // 3)
    actual = record_events(events).get_split_bounds(events.replace(splits=None))
    np.testing.assert_array_equal(actual, events.compute_split_bounds())


def test_later_data_keeps_its_own_split_column():
    table = make_table(90, 25)
    record = record_events(read_table(select_fit_rows(table), "split"))
    later = table.filter(pl.col("time") >= FIT_END).with_columns(split=pl.lit("test"))
    assert not record.get_split_bounds(read_table(later, "split"))[:, :2].any()


def test_sequences_without_any_events_keep_their_splits():
    events = read_table(make_table(30, 25), "split")
    bounds = record_events(events).get_split_bounds(events.first(0).replace(splits=None))
    np.testing.assert_array_equal((bounds == 0).sum(1), events.splits)
    assert record_events(events).get_split_bounds(events[:0]).shape == (0, 3)


@pytest.mark.parametrize("whole_days", [False, True])
def test_events_of_every_fit_count_once(whole_days):
    table, record, seen_rows = make_table(1, 2000, whole_days), SplitRecord(), set()
    for start, end in (10, 50), (30, 60), (90, 120):
        window = table.filter(pl.col("time").is_between(start, end, "left"))
        record = record_events(events := read_table(window), record)
        seen_rows |= set(window["row"][: events.compute_split_bounds()[0, 1]])
    record = record_events(read_table(make_table(1, 2000, whole_days, seed=1)), record)
    events = read_table(table)
    assert record.count_seen_events(events) == len(seen_rows)
    assert record.get_split_bounds(events)[0, 1] == max(seen_rows) + 1


def test_recorded_bounds_keep_test_sequences_held_out_in_a_second_fit():
    table = make_table(90, 25)
    record = record_events(read_table(select_fit_rows(table), "split"))
    later = read_table(table.filter(pl.col("time") >= 90))
    record = record.add_sequences(later, record.get_split_bounds(later))
    is_test = pl.col("split") == "test"
    assert record.count_seen_events(read_table(table.filter(is_test))) == 0
    assert record.count_seen_events(read_table(table)) == len(table.filter(~is_test))


@pytest.mark.parametrize(("sequence_count", "length"), [(1, 100_000), (70_000, 3), (1000, 40)])
def test_record_size_is_bounded(sequence_count, length):
    times = np.random.default_rng(0).exponential(size=(sequence_count, length)).cumsum(1)
    events = Events.from_arrays(times.ravel(), np.arange(sequence_count + 1) * length)
    record = record_events(events)
    assert sum(array.nbytes for array in record) < 200 * sequence_count + 0.11 * times.nbytes
    np.testing.assert_array_equal(record.get_split_bounds(events), events.compute_split_bounds())


@pytest.mark.parametrize("sequence_count", [1, 60])
def test_saved_model_evaluates_a_rolling_export(sequence_count, tmp_path, capsys):
    table = make_table(sequence_count, 900 // sequence_count)
    dates = pl.lit(datetime(2024, 1, 1)) + pl.duration(seconds=(pl.col("time") * 86400).cast(int))
    columns = ["id", dates.alias("time"), *["split"] * (sequence_count > 1)]
    events = ppfkit.read_events(select_fit_rows(table).select(columns))
    ppfkit.fit(events, out=tmp_path, **FIT_OPTIONS)
    export = select_fit_rows(table).filter(pl.col("time") >= 10).select(columns[:2])
    export.write_csv(tmp_path / "export.csv")
    expected = events.split()[2]
    for time_unit in "seconds", "hours", "days":
        exported = ppfkit.read_events(export, time_unit=time_unit)
        actual = ppfkit.load(tmp_path).split(exported)[2]
        np.testing.assert_array_equal(actual.ids, expected.ids)
        assert sequence_count > 1 or len(actual.scored) == len(expected.scored)
    for part in SPLIT_NAMES:
        arguments = tmp_path, tmp_path / "export.csv", "--part", part, "--json"
        assert main(["evaluate", *map(str, arguments)]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["n_trained_on"] == (0 if part == "test" else report["n_scored"])


def make_format_2_arrays(events):
    """The id hashes, the times at positions 0, 1, 3 and 7, and the positional bounds."""
    anchors = [np.append(times, [np.nan] * 8)[[0, 1, 3, 7]] for times in events.sequences()]
    return events.ids.astype(np.uint64), np.array(anchors), events.compute_split_bounds()


def upgrade_saved_arrays(arrays):
    names = "lineage/keys", "lineage/anchors", "lineage/bounds"
    description = {"format_version": 2, "recipe": {}}
    tensors = dict(zip(names, map(torch.tensor, arrays), strict=True))
    tensors = legacy_formats.upgrade_saved_model(description, tensors)[1]
    return SplitRecord(*(tensors[f"split_record/{name}"].numpy() for name in SplitRecord._fields))


def upgrade_pickled_arrays(arrays):
    lineage = pickle.loads(b"cppfkit.models.lineage\nLineage\n.")(*arrays)
    state = {"_buffers": {}, "_modules": {"encoder": None}, "window": {}}
    state |= {"lineage": lineage}
    return legacy_formats.upgrade_pickled_state(ppfkit.PPF, state)["split_record"]


@pytest.mark.parametrize("upgrade_arrays", [upgrade_saved_arrays, upgrade_pickled_arrays])
@pytest.mark.parametrize("whole_days", [False, True])
@pytest.mark.parametrize(("sequence_count", "mean_length"), [(90, 25), (3, 400)])
def test_format_2_record_keeps_its_splits(sequence_count, mean_length, whole_days, upgrade_arrays):
    table = make_table(sequence_count, mean_length, whole_days)
    fit_events = read_table(select_fit_rows(table), *["split"] * (sequence_count > 3))
    *_, bounds = arrays = make_format_2_arrays(fit_events)
    record = upgrade_arrays(arrays)
    assert record.split_bounds[:, 0].sum() == bounds[:, 0].sum()
    for events in fit_events, fit_events.first(5), read_table(table):
        step_counts = events.lengths[:, None] + 1
        expected = np.where(bounds == bounds[:, -1:], step_counts, bounds.clip(max=step_counts))
        np.testing.assert_array_equal(record.get_split_bounds(events), expected)
        seen_counts = np.min([bounds[:, 1], fit_events.lengths, events.lengths], 0)
        assert record.count_seen_events(events) == seen_counts.sum()
    # Its boundaries are positions, which do not apply to a sequence without its first events.
    assert record.count_seen_events(read_table(table.filter(pl.col("time") >= FIT_END))) == 0
    independent = make_table(sequence_count, mean_length, whole_days, seed=1)
    assert record.count_seen_events(read_table(independent)) == 0
    assert record_events(events, record).count_seen_events(events) >= seen_counts.sum()
