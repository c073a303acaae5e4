"""Rebuild the three converted data sets from clones of the repositories that publish them."""

import argparse
import itertools
import json
from pathlib import Path

import polars as pl

from bench.common import cli
from ppfkit.data.io.write import write_table

_BREAKFAST_FILES = {  # for each split: its videos, their segment boundaries and the segment labels
    "train": ("train.split1.bundle", "training-segments.txt", "segment_labels.csv"),
    "test": ("test.split1.bundle", "test-segments.txt", "test_segment_labels.csv"),
}


def convert_linkedin(clone: Path) -> pl.DataFrame:
    """Keep only the times, in years since each person's first record."""
    rows = pl.read_csv(clone / "data/Linkedin.csv", columns=["id", "time"], encoding="utf8-lossy")
    return rows.with_columns((pl.col("time") - pl.col("time").min().over("id")).round(4))


def convert_multithumos(clone: Path) -> pl.DataFrame:
    """Make one event of each action's start."""
    videos = json.loads((clone / "data/multithumos.json").read_bytes())
    rows = [
        (name, "test" if video["subset"] == "testing" else "train", float(start), action)
        for name, video in videos.items()
        for action, start, _ in video["actions"]
    ]
    return pl.DataFrame(rows, ["video", "split", "start", "action"], orient="row")


def convert_breakfast(clone: Path) -> pl.DataFrame:
    """Convert split 1. The published segments already exclude the background class."""
    rows, directory = [], clone / "Breakfast-Video-Data"
    for split, (bundle_file, boundary_file, label_file) in _BREAKFAST_FILES.items():
        bundle_lines = (directory / "splits" / bundle_file).read_text().split()
        videos = [Path(line).stem for line in bundle_lines if line.endswith(".txt")]
        boundary_lines = (directory / boundary_file).read_text().strip().splitlines()
        segments = [
            (video, split, *frames)
            for video, line in zip(videos, boundary_lines, strict=True)
            for frames in itertools.pairwise(map(int, line.split()))
        ]
        label_lines = (clone / "data" / label_file).read_text().split()
        labels = [int(line.split(",")[1]) for line in label_lines]
        rows += [(*segment, label) for segment, label in zip(segments, labels, strict=True)]
    return pl.DataFrame(rows, ["video", "split", "start_frame", "end_frame", "label"], orient="row")


CONVERSIONS = {  # for each repository: the output file and its converter
    "PoPPy": ("linkedin.csv", convert_linkedin),
    "super-events-cvpr18": ("multithumos.csv", convert_multithumos),
    "Breakfast-actions-classification": ("breakfast.csv", convert_breakfast),
}


def main(clones_directory: Path, data_directory: Path) -> None:
    cli.require_files(clones_directory, *CONVERSIONS)
    for repository, (filename, convert) in CONVERSIONS.items():
        if (path := data_directory / filename).exists():
            print(f"{path} already exists, and is not overwritten")
            continue
        write_table(table := convert(clones_directory / repository), path)
        print(f"{path}: {len(table):,} events")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "clones", type=Path, help=f"a directory that contains {', '.join(CONVERSIONS)}"
    )
    parser.add_argument("data", type=Path, help="the output directory for the CSV files")
    options = parser.parse_args()
    main(options.clones, options.data)
