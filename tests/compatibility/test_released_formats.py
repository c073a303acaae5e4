"""Everything that a release saved still opens, and gives the results that it gave then."""

import io
import json
import lzma
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
from compatibility import scenarios

import ppfkit

RELEASED_VERSIONS = [1, 2]
MODEL_CASES = [
    pytest.param(version, name, scenario, id=f"{version}-{name}")
    for version in RELEASED_VERSIONS
    for name, scenario in scenarios.get_model_scenarios(version).items()
]
DIRECTORY_CASES = [case for case in MODEL_CASES if case.values[2].is_small]


def get_fixture_path(version, name):
    return Path(__file__).with_name(f"format_{version}") / name


def load_pickle(version, name):
    content = lzma.decompress(get_fixture_path(version, f"{name}.pt.xz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=False)


def load_expected(version, name):
    return json.loads(get_fixture_path(version, "expected.json").read_text())[name]


def assert_same_results(model, version, name, scenario):
    expected = load_expected(version, name)
    actual = scenarios.compute_model_results(model, scenario.make_events())
    # The VAE's bound is a Monte Carlo estimate, and format 1 drew its noise in another order.
    tolerance = 1e-2 if (version, name) == (1, "vae") else 1e-4
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("version", "name", "scenario"), DIRECTORY_CASES)
def test_saved_directory_loads_and_saves_again(version, name, scenario, tmp_path):
    model = ppfkit.load(get_fixture_path(version, name))
    assert_same_results(model, version, name, scenario)
    ppfkit.save(model, tmp_path)
    assert_same_results(ppfkit.load(tmp_path), version, name, scenario)


@pytest.mark.parametrize("version", RELEASED_VERSIONS)
def test_default_model_loads_and_saves_again(version, tmp_path):
    directory = get_fixture_path(version, "small_model")
    events = ppfkit.read_events([[0, 1, 1, 4, 9]], marks=[list("abbab")], start=0, end=12)
    expected = json.loads((directory / "expected.json").read_text())
    ppfkit.save(ppfkit.load(directory), tmp_path)
    for model in map(ppfkit.load, (directory, tmp_path)):
        assert ppfkit.score(model, events)["ll_total"][0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("version", "name", "scenario"), MODEL_CASES)
def test_pickled_model_scores_saves_and_trains(version, name, scenario, tmp_path):
    model = load_pickle(version, name)["model"]
    assert_same_results(model, version, name, scenario)
    ppfkit.save(model, tmp_path)
    assert_same_results(ppfkit.load(tmp_path), version, name, scenario)
    assert len(ppfkit.fit(scenario.make_events(), model, epochs=1, progress=False).curve) == 1


@pytest.mark.parametrize(("version", "name", "scenario"), MODEL_CASES)
def test_model_state_dict_loads_inside_another_module(version, name, scenario):
    saved = load_pickle(version, name)
    model = scenario.build_model(scenario.make_events().mark_names)
    state = {f"0.{key}": value for key, value in saved["state"].items()}
    torch.nn.Sequential(model).load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), saved["model"].state_dict(), rtol=0, atol=0)


def restore_age_dropout(monkeypatch):
    """Train as format 2 did, which masked the age of half of the sequences."""
    embed = ppfkit.Model.embed

    def embed_with_age_dropout(model, gaps, elapsed, marks, began):
        if model.training:
            is_kept = torch.rand_like(elapsed[..., :1]) > 0.5
            elapsed = elapsed.where(is_kept, 0.5 / model.inverse_time_scales[1])
        return embed(model, gaps, elapsed, marks, began)

    monkeypatch.setattr(ppfkit.Model, "embed", embed_with_age_dropout)


@pytest.mark.parametrize(("version", "name", "scenario"), DIRECTORY_CASES)
def test_unfinished_run_resumes(version, name, scenario, tmp_path, monkeypatch):
    if name == "clock_and_cure":
        restore_age_dropout(monkeypatch)
    shutil.copytree(get_fixture_path(version, f"{name}_unfinished"), tmp_path, dirs_exist_ok=True)
    with safetensors.safe_open(tmp_path / "checkpoint.safetensors", "pt") as checkpoint:
        _, (first_epoch,) = json.loads(checkpoint.metadata()["progress"])
    curve = scenario.fit(out=tmp_path, epochs=2).curve
    assert curve[0] == first_epoch
    # Format 1 drew other dropout masks from the same seed.
    tolerance = 1e-2 if (version, name) == (1, "mixture") else 1e-3
    expected = load_expected(version, name)["validation"]
    assert curve[1]["validation"] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("version", "name", "scenario"), DIRECTORY_CASES)
def test_unfinished_run_with_another_seed_is_rejected(version, name, scenario, tmp_path):
    shutil.copytree(get_fixture_path(version, f"{name}_unfinished"), tmp_path, dirs_exist_ok=True)
    with pytest.raises(FileExistsError, match="unfinished run"):
        scenario.fit(out=tmp_path, epochs=2, seed=1)


def test_head_with_clock_and_cure_fraction_loads_from_pickle_and_state_dict():
    saved, restored = load_pickle(2, "head"), scenarios.build_head()
    restored.load_state_dict(saved["state"])
    for head in saved["head"], restored:
        actual = scenarios.compute_head_results(head)
        assert actual == pytest.approx(load_expected(2, "head"), abs=1e-4)


def test_head_state_dict_keys_are_unchanged():
    """Sharded checkpoints and model hubs look tensors up by key, bypassing any migration."""
    assert list(scenarios.build_head().state_dict()) == list(load_pickle(2, "head")["state"])


@pytest.mark.parametrize("version", RELEASED_VERSIONS)
def test_pickled_and_exported_flow(version):
    saved, inputs = load_pickle(version, "flow"), scenarios.make_flow_inputs()
    ppfkit.CNF()(torch.zeros(1))  # This registers the custom operators.
    program = torch.export.load(get_fixture_path(version, "flow.pt2"))
    solution = saved["solution"]
    for outputs in saved["flow"](*inputs), program.module()(*inputs), (solution.z, solution.logdet):
        assert torch.cat(outputs).tolist() == pytest.approx(
            load_expected(version, "flow"), abs=1e-4
        )


@pytest.mark.parametrize("version", RELEASED_VERSIONS)
def test_pickled_events_and_processes(version):
    for name, value in load_pickle(version, "data_objects").items():
        actual, expected = scenarios.describe_data_object(value), load_expected(version, name)
        assert {key: actual[key] for key in expected} == pytest.approx(expected), name


@pytest.mark.filterwarnings("ignore:Passing a positional batch")
@pytest.mark.parametrize("version", RELEASED_VERSIONS)
def test_pickled_easytpp_model_and_its_state_dict(version):
    pytest.importorskip("easy_tpp")
    saved, restored = load_pickle(version, "easytpp"), scenarios.build_easytpp_model()
    restored.load_state_dict(saved["model"].state_dict())
    for model in saved["model"], restored:
        assert scenarios.compute_easytpp_loss(model) == pytest.approx(saved["loss"], abs=1e-4)
