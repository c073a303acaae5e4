"""The data sets that docs/data.md lists, with the reader options that the benchmarks use."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

import ppfkit

FILES = {
    "linkedin": "linkedin.csv",
    "breakfast": "breakfast.csv",
    "multithumos": "multithumos.csv",
    "taxi": "taxi",
    "mimic": "ADMISSIONS.csv",
    "helpdesk": "helpdesk.csv",
    "usgs": "usgs_month.csv",
    "taobao": "taobao",
    "earthquake": "earthquake",
    "twitter": "tritpp/twitter.pkl",
    "yelp": "tritpp/yelp_airport.pkl",
    "grocery": "grocery.csv",
    "apparel": "apparel/transactions.csv",
}
# MIMIC needs credentials, and only the backtests use the purchase logs.
PUBLIC_DATASETS = tuple(name for name in FILES if name not in ("mimic", "grocery", "apparel"))
_READER_OPTIONS: dict[str, dict[str, Any]] = {
    "linkedin": {"resolution": "1/12", "time_unit": "years"},
    "mimic": {
        "id": "subject_id",
        "time": "admittime",
        "mark": "none",
        "min_length": 3,
        "time_unit": "days",
    },
    "usgs": {"id": "none"},
    "grocery": {"id": "cust", "time": "date"},
    "apparel": {"id": "Id", "time": "Date", "mark": "none"},
}


def read_dataset(name: str, data_directory: Path, end: str | None = "none") -> ppfkit.Events:
    """Read a data set of `FILES`.

    By default no observation window is inferred, as in published results. `end=None` selects the
    reader's default window, which is what users get.
    """
    with warnings.catch_warnings():
        # The published Taobao files trigger this warning.
        warnings.filterwarnings("ignore", "time_since_last_event")
        options = _READER_OPTIONS.get(name, {})
        events = ppfkit.read_events(data_directory / FILES[name], end=end, **options)
    if name == "breakfast" and events.splits is not None:
        # Several cameras film each person, so the validation split holds out whole people.
        people = np.array([video[:3] for video in events.ids])
        is_validation = np.isin(people, np.unique(people[events.splits == 0])[::7])
        events = events.replace(splits=np.where(is_validation, 1, events.splits))
    return events
