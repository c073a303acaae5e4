"""Features that must work without the optional dependencies."""

import re
import subprocess
import sys
from pathlib import Path

_BLOCK_IMPORTS = """
import sys
sys.modules.update(dict.fromkeys({names!r}))
"""


def run_without_packages(names, code):
    subprocess.run([sys.executable, "-c", _BLOCK_IMPORTS.format(names=names) + code], check=True)


def test_the_flow_and_the_head_need_only_torch_and_numpy():
    page = (Path(__file__).parents[1] / "docs/embedding.md").read_text()
    blocked = (
        "numba polars clevercsv dateutil xopen safetensors matplotlib tqdm scipy pandas triton"
    )
    run_without_packages(
        blocked.split(), "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    )


def test_pandas_input_needs_no_pyarrow():
    code = """
import pandas as pd, ppfkit
times = pd.to_datetime(["2024-03-31 01:30", "2024-03-31 03:30"]).tz_localize("Europe/Paris")
events = ppfkit.read_events(pd.DataFrame({"id": ["a", "a"], "time": times, "mark": ["x", "y"]}))
assert events.times.tolist() == [0, 3600] and events.mark_names == ("x", "y")
"""
    run_without_packages(["pyarrow"], code)
