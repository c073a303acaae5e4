"""Training by EasyTPP's runner, and an evaluation that is the same for every model."""

import copy
import functools
import importlib
import logging
import math
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from easy_tpp.config_factory import RunnerConfig
from easy_tpp.runner import Runner
from easy_tpp.utils import RunnerPhase, logger

_QUADRATURE_POINT_COUNT = 200  # per gap, in the final evaluation
_GRADING_EXPONENT = 4  # The points within a gap are evenly spaced fractions raised to this power.
_SEQUENCE_CHUNK_SIZE = 16
_MEAN_GRID_START = 1e-6  # as a fraction of the longest training gap


class TrainingSettings(NamedTuple):
    model_config: dict[str, Any]  # in EasyTPP's format
    batch_size: int
    epoch_count: int
    learning_rate: float
    warmup_fraction: float  # of the steps, before the cosine decay starts
    # Integrate the intensity on random points, as S2P2's authors do. A model can overfit EasyTPP's
    # evenly spaced points.
    use_random_points: bool = True


def build_runner(
    model_name: str,
    data_directory: Path,
    output_directory: Path,
    mark_count: int,
    settings: TrainingSettings,
    seed: int,
) -> Any:
    if model_name == "PPF":
        importlib.import_module("ppfkit.hosts.easytpp")  # registers the model with EasyTPP
    logger.setLevel(logging.CRITICAL + 1)
    files = {"train_dir": "train.pkl", "valid_dir": "dev.pkl", "test_dir": "test.pkl"}
    specs = {"num_event_types": mark_count, "pad_token_id": mark_count, "padding_side": "right"}
    base = {"stage": "train", "backend": "torch", "runner_id": "std_tpp", "exp_id": model_name}
    config = {
        "data_config": {"data_format": "pkl", "data_specs": specs}
        | {key: str(data_directory / file) for key, file in files.items()},
        "base_config": {"model_id": model_name, "base_dir": str(output_directory), **base},
        "trainer_config": {
            "batch_size": settings.batch_size,
            "max_epoch": settings.epoch_count,
            "shuffle": True,
            "learning_rate": settings.learning_rate,
            "seed": seed,
        },
        "model_config": settings.model_config,
    }
    return Runner.build_from_config(RunnerConfig.parse_from_yaml_config(config, direct_parse=True))


def _add_schedule(runner: Any, settings: TrainingSettings, step_count: int) -> None:
    """Add the gradient clipping and cosine schedule of S2P2's authors, which the runner lacks."""
    optimizer = runner.model_wrapper.opt
    warmup_step_count = max(1, round(settings.warmup_fraction * step_count))
    decay_step_count = max(step_count - warmup_step_count, 1)
    step = 0

    def prepare_step(*_: Any) -> None:
        nonlocal step
        step += 1
        decay = 0.5 + 0.5 * math.cos(math.pi * max(step - warmup_step_count, 0) / decay_step_count)
        factor = min(step / warmup_step_count, decay)
        optimizer.param_groups[0]["lr"] = settings.learning_rate * factor
        torch.nn.utils.clip_grad_norm_(runner.model.parameters(), 1.0)

    optimizer.register_step_pre_hook(prepare_step)


def _sample_integration_points(gaps: torch.Tensor, point_count: int) -> torch.Tensor:
    return gaps[..., None] * torch.rand(*gaps.shape, point_count)


def _compute_intensities(model: Any, batch: dict[str, Any], elapsed: torch.Tensor) -> torch.Tensor:
    """Return [sequence, event, point, mark] intensities at `elapsed`, [sequence, event, point]."""
    history = (batch[name][:, :-1] for name in ("time_seqs", "time_delta_seqs", "type_seqs"))
    return model.compute_intensities_at_sample_times(*history, elapsed)


def _compute_log_likelihood(
    model: Any, batch: dict[str, Any], is_event: torch.Tensor
) -> torch.Tensor:
    """Sum the log-likelihood over the batch.

    The intensity is integrated on a grid that is finest just after an event, where it may spike.
    """
    if type(model).__name__ in ("PPF", "IntensityFree"):  # These have a closed-form likelihood.
        return -model.loglike_loss(**batch)[0]
    fractions = torch.linspace(0, 1, _QUADRATURE_POINT_COUNT) ** _GRADING_EXPONENT
    elapsed = batch["time_delta_seqs"][:, 1:, None] * fractions
    intensities = _compute_intensities(model, batch, elapsed)
    marks = batch["type_seqs"][:, 1:] * is_event
    event_intensities = intensities[:, :, -1].gather(-1, marks[..., None])[..., 0] + model.eps
    return (event_intensities.log() - torch.trapezoid(intensities.sum(-1), elapsed))[is_event].sum()


def _predict_mean_gaps(model: Any, batch: dict[str, Any], max_gap: float) -> torch.Tensor:
    """Integrate the survival function by quadrature, as EasyTPP's thinning is slow and noisy."""
    if type(model).__name__ == "PPF":
        return model.predict_one_step_at_every_event(**batch)[0]
    grid = max_gap * torch.logspace(math.log10(_MEAN_GRID_START), 0, _QUADRATURE_POINT_COUNT)
    elapsed = grid.expand(*batch["type_seqs"][:, 1:].shape, -1)
    hazards = _compute_intensities(model, batch, elapsed).sum(-1)
    return torch.trapezoid((-torch.cumulative_trapezoid(hazards, grid)).exp(), grid[1:]) + grid[1]


@torch.no_grad()
def evaluate_model(model: Any, loader: Any, max_gap: float) -> dict[str, float]:
    """Return the log-likelihood per event, the gap's RMSE, and mark accuracy at the true time."""
    model.eval()
    totals, event_count = torch.zeros(3, dtype=torch.float64), 0
    for full_batch in loader:
        for start in range(0, len(full_batch["type_seqs"]), _SEQUENCE_CHUNK_SIZE):
            chunk = slice(start, start + _SEQUENCE_CHUNK_SIZE)
            batch = {name: value[chunk] for name, value in full_batch.items()}
            gaps, marks = batch["time_delta_seqs"][:, 1:], batch["type_seqs"][:, 1:]
            is_event = marks != model.pad_token_id
            residuals = (_predict_mean_gaps(model, batch, max_gap) - gaps)[is_event]
            intensities = _compute_intensities(model, batch, gaps[..., None])[:, :, 0]
            correct_count = (intensities.argmax(-1) == marks)[is_event].sum()
            log_likelihood = _compute_log_likelihood(model, batch, is_event)
            totals += torch.stack([log_likelihood, residuals @ residuals, correct_count])
            event_count += int(is_event.sum())
    mean_log_likelihood, mean_squared_error, accuracy = (totals / event_count).tolist()
    return {"ll": mean_log_likelihood, "rmse": math.sqrt(mean_squared_error), "accuracy": accuracy}


def train_model(
    model_name: str, data_directory: Path, mark_count: int, settings: TrainingSettings, seed: int
) -> dict[str, Any]:
    """Train a model, and evaluate its best epoch under the keys "validation" and "test".

    The key "curve" holds the validation log-likelihood and the CPU seconds after each epoch.
    """
    with tempfile.TemporaryDirectory() as directory:
        runner = build_runner(
            model_name, data_directory, Path(directory), mark_count, settings, seed
        )
    loaders, model = runner._data_loader, runner.model
    train, validation, test = loaders.train_loader(), loaders.valid_loader(), loaders.test_loader()
    _add_schedule(runner, settings, settings.epoch_count * len(train))
    if settings.use_random_points:
        model.make_dtime_loss_samples = functools.partial(
            _sample_integration_points, point_count=model.loss_integral_num_sample_per_step
        )
    curve, best_state, best_log_likelihood = [], model.state_dict(), -math.inf
    start = time.process_time()
    for _ in range(settings.epoch_count):
        runner.run_one_epoch(train, RunnerPhase.TRAIN)
        log_likelihood = runner.run_one_epoch(validation, RunnerPhase.VALIDATE)["loglike"]
        curve.append([log_likelihood, time.process_time() - start])
        if log_likelihood > best_log_likelihood:
            best_state, best_log_likelihood = copy.deepcopy(model.state_dict()), log_likelihood
    model.load_state_dict(best_state)
    max_gap = max(float(batch["time_delta_seqs"].max()) for batch in train)
    return {
        "curve": curve,
        "validation": evaluate_model(model, validation, max_gap),
        "test": evaluate_model(model, test, max_gap),
    }
