"""Measure `sample_futures` with each encoder: time by trajectory length, memory by their count."""

from functools import partial

import ppfkit
from bench.common import cli
from bench.common.processes import run_in_subprocess
from bench.common.reporting import format_duration, format_table, publish_page
from bench.common.timing import measure_medians
from ppfkit.models.base import Model
from ppfkit.models.encoders import ENCODERS, GRU

STEPLESS_ENCODER = "a GRU with no `step`"
_MEMORY_SCRIPT = """
import ppfkit
from bench.common.processes import get_peak_memory_mb
from bench.speed.futures import build_model_and_events
model, events = build_model_and_events({encoder_name!r}, {sequence_count})
ppfkit.sample_futures(model, events[:10], n_events=2)
initial_peak = get_peak_memory_mb()
ppfkit.sample_futures(model, events, 2, n_events=3, progress=False)
print(get_peak_memory_mb() - initial_peak)
"""


class SteplessGRU(GRU):
    """A GRU without incremental decoding, so that sampling re-encodes the history."""

    step = ppfkit.Encoder.step


def build_model_and_events(encoder_name: str, sequence_count: int) -> tuple[Model, ppfkit.Events]:
    events = ppfkit.Hawkes().sample(sequence_count, 30, seed=0)
    model = ppfkit.PPF(encoder=SteplessGRU if encoder_name == STEPLESS_ENCODER else encoder_name)
    model.calibrate(events[:1000])
    return model, events


def main(quick: bool) -> None:
    lengths = (30, 300) if quick else (300, 1200)
    sequence_counts = (1000, 5000) if quick else (10_000, 100_000)
    rows = []
    for name in *ENCODERS, STEPLESS_ENCODER:
        model, events = build_model_and_events(name, 10 if name == STEPLESS_ENCODER else 100)
        sample = partial(ppfkit.sample_futures, model, events, progress=False)
        medians = measure_medians({str(n): partial(sample, n_events=n) for n in lengths}, 2)
        event_times = [format_duration(medians[str(n)] / n / len(events)) for n in lengths]
        peaks = [
            run_in_subprocess(_MEMORY_SCRIPT.format(encoder_name=name, sequence_count=count))
            for count in sequence_counts
        ]
        rows.append([name, len(events), *event_times, *(f"{peak:.0f} MB" for peak in peaks)])
    header = [
        "Encoder",
        "Trajectories",
        *(f"Time per event, length {length:,}" for length in lengths),
        *(f"Added memory, {count:,} sequences" for count in sequence_counts),
    ]
    title = "Sampled trajectories with each encoder"
    publish_page("futures", title, [format_table(header, rows)], [], quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)
