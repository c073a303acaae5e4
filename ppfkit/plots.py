"""Goodness-of-fit plots. They are Matplotlib figures made without pyplot, so no window opens."""

import math
import os
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .data.events import Events
from .data.units import SECONDS_PER_UNIT
from .inference.evaluate import EventDiagnostics, compute_event_diagnostics
from .models.base import Model
from .models.eval_mode import use_eval_mode
from .models.inputs.batching import CHUNK_STRIDE, SequenceChunks
from .models.inputs.preprocessing import match_resolution, preprocess_events
from .models.next_event import PRIOR_SAMPLE_COUNT
from .utils.atomic_write import open_atomically

# The diagnostic plots use as many events as fit in a budget of tensor elements, within limits.
_MAX_DIAGNOSTIC_VALUES = 100_000_000
_MIN_DIAGNOSTIC_EVENTS, _MAX_DIAGNOSTIC_EVENTS = 300, 50_000
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def _create_figure(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, 4.2), dpi=120, layout="constrained")
    axes = figure.add_subplot(title=title, ylabel=y_label)
    axes.set_xlabel(x_label, parse_math=False)  # Units and ids are user input, and may contain "$".
    axes.grid(alpha=0.25)
    return figure, axes


def _append_unit(label: str, time_unit: str | None) -> str:
    return f"{label} ({time_unit})" if time_unit else label


def _diagnose_subset(model: Model, events: Events) -> tuple[Events, EventDiagnostics]:
    """Return the first sequences that reach the event budget, preprocessed, with diagnostics."""
    model, events = match_resolution(model, events), preprocess_events(model, events)
    event_budget = np.clip(
        _MAX_DIAGNOSTIC_VALUES // model.count_values_per_step(PRIOR_SAMPLE_COUNT),
        _MIN_DIAGNOSTIC_EVENTS,
        _MAX_DIAGNOSTIC_EVENTS,
    )
    scored_counts = events.lengths - events.first_scored_positions
    sequence_count = np.searchsorted(np.cumsum(scored_counts), event_budget) + 1
    events = events[:sequence_count]
    if not len(events.scored):
        raise ValueError(
            "events has no scored event to plot: a first event is scored only if its window's "
            "start is known"
        )
    return events, compute_event_diagnostics(model, events, sample_count=1, progress=False)


def learning_curve(model: Model) -> Figure:
    """Plot the training history: the training and validation log-likelihood after each epoch.

    Values are in nats per event. A dotted line marks the best validation epoch, whose weights
    `fit` kept.

    Args:
        model: A model trained by `fit`, which records the history in `model.curve`.

    Returns:
        A Matplotlib figure with one set of axes.

    Raises:
        ValueError: If `model.curve` is empty.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> [line.get_label() for line in ppfkit.plots.learning_curve(model).axes[0].lines]
        ['train', 'validation', 'best epoch']
    """
    if not model.curve:
        raise ValueError("model.curve is empty; train the model with ppfkit.fit first")
    figure, axes = _create_figure("Learning curve", "epoch", "log-likelihood per event")
    epochs = np.arange(1, len(model.curve) + 1)
    for split in "train", "validation":
        axes.plot(epochs, [epoch[split] for epoch in model.curve], ".-", label=split)
    best_index = np.argmax([epoch["validation"] for epoch in model.curve])
    axes.axvline(epochs[best_index], color="grey", linestyle=":", label="best epoch")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    return figure


def gap_histogram(model: Model, events: Events) -> Figure:
    """Plot histograms of the observed gaps (inter-event times) and of gaps sampled from the model.

    One gap is sampled for each scored event, given its history and that an event occurs. The bins
    are logarithmic, in the model's time unit. Rounded gaps are spread uniformly over their cells.

    Args:
        model: A trained model, from `fit` or `load`.
        events: The observed sequences. Of a large data set only the first sequences are used, up
            to about 50,000 events, or fewer for a model with many marks or latent samples.

    Returns:
        A Matplotlib figure with one set of axes.

    Raises:
        ValueError: If no event is scored, or the times cannot be converted to the model's unit.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> axes = ppfkit.plots.gap_histogram(model, events).axes[0]
        >>> axes.get_legend_handles_labels()[1], axes.get_xscale()
        (['observed', 'predicted'], 'log')
    """
    return _plot_gap_histogram(*_diagnose_subset(model, events))


def _plot_gap_histogram(events: Events, diagnostics: EventDiagnostics) -> Figure:
    observed, sampled = events.gaps[events.scored], diagnostics.sampled_gap[events.scored]
    if resolution := events.resolution:
        # Dequantize, so that rounded gaps fill the bins as evenly as continuous ones.
        jitter = np.random.default_rng(0).random((2, len(observed)))
        rounded_gaps = np.stack([observed, np.rint(sampled / resolution) * resolution])
        observed, sampled = np.abs(rounded_gaps + (jitter - 0.5) * resolution)
    low, high = np.quantile(observed[observed > 0], [0.001, 1])
    bins = np.geomspace(low / 2, high * 2, 60).tolist()
    x_label = _append_unit("gap", events.time_unit)
    figure, axes = _create_figure("Predicted and observed gaps", x_label, "events")
    axes.hist(observed, bins, alpha=0.5, label="observed")
    axes.hist(sampled, bins, histtype="step", linewidth=1.5, label="predicted")
    axes.set_xscale("log")
    axes.legend()
    return figure


def qq(model: Model, events: Events) -> Figure:
    """Plot the quantiles of the time-rescaled gaps against those of a unit exponential.

    A gap g is rescaled to its cumulative hazard -log(1 - F(g)), where F is the predicted CDF given
    that the event falls inside its observation window. Under the true model the results are unit
    exponentials, so the points lie on the diagonal. A rounded gap takes a random value of F
    between those at the edges of its cell.

    Args:
        model: A trained model, from `fit` or `load`.
        events: The observed sequences. Of a large data set only the first sequences are used, up
            to about 50,000 events, or fewer for a model with many marks or latent samples.

    Returns:
        A Matplotlib figure with one set of axes.

    Raises:
        ValueError: If no event is scored, or the times cannot be converted to the model's unit.

    Examples:
        >>> import numpy as np, ppfkit
        >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> expected, rescaled = ppfkit.plots.qq(model, events).axes[0].lines[1].get_data()
        >>> round(np.median(rescaled / expected))  # near the diagonal
        1
    """
    return _plot_qq(_diagnose_subset(model, events)[1])


def _plot_qq(diagnostics: EventDiagnostics) -> Figure:
    residuals = diagnostics.compute_uniform_residuals()
    ranks = np.unique(np.geomspace(1, len(residuals), 300).astype(int))
    expected = -np.log((ranks - 0.5) / len(residuals))
    rescaled = -np.log(np.sort(1 - residuals)[ranks - 1].clip(1e-7))
    figure, axes = _create_figure("Time-rescaling QQ plot", "unit exponential", "rescaled gaps")
    axes.axline((0, 0), slope=1, color="grey", linestyle=":")
    axes.plot(expected, rescaled, ".")
    return figure


def intensity(model: Model, events: Events, sequence: int | None = None, most: int = 40) -> Figure:
    """Plot the conditional intensity along one sequence, with a tick at each event.

    Between two events the intensity is the hazard f(t) / S(t) of the predicted gap at the elapsed
    time t, summed over the marks. It is drawn on a logarithmic axis, in events per unit of the
    model's time. Time zero is the beginning of the first scored gap.

    Args:
        model: A trained model, from `fit` or `load`.
        events: The observed sequences.
        sequence: The index of the sequence to plot. The default has the most scored events.
        most: The maximum number of events to plot, counted from the first scored one.

    Returns:
        A Matplotlib figure with one set of axes.

    Raises:
        IndexError: If `sequence` is out of range.
        ValueError: If `most` is not positive, the sequence has no scored event, or its times
            cannot be converted to the model's unit.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> axes = ppfkit.plots.intensity(model, events, sequence=3, most=5).axes[0]
        >>> curve, event_ticks = axes.lines
        >>> axes.get_xlabel(), len(event_ticks.get_xdata())
        ('time along sequence 3', 5)
    """
    if most < 1:
        raise ValueError(f"most must be positive, not {most}")
    max_events = most
    events = preprocess_events(model, events)
    if sequence is None:
        sequence = int((events.lengths - events.first_scored_positions).argmax())
    events = events[sequence]
    if not len(events.scored):
        raise ValueError(f"the sequence at index {sequence} has no scored event to plot")
    with use_eval_mode(model, 0):
        chunks = SequenceChunks(events)
        chunk_count = min(len(chunks), max_events // CHUNK_STRIDE + 2)
        batch = chunks.build_batch(np.arange(chunk_count), model.device)
        gaps = batch.gather_events(batch.gaps)[:max_events]
        elapsed = torch.linspace(0.1, 1, 60).to(gaps)[:, None] ** 2 * gaps  # [point, event]
        distribution = model.predict(model.states(batch)[batch.event_steps[:max_events]]).gap
        # One row per call, to save memory.
        log_hazards = torch.stack([distribution.log_hazard(row) for row in elapsed])
        intensities = log_hazards.exp().masked_fill(elapsed == 0, np.nan).cpu().numpy()
    event_times = events.times[batch.event_indices[:max_events]]
    previous_times = event_times - gaps.cpu().numpy()
    curve_times = previous_times - previous_times[0] + elapsed.cpu().numpy()
    x_label = _append_unit(f"time along sequence {events.ids[0]}", events.time_unit)
    figure, axes = _create_figure("Intensity", x_label, "events per unit of time")
    axes.plot(curve_times.T.ravel(), intensities.T.ravel(), linewidth=1)
    rug = event_times - previous_times[0], np.full(len(event_times), 0.03)
    axes.plot(*rug, "k|", markersize=12, transform=axes.get_xaxis_transform(), label="events")
    axes.set_yscale("log")
    axes.legend()
    return figure


def clock(model: Model) -> Figure:
    """Plot the model's clock (periodic time warp): the rate of operational time over one period.

    The rate is relative to its mean, so events are more frequent than average where it exceeds 1.
    For a model trained on dates, a period of a week is labelled with weekdays and a period of a
    day with hours. Dates with a time zone are shown in its local time.

    Args:
        model: A trained model with a clock, from `fit` or `load`.

    Returns:
        A Matplotlib figure with one set of axes.

    Raises:
        ValueError: If the model has no clock.

    Examples:
        >>> import ppfkit
        >>> rate = ppfkit.Piecewise(range(13), [4.0, 0.1] * 6)  # high in each period's first half
        >>> events = ppfkit.Poisson(rate).sample(30, t_end=12, seed=0)
        >>> model = ppfkit.fit(events, period=2, hidden=4, epochs=1, progress=False)
        >>> rates = ppfkit.plots.clock(model).axes[0].patches[0].get_data().values
        >>> rates.reshape(2, -1).mean(1).round().tolist()
        [2.0, 0.0]
    """
    if model.clock is None:
        raise ValueError(
            "model has no clock (periodic time warp): it was fitted without a period, or its "
            "training data showed no cycle of that period"
        )
    period, unit = model.clock.period, model.time_unit
    period_in_days = 0.0
    if model.has_datetimes and unit:
        period_in_days = period * SECONDS_PER_UNIT[unit] / SECONDS_PER_UNIT["days"]
    x_label = _append_unit("time in the period", unit)
    figure, axes = _create_figure("Clock (periodic time warp)", x_label, "rate / mean rate")
    if math.isclose(period_in_days, len(_WEEKDAYS)):
        midnights = np.linspace(0, period, len(_WEEKDAYS), endpoint=False)
        axes.set_xticks(midnights, _WEEKDAYS, ha="left")
        axes.set_xlabel("day, from midnight")
    elif math.isclose(period_in_days, 1):
        hours = np.arange(0, 25, 3)
        axes.set_xticks(hours / 24 * period, [f"{hour}:00" for hour in hours])
        axes.set_xlabel("time of day")
    rates = model.clock.rates.detach().cpu().numpy()
    axes.stairs(rates, np.linspace(0, period, len(rates) + 1), fill=True)
    axes.set_xlim(0, period)
    return figure


def save_all(model: Model, events: Events, folder: str | os.PathLike[str]) -> None:
    """Write every plot of this module as a PNG file named after its function.

    Existing files of those names are replaced atomically. For a model without a clock, `clock.png`
    is not written, and an existing one is deleted because it would describe another model.

    Args:
        model: A model trained by `fit`.
        events: The observed sequences, typically the test split, with at least one scored event.
        folder: The output directory, which is created if it does not exist.

    Raises:
        OSError: If a file cannot be written.
        ValueError: If `model.curve` is empty, or the times cannot be converted to the model's unit.

    Examples:
        >>> import os, tempfile, ppfkit
        >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ppfkit.plots.save_all(model, events, directory)
        ...     sorted(os.listdir(directory))
        ['gap_histogram.png', 'intensity.png', 'learning_curve.png', 'qq.png']
    """
    directory = Path(folder)
    subset, diagnostics = _diagnose_subset(model, events)
    figures = {
        "learning_curve": learning_curve(model),
        "gap_histogram": _plot_gap_histogram(subset, diagnostics),
        "qq": _plot_qq(diagnostics),
        "intensity": intensity(model, events),
    }
    if model.clock is None:
        (directory / "clock.png").unlink(missing_ok=True)
    else:
        figures["clock"] = clock(model)
    for name, figure in figures.items():
        with open_atomically(directory / f"{name}.png") as file:
            figure.savefig(file, format="png")
