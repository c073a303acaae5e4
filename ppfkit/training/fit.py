"""`fit`: calibration, training, postprocessing and saving of a model."""

import contextlib
import copy
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppfkit.data.events import Events, require_events
from ppfkit.distributions.heads import FlowHead
from ppfkit.models.base import Model, require_model
from ppfkit.models.eval_mode import use_seed
from ppfkit.models.inputs.preprocessing import (
    apply_stored_options,
    copy_reader_metadata,
    copy_time_metadata,
    find_new_marks,
    match_resolution,
    preprocess_events,
)
from ppfkit.models.recurrent import PPF
from ppfkit.models.serialization import files
from ppfkit.models.serialization.config import MODELS
from ppfkit.utils.devices import resolve_device
from ppfkit.utils.warnings import warn

from .checkpoint import CHECKPOINT_FILENAME, Checkpoint, TrainingState
from .model_checks import validate_model
from .postprocessing import postprocess_model
from .trainer import Trainer, get_rank_and_world_size


def _validate_hyperparameters(seed: int, epochs: int | None, batch_size: int | None) -> None:
    if seed < 0:
        raise ValueError(f"seed must be non-negative, not {seed}")
    for name, count in ("epochs", epochs), ("batch_size", batch_size):
        if count is not None and count < 1:
            raise ValueError(f"{name} must be positive, not {count}")


def _validate_splits(train: Events, validation: Events, resolution: float | None) -> None:
    for name, split in ("training", train), ("validation", validation):
        if not len(split.scored):
            raise ValueError(
                f"the {name} split has no event to score ({len(split)} sequences, "
                f"{len(split.times)} events). A sequence's first event is scored only if its "
                "window's start is known. Pass more or longer sequences, and check the id column."
            )
    missing_marks = np.setdiff1d(np.arange(train.n_marks), train.marks)
    if len(missing_marks):
        names = [train.mark_names[i] for i in missing_marks[:10]]
        warn(f"{len(missing_marks)} marks never occur in the training split: {names}")
    if not resolution and (train.gaps[train.scored] == 0).any():
        raise ValueError(
            "the training split has tied times, which have no density at resolution=0; leave the "
            "resolution unset so that it is inferred"
        )


@contextlib.contextmanager
def _restore_on_error(model: Model) -> Iterator[None]:
    backup = copy.deepcopy(model)
    try:
        yield
    except Exception:
        model.__dict__ = backup.__dict__
        raise


def _add_new_marks(model: Model, events: Events) -> None:
    if model.n_marks and (new_marks := find_new_marks(events, model.mark_names)):
        if not model.is_calibrated:
            raise ValueError(
                f"the model lacks the marks {new_marks[:10]}; build it with events.mark_names"
            )
        model.add_marks(new_marks)


def _preprocess_training_data(model: Model, events: Events, is_fine_tuning: bool) -> Events:
    """Record the marks, time metadata and window of `events` on `model`, then preprocess them."""
    stored_options = {}
    if is_fine_tuning and model.curve:  # A `state_dict` alone has no metadata.
        _add_new_marks(model, apply_stored_options(model, events))
        model.resolution, stored_options = match_resolution(model, events).resolution, model.reading
        events = preprocess_events(model, events)
    else:
        _add_new_marks(model, events)
        copy_time_metadata(model, events)
    copy_reader_metadata(model, events)
    model.reading = stored_options | model.reading
    return preprocess_events(model, events)


def fit(
    events: Events,
    model: str | Model | type[Model] = "ppf",
    *,
    seed: int = 0,
    epochs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    learning_rate: float = 5e-3,
    weight_decay: float = 0.01,
    progress: bool = True,
    reading: dict[str, Any] | None = None,
    recalibrate: bool = False,
    **settings: Any,
) -> Model:
    """Fit a model by maximum likelihood, with early stopping.

    The model is calibrated and trained on the training split of `events.split()`, with AdamW. After
    each epoch, a moving average of the weights is evaluated on the validation split. The first two
    plateaus each multiply the learning rate by 0.3, the third stops training, and the best average
    is kept. If training diverges after the first epoch, it stops there with a warning.

    A `PPF` is then simplified wherever that costs under 2 nats of total validation log-likelihood:
    the gap's dependence on the history is removed, and any cure fraction is refitted and made
    constant. Last, its calendar level is estimated from all of `events`, for `forecast` and
    `sample_futures` alone. It may replace the age input. `model.ablations` lists what was removed.

    A trained model is fine-tuned. It keeps its calibration and time unit, gains the marks that it
    lacks, and gets no ablation that it did not have.

    If a `torch.distributed` process group is initialized, every process must call `fit` with the
    same arguments. Each batch is then divided among them, and rank 0 writes the files.

    Args:
        events: The sequences, of all three splits. `model.split(events)[2]` is the test split.
        model: "ppf", "ppf-d", "ppf-p", "app-lstm" or "app-vae", or the class of one of them or
            a subclass, which is built as `model(events.mark_names, **settings)`. It may also be an
            instance, which is trained in place, starting from its weights.
        seed: The seed of the initial weights, the batch order, dropout and latent samples. On a
            CPU, the same seed and thread count give the same model. The global generators are left
            unchanged.
        epochs: The maximum number of epochs. By default only early stopping ends training.
        out: The output directory, for the model and for a checkpoint after each epoch. Repeating
            an interrupted call resumes from that checkpoint. By default nothing is written.
        overwrite: Whether to replace a model in `out`, or the checkpoint of a different run.
        device: The device to train on. By default a GPU if there is one.
        batch_size: The number of sequences per step, over all processes. A sequence of over 256
            events counts once for each of its chunks. The default is a sixteenth of the training
            split, limited to between 4 and 64.
        learning_rate: The learning rate after a linear warmup of 20 steps.
        weight_decay: AdamW's decoupled weight decay.
        progress: Whether to show a progress bar.
        reading: Options of `read_events` to save with the model, besides those with which `events`
            was read. The model applies them to later data.
        recalibrate: Whether a trained model's link, clock, cure fraction and feature scales are
            fitted again, to `events` alone. Use it if the gaps are on another scale than before.
        **settings: Arguments of the model's constructor, such as `hidden=` or `encoder=`.

    Returns:
        The trained model, on `device` and in evaluation mode. Its `curve` has each epoch's training
        and validation log-likelihood, in nats per scored event.

    Raises:
        ValueError: If an argument is out of range, a split has no scored event, or an untrained
            model lacks a mark of `events`. Also if the model fails a check of causality and
            consistency on synthetic events, or `out` is set and the model could not be saved.
        TypeError: If `events` or `model` has the wrong type, or `settings` is passed with a model
            instance.
        FileExistsError: If `out` holds a model or the checkpoint of a different run, and
            `overwrite` is false.
        FloatingPointError: If training diverges in the first epoch.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.read_events([[0, 1 + i % 3, 5, 6 + i] for i in range(20)])
        >>> model = ppfkit.fit(events, "app-lstm", hidden=8, epochs=3, progress=False)
        >>> len(model.curve), model.resolution
        (3, 1.0)
        >>> model.curve[-1]["validation"] > model.curve[0]["validation"]
        True
    """
    require_events(events)
    if isinstance(model, str) and model not in MODELS:
        raise ValueError(f"there is no model {model!r}; choose from {list(MODELS)}")
    model = MODELS[model] if isinstance(model, str) else model
    _validate_hyperparameters(seed, epochs, batch_size)
    if out is not None:
        if not overwrite:
            files.check_no_saved_model(Path(out))
        Path(out).mkdir(parents=True, exist_ok=True)
    device = resolve_device(device)
    if isinstance(model, type) and issubclass(model, Model):
        with use_seed(seed, device):
            model = model(events.mark_names, **settings)
    elif settings:
        raise TypeError(f"{list(settings)} can only be given with a model's name or class")
    model = require_model(model)

    is_fine_tuning = model.is_calibrated and not recalibrate
    allowed_ablations = model.ablations if is_fine_tuning else None
    with _restore_on_error(model):
        events = _preprocess_training_data(model, events, is_fine_tuning)
        split_bounds = events.compute_split_bounds()
        train, validation, _ = events.apply_split_bounds(split_bounds)
        _validate_splits(train, validation, events.resolution)
        with use_seed(seed, model.device):  # Calibration may add randomly initialized layers.
            if isinstance(model.head, FlowHead):
                model.head.reset_history_weights()
            if not is_fine_tuning:
                model.calibrate(train)
        model.reading |= reading or {}
        validate_model(model.to(device), will_be_saved=out is not None)

    state = TrainingState(model, learning_rate, weight_decay)
    checkpoint = None
    if out is not None:
        hyperparameters = model.resolution, seed, batch_size, learning_rate, weight_decay
        path = Path(out) / CHECKPOINT_FILENAME
        checkpoint = Checkpoint(path, state, (train, validation), hyperparameters)
        checkpoint.resume(discard_if_unusable=overwrite)
    trainer = Trainer(state, train, validation, batch_size)
    is_rank_zero = get_rank_and_world_size()[0] == 0

    def write_checkpoint() -> None:
        if checkpoint and is_rank_zero:
            checkpoint.write()

    trainer.run(
        seed, learning_rate, epochs or math.inf, progress and is_rank_zero, write_checkpoint
    )

    model.load_state_dict(state.best.state_dict())
    model.eval()
    if isinstance(model, PPF):  # The published models stay as they were trained.
        best = state.best_log_likelihood
        postprocess_model(model, events, train, trainer.validation_chunks, best, allowed_ablations)
    model.curve = state.curve
    model.split_record = model.split_record.add_sequences(events, split_bounds)
    model.zero_grad()
    if checkpoint and is_rank_zero:
        files.save(model, checkpoint.path.parent, overwrite)
        checkpoint.path.unlink(missing_ok=True)
    return model
