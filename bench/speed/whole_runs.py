"""Time whole training steps, fits and evaluations, against a baseline or an earlier commit."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import ppfkit
from bench.common import REPOSITORY_ROOT, cli
from bench.common.reporting import format_duration, format_speedup, format_table, publish_page
from bench.common.timing import measure_timings
from bench.speed.kernel import measure_matmul_flops
from ppfkit.models.base import Model
from ppfkit.models.inputs.batching import SequenceChunks
from ppfkit.models.inputs.preprocessing import preprocess_events
from ppfkit.models.next_event import PRIOR_SAMPLE_COUNT
from ppfkit.training.trainer import accumulate_gradients

Row = list[str]
_FIT_SEED_COUNT = 3
# This script runs in both checkouts, so it uses only the API that both have.
_TIMING_SCRIPT = """
import json, sys, time, warnings, numpy as np, ppfkit
warnings.simplefilter("ignore")
def sample_events(count, mark_count):
    rng = np.random.default_rng(0)
    times, marks = rng.exponential(size=count).cumsum(), rng.permutation(count) % mark_count
    return ppfkit.read_events({{"id": np.arange(count) // 20, "time": times, "mark": marks}})
warmup_model = ppfkit.fit(sample_events(400, 3), epochs=1, progress=False)
ppfkit.evaluate(warmup_model, sample_events(40, 3), progress=False)
events, durations = {events_code}, []
for seed in range({seed_count}):
    start = time.perf_counter()
    model = ppfkit.fit(events, seed=seed, progress=False, {fit_options_code})
    if {time_evaluation}:
        start = time.perf_counter()
        ppfkit.evaluate(model, events.split()[2], progress=False)
    durations.append(time.perf_counter() - start)
print(json.dumps([durations, len(events.split()[2].scored)]))
"""


def _build_training_step(model: Model, events: ppfkit.Events) -> Callable[[], None]:
    ppfkit.fit(events, model, epochs=3, device="cpu", progress=False).train()
    chunks, chunk_indices = SequenceChunks(preprocess_events(model, events)), np.arange(64)
    # A learning rate of zero keeps the trained flow, and the update costs the same.
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        accumulate_gradients(model, chunks, chunk_indices, 1)
        optimizer.step()

    return run_step


def measure_training_steps(data_directory: Path) -> Iterator[Row]:
    hawkes = ppfkit.Hawkes(np.full(3, 0.3), np.full((3, 3), 0.15)).sample(1000, t_end=25, seed=0)
    rounded_times = (hawkes.times * 10).round() / 10
    columns = {"id": hawkes.sequence_indices, "time": rounded_times, "mark": hawkes.marks}
    helpdesk = ppfkit.read_events(data_directory / "helpdesk.csv")
    cases = {  # the events, and the period of `ppf`
        "Hawkes, 3 marks, rounded, about 40 events a window": (ppfkit.read_events(columns), None),
        "Helpdesk, about 4 events a window, with no clock": (helpdesk, "none"),
        "Helpdesk, with its weekly clock, which the baseline lacks": (helpdesk, None),
    }
    for label, (events, period) in cases.items():
        models = ppfkit.PPF(events.mark_names, period=period), ppfkit.APPLSTM(events.mark_names, 64)
        steps = {model.name: _build_training_step(model, events) for model in models}
        timing, baseline = measure_timings(steps, 7, 0.1).values()
        ratio = timing.median / baseline.median
        yield [label, str(timing), str(baseline), f"**{ratio:.2f}**", "1.25"]


def _time_in_checkout(
    checkout: Path, events_code: str, fit_options_code: str, time_evaluation: bool
) -> tuple[list[float], int]:
    """Return the seconds of `fit` or `evaluate` for each seed, and the scored test event count."""
    code = _TIMING_SCRIPT.format(
        events_code=events_code,
        fit_options_code=fit_options_code,
        time_evaluation=time_evaluation,
        seed_count=1 if time_evaluation else _FIT_SEED_COUNT,
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=checkout))


def _count_decoder_multiplications(model: ppfkit.PPFP, sample_count: int) -> int:
    """Count them for one evaluated event: two likelihood bounds, and the forecasts."""
    decoders = [*model.decoders, model.get_submodule("mark_decoder")]
    weight_count = sum(
        weight.numel()
        for decoder in decoders
        for weight in decoder.parameters()
        if weight.dim() == 2
    )
    return weight_count * (2 * sample_count + PRIOR_SAMPLE_COUNT)


def compare_checkouts(data_directory: Path, earlier_checkout: Path) -> Iterator[Row]:
    def format_read_call(filename: str) -> str:
        return f"ppfkit.read_events({str(data_directory / filename)!r})"

    cases = {  # the last three arguments of _time_in_checkout, and the target speedup
        "Default `fit` on helpdesk": ((format_read_call("helpdesk.csv"), "", False), "1.5x"),
        "Default `fit` on taxi": ((format_read_call("taxi"), "", False), "1.5x"),
        "`evaluate` with 5,000 marks": (("sample_events(50_000, 5000)", "epochs=1", True), "10x"),
        "`evaluate` of PPF-P at 1,500 samples": (
            ("sample_events(5000, 3)", "epochs=1, model='ppf-p'", True),
            "2x",
        ),
    }
    for label, (arguments, target) in cases.items():
        durations, event_count = _time_in_checkout(REPOSITORY_ROOT, *arguments)
        earlier_durations = _time_in_checkout(earlier_checkout, *arguments)[0]
        speedup = format_speedup(statistics.mean(earlier_durations) / statistics.mean(durations))
        cells = [", ".join(map(format_duration, run)) for run in (durations, earlier_durations)]
        if "PPF-P" in label:
            multiplication_count = _count_decoder_multiplications(ppfkit.PPFP(3), 1500)
            flops = 2 * multiplication_count * event_count / durations[0]
            roofline = measure_matmul_flops(256, torch.float32, limit_to_avx2=False)
            speedup += f", at **{flops / roofline:.0%}** of the matmul roofline"
            target += ", or 70%"
        yield [label, *cells, speedup, target]


def main(options: argparse.Namespace) -> None:
    data_directory = options.data.resolve()
    cli.require_files(data_directory, "helpdesk.csv", "taxi")
    sections = [
        "## A training step of 64 sequences, on rounded times with windows",
        format_table(
            ["Data", "`ppf`", "APP-LSTM of the same size", "Ratio", "Target, at most"],
            measure_training_steps(data_directory),
        ),
        "## Against commit af10b5e",
        "Each checkout runs in a separate process, one after the other. Each fit is timed with "
        f"{_FIT_SEED_COUNT} seeds.",
        format_table(
            ["Workload", "This checkout", "Earlier checkout", "Speedup", "Target"],
            compare_checkouts(data_directory, options.earlier),
        ),
    ]
    publish_page("whole_runs", "Whole steps and runs", sections, [], print_only=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    cli.add_data_argument(parser)
    parser.add_argument("earlier", type=Path, help="a built checkout of commit af10b5e")
    main(parser.parse_args())
