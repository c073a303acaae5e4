"""Conversion of the public data sets, tested on synthetic files in their published layouts."""

import json

from bench import convert
from bench.common import datasets
from ppfkit.data.io.write import build_event_table

BREAKFAST_CLONE = "Breakfast-actions-classification/"
SOURCE_FILES = {
    "PoPPy/data/Linkedin.csv": "id,time,event,option1\n4,20.5,A,x\n4,22.0001,B,y\n9,30,A,x\n",
    "super-events-cvpr18/data/multithumos.json": json.dumps(
        {
            "v1": {"subset": "training", "duration": 9, "actions": [[7, 3.5, 4], [2, 1, 8]]},
            "v2": {"subset": "testing", "duration": 5, "actions": [[7, 0.25, 1]]},
        }
    ),
    BREAKFAST_CLONE
    + "Breakfast-Video-Data/splits/train.split1.bundle": "#bundle\n./g/P20_a.txt\n./g/P21_b.txt",
    BREAKFAST_CLONE + "Breakfast-Video-Data/splits/test.split1.bundle": "#bundle\n./g/P01_a.txt",
    BREAKFAST_CLONE + "Breakfast-Video-Data/training-segments.txt": "5 20 60\n1 9\n",
    BREAKFAST_CLONE + "Breakfast-Video-Data/test-segments.txt": "2 8",
    BREAKFAST_CLONE + "data/segment_labels.csv": "TRAINSEG_1,3\r\nTRAINSEG_2,1\r\nTRAINSEG_3,2\r\n",
    BREAKFAST_CLONE + "data/test_segment_labels.csv": "TESTSEG_1,3\n",
}


def test_converted_files_load_as_benchmark_datasets(tmp_path):
    for name, text in SOURCE_FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    convert.main(tmp_path, tmp_path)
    loaded = {
        name: datasets.read_dataset(name, tmp_path)
        for name in ("linkedin", "multithumos", "breakfast")
    }
    assert {name: build_event_table(events).rows() for name, events in loaded.items()} == {
        "linkedin": [(4, 0), (4, 1.5001), (9, 0)],
        "multithumos": [("v1", 1, "2"), ("v1", 3.5, "7"), ("v2", 0.25, "7")],
        "breakfast": [("P01_a", 2, "3"), ("P20_a", 5, "3"), ("P20_a", 20, "1"), ("P21_b", 1, "2")],
    }
    assert loaded["multithumos"].splits.tolist() == [0, 2] and loaded["breakfast"].splits[0] == 2
