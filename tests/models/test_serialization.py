"""Saving is lossless and atomic, and a model retains the splits and marks of its training data."""

import errno
import json
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import ppfkit
from ppfkit.cli import main
from ppfkit.data.io.write import write_table
from ppfkit.training.trainer import Trainer

FIT_OPTIONS = {"hidden": 4, "epochs": 1, "progress": False}


def make_event_table(sequence_count=60, length=6, seed=0):
    rng = np.random.default_rng(seed)
    times = rng.exponential(size=(sequence_count, length)).cumsum(1)
    return pl.DataFrame({"id": np.arange(times.size) // length, "time": times.ravel()})


def run_json_command(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("column", "option"), [("fold", "fold"), ("split", "none")])
def test_evaluate_uses_the_test_split_that_fit_held_out(tmp_path, capsys, column, option):
    table, path = make_event_table(), tmp_path / "log.csv"
    splits = pl.Series(["train", "test", "train", "validation"] * 15).gather(table["id"])
    table.with_columns(splits.alias(column)).write_csv(path)
    fit_options = "--split", option, "--epochs", 1, "--out", tmp_path
    fit_report = run_json_command(capsys, "fit", path, *fit_options)
    test_report = run_json_command(capsys, "evaluate", tmp_path, path, "--part", "test")
    assert test_report["ll"] == pytest.approx(fit_report["ll"]) and test_report["n_trained_on"] == 0
    full_report = run_json_command(capsys, "evaluate", tmp_path, path, "--part", "all")
    assert full_report["n_trained_on"] == full_report["n_scored"] - test_report["n_scored"]


def test_training_data_relabelled_as_test_data_is_rejected(tmp_path, capsys):
    table = make_event_table()
    model = ppfkit.fit(ppfkit.read_events(table), out=tmp_path, **FIT_OPTIONS)
    train_ids = model.split(ppfkit.read_events(table))[0].ids
    relabelled = table.filter(pl.col("id").is_in(train_ids)).with_columns(split=pl.lit("test"))
    relabelled.write_csv(tmp_path / "log.csv")
    assert main(["evaluate", str(tmp_path), str(tmp_path / "log.csv")]) == 1
    assert "no scored event belongs to the model's test split" in capsys.readouterr().err


def test_training_data_is_recognized_when_truncated_or_renumbered():
    times = list(make_event_table(60, 10)["time"].to_numpy().reshape(60, 10))
    model = ppfkit.fit(events := ppfkit.read_events(times), **FIT_OPTIONS)
    train = model.split(events)[0]
    for modified in train.first(3), ppfkit.read_events(train.sequences()[1:]):
        report = ppfkit.evaluate(model, modified, forecasts=False)
        assert report["n_trained_on"] == report["n_scored"]


def test_different_data_with_the_same_ids_is_not_counted_as_training_data():
    model = ppfkit.fit(ppfkit.read_events(make_event_table()), **FIT_OPTIONS)
    new_events = ppfkit.read_events(make_event_table(seed=1))
    assert ppfkit.evaluate(model, new_events, forecasts=False)["n_trained_on"] == 0
    ppfkit.fit(new_events, model, epochs=1, progress=False)
    for events in new_events, ppfkit.read_events(make_event_table()):
        assert ppfkit.evaluate(model, events.split()[0], forecasts=False)["n_trained_on"] > 150


@pytest.mark.parametrize(("length", "test_event_count"), [(200, 40), (300, 140), (170, 10)])
def test_split_in_time_keeps_its_boundary_when_the_length_changes(length, test_event_count):
    sequence = ppfkit.read_events(make_event_table(1, 300))
    model = ppfkit.fit(sequence.first(200), **FIT_OPTIONS)
    report = ppfkit.evaluate(model, model.split(sequence.first(length))[2], forecasts=False)
    assert (report["n_scored"], report["n_trained_on"]) == (test_event_count, 0)


def test_adding_a_string_id_keeps_the_splits_of_integer_ids():
    table = make_event_table(100)
    duplicate = table.filter(pl.col("id") == 9).with_columns(id=pl.lit(100, pl.Int64))
    table = pl.concat([table, duplicate])
    string_id_rows = make_event_table(1, seed=5).with_columns(id=pl.lit("B12"))
    extended = pl.concat([table.cast({"id": str}), string_id_rows])
    splits, extended_splits = (ppfkit.read_events(t).split() for t in (table, extended))
    for split, extended_split in zip(splits, extended_splits, strict=True):
        assert set(map(str, split.ids)) == set(extended_split.ids) - {"B12"}


def test_interrupted_run_resumes_with_overwrite(tmp_path, monkeypatch):
    events = ppfkit.read_events(make_event_table())
    options = FIT_OPTIONS | {"epochs": 3, "overwrite": True}
    ppfkit.fit(events, out=tmp_path, seed=7, **options)
    run_epoch, started_epochs = Trainer.run_epoch, []

    def record_and_run_epoch(trainer, *args):
        started_epochs.append(len(trainer.state.curve) + 1)
        return sys.exit() if started_epochs == [1, 2, 3] else run_epoch(trainer, *args)

    monkeypatch.setattr(Trainer, "run_epoch", record_and_run_epoch)
    with pytest.raises(SystemExit):
        ppfkit.fit(events, out=tmp_path, **options)
    ppfkit.fit(events, out=tmp_path, **options)
    assert started_epochs == [1, 2, 3, 3]


def test_save_replaces_a_model_atomically_and_only_with_overwrite(tmp_path, monkeypatch):
    old_model, new_model = ppfkit.PPFD(hidden=2), ppfkit.APPLSTM(hidden=2)
    ppfkit.save(old_model, tmp_path)
    with pytest.raises(FileExistsError, match="already holds a model"):
        ppfkit.save(new_model, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(json, "dumps", lambda *_, **__: sys.exit())
        ppfkit.save(new_model, tmp_path, overwrite=True)
    assert_equal_weights(ppfkit.load(tmp_path), old_model)
    ppfkit.save(new_model, tmp_path, overwrite=True)
    assert_equal_weights(ppfkit.load(tmp_path), new_model)
    assert len(list(tmp_path.iterdir())) == 2


def test_concurrent_saves_leave_one_complete_model(tmp_path):
    models = [ppfkit.APPLSTM(hidden=hidden) for hidden in (2, 3, 4)]

    def save_and_load(model):
        ppfkit.save(model, tmp_path, overwrite=True)
        return ppfkit.load(tmp_path).hidden

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(save_and_load, models * 20)) <= {2, 3, 4}
    assert len(list(tmp_path.iterdir())) == 2


def test_writes_follow_symlinks_and_preserve_permissions(tmp_path):
    target_directory, link_directory = tmp_path / "targets", tmp_path / "links"
    ppfkit.save(ppfkit.APPLSTM(hidden=2), target_directory)
    (target_directory / "next.csv").write_text("old")
    link_directory.mkdir()
    for path in target_directory.iterdir():
        path.chmod(0o600)
        (link_directory / path.name).symlink_to(path)
    ppfkit.save(ppfkit.APPLSTM(hidden=3), link_directory, overwrite=True)
    write_table(pl.DataFrame({"new": [1]}), link_directory / "next.csv")
    assert ppfkit.load(target_directory).hidden == ppfkit.load(link_directory).hidden == 3
    assert (target_directory / "next.csv").read_text() == "new\n1\n"
    assert all(path.is_symlink() for path in link_directory.iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in target_directory.iterdir()} == {0o600}


@pytest.mark.parametrize(
    ("pattern", "corrupt", "message"),
    [
        ("*.safetensors", lambda data: data[:-1] + b"!", "damaged.*checksum"),
        ("*.json", lambda data: data[:40], "damaged"),
        ("*.json", lambda data: data.replace(b'"hidden": 2', b'"hidden": 3'), "damaged"),
        ("*.json", lambda data: data.replace(b'"hidden": 2', b'"hidden": 30000'), "larger than"),
        ("*.json", lambda data: data.replace(b'_version": 3', b'_version": 9'), "version 9, newer"),
    ],
)
def test_load_rejects_corrupt_files_and_newer_formats(tmp_path, pattern, corrupt, message):
    ppfkit.save(ppfkit.PPFD(hidden=2), tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        ppfkit.load(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("resolution", "1d"),
        ("resolution", -1),
        ("reading", ["id"]),
        ("reading", {"colour": "red"}),
        ("reading", {"time": 3}),
        ("window", {"start": 0}),
        ("time_unit", 7),
    ],
)
def test_load_error_names_the_invalid_attribute(tmp_path, key, value):
    ppfkit.save(ppfkit.APPLSTM(hidden=2), tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(ValueError, match=f"damaged.*its {key} cannot be"):
        ppfkit.load(tmp_path)


@pytest.mark.parametrize("model_name", ["ppf", "ppf-p"])
def test_new_mark_is_flagged_and_every_sequence_is_still_forecast_and_scored(model_name):
    table = make_event_table().with_columns(mark=pl.Series(["buy", "view", "view"] * 120))
    model = ppfkit.fit(ppfkit.read_events(table), model_name, **FIT_OPTIONS)
    unmodified = ppfkit.read_events(table[:60])
    events = ppfkit.read_events(table[:60].with_columns(table["mark"][:60].scatter(20, "ask")))
    with pytest.warns(UserWarning, match=r"\['ask'\] were not seen"):
        forecast = ppfkit.forecast(model, events)
        per_sequence = ppfkit.score(model, events, samples=5)
        per_event = ppfkit.score(model, events, per="event", samples=5)
        report = ppfkit.evaluate(model, events, samples=5, horizon_events=4)
    assert forecast["n_new_marks"].to_list() == [0, 0, 0, 1, 0, 0, 0, 0, 0, 0]
    assert forecast[:3].equals(ppfkit.forecast(model, unmodified)[:3])
    assert not forecast["mark"].has_nulls()
    assert per_sequence.row(0, named=True).items() >= {"id": 3, "reason": "new mark"}.items()
    (row,) = per_event.filter("new_mark").iter_rows(named=True)
    assert row["mark"] == "ask" and row["ll"] == row["ll_time"] and report["n_new_marks"] == 1


def test_unreadable_model_is_not_reported_as_damaged(tmp_path, monkeypatch):
    def deny_access(path):  # File modes do not restrict the root user.
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    ppfkit.save(ppfkit.APPLSTM(hidden=2), tmp_path)
    monkeypatch.setattr(Path, "read_bytes", deny_access)
    with pytest.raises(PermissionError, match=r"model\.json"):
        ppfkit.load(tmp_path)
