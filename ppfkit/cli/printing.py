"""Formats reports as aligned text or as JSON."""

import json
import math
from typing import Any

# These are durations, whose scale depends on the unit, so they are printed to significant digits.
_DURATION_METRICS = ("mae", "median_error", "rmse", "gap_rmse")


def format_json(report: dict[str, Any]) -> str:
    """Serialize `report`. NaN and infinity, which JSON cannot represent, become null."""
    sanitized = json.loads(json.dumps(report, default=str), parse_constant=lambda _: None)
    return json.dumps(sanitized)


def _align_rows(rows: dict[str, Any]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{label:<{width}}{value}" for label, value in rows.items())


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {item}" for key, item in value.items())
    if isinstance(value, float):
        return f"{value:.6g}"
    return "none" if value is None else f"{value}"


def format_fields(report: dict[str, Any]) -> str:
    """Format each key and value of `report` on one line."""
    return _align_rows({key.replace("_", " "): _format_value(report[key]) for key in report})


def _format_estimate(report: dict[str, Any], key: str) -> str:
    spec, stderr = ".4g" if key in _DURATION_METRICS else ".4f", report[f"{key}_stderr"]
    suffix = f" +- {stderr:{spec}}" if stderr and math.isfinite(stderr) else ""
    return f"{report[key]:{spec}}{suffix}"


def format_metrics(report: dict[str, Any]) -> str:
    """Format the result of `ppfkit.evaluate`, which must also have the split under "part"."""
    labels = {
        "ll": f"{report['part']} log-likelihood",
        **({"ll_time": "  of the times", "ll_mark": "  of the marks"} if report["ll_mark"] else {}),
        "oracle_ll": "true process (oracle)",
        "oracle_gap": "  oracle minus model",
        "mae": "MAE of sampled gaps",
        "median_error": "MAE of the median",
        "rmse": "RMSE of the mean",
        "accuracy": "mark accuracy",
        "accuracy_given_time": "  given the true time",
        "coverage_50": "coverage of 50% intervals",
        "coverage_90": "coverage of 90% intervals",
        "otd": f"OTD of the next {report.get('horizon_events')} events",
        "count_rmse": "  RMSE of their counts",
        "gap_rmse": "  RMSE of their gaps",
        "smape": "  sMAPE of their gaps",
    }
    rows = {"model": report["model"]} | {
        label: _format_estimate(report, key) for key, label in labels.items() if key in report
    }
    if "ks" in report:
        rows["time-rescaling KS"] = f"{report['ks']:.4f} (p = {report['ks_pvalue']:.2g})"
    if report["iwae_samples"]:
        rows["likelihood bound"] = f"IWAE with {report['iwae_samples']} samples"
    if report["n_trained_on"]:
        rows["not held out"] = f"{report['n_trained_on']} training or validation events"
    if report["n_new_marks"]:
        rows["new marks"] = f"{report['n_new_marks']} events, scored by their times alone"
    resolution, period = report["resolution"], report["period"]
    rows |= {
        "scored": f"{report['n_scored']} events in {report['n_sequences']} sequences",
        "likelihood unit": "nats per scored event",
        "first events scored": report["first_events_scored"],
        "censored intervals scored": report["survival_scored"],
        "window end": report["window_end"],
        "cure fraction (never)": "fitted to censored intervals" if report["never"] else "not used",
        "periodic time warp (clock)": f"period {period:g}" if period else "not used",
        "time unit": report["time_unit"] or "unspecified (as in the data)",
        "resolution": f"{resolution:.6g}" if resolution else "none (continuous times)",
    }
    if "ablations" in report:
        rows["removed inputs (ablations)"] = ", ".join(report["ablations"]) or "none"
    optional_keys = "timezone", "solver", "saved"
    return _align_rows(rows | {key: report[key] for key in optional_keys if key in report})
