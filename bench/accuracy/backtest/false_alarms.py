"""Anomaly scores of new sequences from the process that the model was trained on."""

import math
from concurrent.futures import Executor

import numpy as np

import ppfkit
from bench.accuracy.backtest.runner import fit_log, run_cases
from bench.common.reporting import format_number, format_table
from bench.common.synthetic_logs import PROCESSES

SPAN = 20
THRESHOLDS = (5, 7, 10)  # of `surprise`, each with a stated false-alarm rate of exp(-threshold)
_TEST_SEED_OFFSET = 2**32  # so that no test log is another seed's training log


def count_false_alarms(
    name: str, training_sequence_count: int, test_sequence_count: int, seed: int
) -> list[int]:
    """Count the test sequences whose `surprise` exceeds each of `THRESHOLDS`."""
    process = PROCESSES[name]
    model, _ = fit_log(process.sample_log(training_sequence_count, SPAN, seed)[0], seed)
    test_log, _ = process.sample_log(test_sequence_count, SPAN, seed + _TEST_SEED_OFFSET)
    scores = ppfkit.score(model, ppfkit.read_events(test_log), progress=False)["surprise"]
    return [int((scores > threshold).sum()) for threshold in THRESHOLDS]


def build_section(executor: Executor, sequence_count: int = 2000, log_count: int = 2) -> list[str]:
    test_sequence_count = 5 * sequence_count
    stated_counts = (test_sequence_count * math.exp(-threshold) for threshold in THRESHOLDS)
    rows = [["Stated: exp(-surprise)", *map(format_number, stated_counts)]]
    cases = [
        (name, sequence_count, test_sequence_count) for name in ("Poisson", "log-normal rates")
    ]
    for (name, *_), results in run_cases(executor, count_false_alarms, cases, log_count):
        rows.append([name, *(", ".join(map(str, counts)) for counts in np.transpose(results))])
    return [
        "## False alarms of `score`",
        f"The number of alarms among {test_sequence_count:,} new sequences from the training "
        f"process, for each of {log_count} models. Each is fitted to {sequence_count:,} sequences "
        f"with a span of {SPAN} and a mean rate of one.",
        format_table(["Process", *(f"Surprise over {value}" for value in THRESHOLDS)], rows),
    ]
