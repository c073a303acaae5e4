"""Check the fitted tails, and the likelihood of rounded gaps. A second run resumes the first."""

from pathlib import Path

import numpy as np
import torch

import ppfkit
from bench.common import cli
from bench.common.datasets import FILES, PUBLIC_DATASETS, read_dataset
from bench.common.reporting import format_number, format_table, publish_page
from ppfkit.models.base import Model
from ppfkit.models.eval_mode import use_eval_mode
from ppfkit.models.inputs.batching import SequenceChunks
from ppfkit.models.inputs.preprocessing import preprocess_events
from ppfkit.models.serialization.config import MODELS
from ppfkit.models.serialization.files import DESCRIPTION_FILENAME

HISTORY_COUNT, SAMPLE_COUNT = 1000, 100
ELAPSED_TIMES = (1e-4, 1e-2, 1, 10, 100)  # in mean gaps


def _sample_test_states(model: Model, events: ppfkit.Events) -> torch.Tensor:
    """Return the model's states before `HISTORY_COUNT` randomly chosen test events."""
    chunks = SequenceChunks(preprocess_events(model, events).split()[2])
    batches = (
        chunks.build_batch(indices, model.device) for indices in chunks.group_by_length(8192)
    )
    states = torch.cat([model.states(batch)[batch.event_steps] for batch in batches])
    return states[torch.randperm(len(states))[:HISTORY_COUNT]]


def measure_tail_ratio(
    dataset: str, model_name: str, data_directory: Path, runs_directory: Path
) -> str:
    """Return the largest sampled gap divided by the data's largest gap."""
    events = read_dataset(dataset, data_directory, end=None)
    directory = runs_directory / dataset / model_name
    if not (directory / DESCRIPTION_FILENAME).exists():
        ppfkit.fit(events, model_name, out=directory, device="cpu", progress=False)
    model = ppfkit.load(directory)
    with use_eval_mode(model, 0):
        gaps = model.predict(_sample_test_states(model, events)).gap.finite.sample((SAMPLE_COUNT,))
    return format_number(float(gaps.max()) / np.nanmax(events.gaps))


def measure_poisson_hazards(sequence_count: int, seed: int) -> list[str]:
    events = ppfkit.Poisson(1.0).sample(sequence_count, 40, seed=seed)
    model = ppfkit.fit(events, seed=seed, device="cpu", progress=False)
    with use_eval_mode(model, 0):
        next_gap = model.predict(_sample_test_states(model, events)).gap
        columns = *next_gap.log_hazard(torch.tensor(ELAPSED_TIMES)[:, None]).exp(), next_gap.mean
    ranges = (f"{values.min():.2f} to {values.max():.2f}" for values in columns)
    return [f"{len(events.times):,}", str(seed), *ranges]


def measure_excess_log_likelihood(mean_gap: float, link: str) -> str:
    """Fit geometric gaps by `log_prob`, as a user's training loop that ignores rounding would.

    Returns the test log-likelihood minus that of the true distribution.
    """
    torch.manual_seed(0)
    train, test = torch.empty(2, 5000).geometric_(1 / mean_gap)
    head, history = ppfkit.FlowHead(1, 8, link=link), torch.ones(1)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    head.calibrate(train)
    for _ in range(500):
        optimizer.zero_grad()
        head(history).log_prob(train).mean().neg().backward()
        optimizer.step()
    true_log_probs = torch.distributions.Geometric(1 / mean_gap).log_prob(test - 1)
    excess = head(history).log_prob(test).detach() - true_log_probs
    return f"{excess.mean():+.4f} ± {excess.std() / len(test) ** 0.5:.4f}"


def main(data_directory: Path, runs_directory: Path) -> None:
    cli.require_files(data_directory, *(FILES[dataset] for dataset in PUBLIC_DATASETS))
    torch.set_num_threads(1)
    tail_rows = (
        [
            dataset,
            *(measure_tail_ratio(dataset, name, data_directory, runs_directory) for name in MODELS),
        ]
        for dataset in PUBLIC_DATASETS
    )
    poisson_rows = (
        measure_poisson_hazards(sequence_count, seed)
        for sequence_count in (250, 2500)
        for seed in range(3)
    )
    rounding_rows = (
        [days, *(measure_excess_log_likelihood(days, link) for link in ("hazard", "log"))]
        for days in (2, 5, 30)
    )
    hazard_header = (f"Hazard at {elapsed:g}" for elapsed in ELAPSED_TIMES)
    sections = [
        "## The largest sampled gap divided by the data's largest gap",
        f"From {SAMPLE_COUNT} samples before each of {HISTORY_COUNT:,} test events, conditional "
        "on an event. `read_events` and `fit` use their defaults.",
        format_table(["Data", *MODELS], tail_rows),
        "## `ppf` fitted to a Poisson process of rate one",
        f"The range over {HISTORY_COUNT:,} test histories. Every true value is 1.",
        format_table(["Events", "Seed", *hazard_header, "Mean"], poisson_rows),
        "## Whole-day gaps passed to `log_prob` with no resolution",
        "Log-likelihood minus that of the true geometric distribution, in nats, on 5,000 test "
        "gaps. A positive value means that the density has spikes at the grid points.",
        format_table(["Mean gap", "Default head", '`link="log"`'], rounding_rows),
    ]
    publish_page("tails", "Tails and rounded gaps", sections, [], print_only=False)


if __name__ == "__main__":
    options = cli.build_resumable_parser(__doc__, "tails").parse_args()
    main(options.data, options.runs)
