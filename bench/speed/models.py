"""Measure the time that the flow adds to a head, a training step and a forecast."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ppfkit
from bench.common import cli
from bench.common.fields import Case, build_task
from bench.common.processes import run_in_subprocess
from bench.common.reporting import format_duration, format_table, publish_page
from bench.common.timing import RATIO_HEADER, measure_ratio_row
from bench.solvers.torch_solvers import build_flow
from ppfkit.models.base import Model
from ppfkit.models.inputs.batching import SequenceChunks

Row = list[Any]
_IMPORT_SCRIPT = """
import time, torch; start = time.perf_counter()
import ppfkit; ppfkit.CNF, ppfkit.FlowHead, ppfkit.PPFD; print(time.perf_counter() - start)
"""


def _load_trained_flow() -> ppfkit.CNF:
    return build_flow(build_task(Case("trained", 1)))


def _prepare_model(model: Model, events: ppfkit.Events, with_flow: bool = True) -> Model:
    if isinstance(model.head, ppfkit.FlowHead):
        model.head.flow = _load_trained_flow() if with_flow else None
    model.calibrate(events)
    return model


def _build_training_step(
    module: nn.Module, compute_loss: Callable[[], Tensor]
) -> Callable[[], None]:
    # A learning rate of zero keeps the trained field, and the update costs the same.
    optimizer = torch.optim.Adam(module.parameters(), 0.0, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return run_step


def measure_head(quick: bool) -> Iterator[Row]:
    head, mixture_layer = ppfkit.FlowHead(128), nn.Linear(128, 3 * 64)
    head.flow = _load_trained_flow()

    def run_head(history: Tensor, gaps: Tensor) -> None:
        head(history).log_prob(gaps).sum().backward()

    def run_mixture(history: Tensor, gaps: Tensor) -> None:
        loc, log_scale, logits = mixture_layer(history).chunk(3, -1)
        terms = (
            logits.log_softmax(-1)
            - log_scale
            - 0.5 * ((gaps.log()[:, None] - loc) / log_scale.exp()) ** 2
        )
        (terms.logsumexp(-1) - gaps.log()).sum().backward()

    for gap_count in (3840,) if quick else (3840, 61_440):
        history = torch.randn(gap_count, 128, requires_grad=True)
        gaps = torch.empty(gap_count).exponential_() + 1e-9
        head.calibrate(gaps)
        yield measure_ratio_row(
            f"`log_prob` with gradient, {gap_count:,} gaps, against 64 log-normals",
            partial(run_head, history, gaps),
            partial(run_mixture, history, gaps),
            target="1",
        )
    next_gap = head(torch.randn(3840, 128))
    yield measure_ratio_row(
        "1,500 samples for each of 3,840 events, against as many normals",
        lambda: next_gap.sample((1500,)),
        lambda: torch.randn(1500, 3840),
        target="3",
    )


def _build_intensity_free_step(events: ppfkit.Events) -> Callable[[], None]:
    config = importlib.import_module("easy_tpp.config_factory").ModelConfig(
        hidden_size=128,
        num_event_types=1,
        num_event_types_pad=2,
        event_pad_index=1,
        model_specs={"num_mix_components": 64},
    )
    config.set("mean_log_inter_time", 0.0)
    config.set("std_log_inter_time", 1.0)
    model = importlib.import_module("easy_tpp.model").IntensityFree(config)
    times, gaps = (
        torch.tensor(values, dtype=torch.float32).view(64, 60)
        for values in (events.times, events.gaps)
    )
    batch = {
        "time_seqs": times,
        "time_delta_seqs": gaps,
        "type_seqs": torch.zeros(64, 60, dtype=torch.long),
    }
    return _build_training_step(
        model, lambda: model.loglike_loss(**batch, seq_non_pad_mask=gaps >= 0)[0]
    )


def measure_training(quick: bool) -> Iterator[Row]:
    events = ppfkit.Hawkes().sample(64, 60, seed=0)
    batch, single_sequence = (
        SequenceChunks(events).build_batch(np.arange(count), torch.device("cpu"))
        for count in (64, 1)
    )

    def build_step(model: Model) -> Callable[[], None]:
        return _build_training_step(model, lambda: -model(batch)[0].mean())

    ppfd_step = build_step(_prepare_model(ppfkit.PPFD(), events))
    yield measure_ratio_row(
        "PPF-D step, 64 x 60 events, against no flow",
        ppfd_step,
        build_step(_prepare_model(ppfkit.PPFD(), events, with_flow=False)),
        target="1.25",
    )
    if quick:
        return
    yield measure_ratio_row(
        "The same, against EasyTPP's IntensityFree",
        ppfd_step,
        _build_intensity_free_step(events),
        target="0.5",
    )
    ppfp, app_vae = (_prepare_model(cls(), events) for cls in (ppfkit.PPFP, ppfkit.APPVAE))
    yield measure_ratio_row(
        "PPF-P step, against APP-VAE", build_step(ppfp), build_step(app_vae), target="1.1"
    )
    with torch.no_grad():
        yield measure_ratio_row(
            "PPF-P's IWAE, 60 events x 1,500 samples, against APP-VAE's",
            lambda: ppfp(single_sequence, 1500),
            lambda: app_vae(single_sequence, 1500),
            target="1.1",
        )


def measure_forecasting() -> Iterator[Row]:
    marked_process = ppfkit.Hawkes(np.full(10, 0.1), np.full((10, 10), 0.08))
    cases = (
        ("PPF-D", ppfkit.PPFD(), ppfkit.Hawkes(), "2"),
        ("`ppf` with ten marks", ppfkit.PPF(10), marked_process, "5"),
    )
    for label, untrained_model, process, target in cases:
        events = process.sample(100_000, 30, seed=0)
        model = ppfkit.fit(events[:3000], untrained_model, epochs=3, device="cpu", progress=False)
        with torch.no_grad():
            yield measure_ratio_row(
                f"Three quantiles for 100,000 sequences of 30, {label}, against encoding them",
                partial(ppfkit.forecast, model, events),
                partial(model.final_states, events),
                target,
                round_count=3,
            )
    sample_trajectories = partial(ppfkit.sample_futures, model, events[:100])
    yield measure_ratio_row(
        "100 trajectories of 1,000 events, against 100 events",
        partial(sample_trajectories, n_events=1000),
        partial(sample_trajectories, n_events=100),
        target="10",
        round_count=3,
    )


def main(quick: bool) -> None:
    packages = [] if quick else ["easy_tpp"]
    cli.require_packages(*packages)
    rows = [*measure_head(quick), *measure_training(quick)]
    if not quick:
        rows += measure_forecasting()
    sections = [
        format_table(RATIO_HEADER, rows),
        "Importing the flow, the head and a model adds "
        f"{format_duration(run_in_subprocess(_IMPORT_SCRIPT))} to importing torch.",
    ]
    publish_page("models", "Heads, training steps and forecasts", sections, packages, quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)
