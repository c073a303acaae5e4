"""Writes the fixtures of one released format, through the documented API only.

Run it once for each release, with that release first on the import path:

    PYTHONPATH=RELEASE_CHECKOUT:tests python -m compatibility.create_fixtures FORMAT_VERSION

Existing fixtures stand for users' files, so they are never regenerated.
"""

import io
import json
import lzma
import sys
from pathlib import Path

import torch
from compatibility import scenarios

import ppfkit


def write_pickle(path, content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    path.write_bytes(lzma.compress(buffer.getvalue()))


def write_unfinished_checkpoint(scenario, directory):
    """Runs `fit` up to the final save, which is where it deletes its checkpoint."""

    def exit_instead_of_writing(path, target, replace=Path.replace):
        return replace(path, target) if target.name == "checkpoint.safetensors" else sys.exit()

    original, Path.replace = Path.replace, exit_instead_of_writing
    try:
        scenario.fit(out=directory, epochs=1)
    except SystemExit:
        pass
    finally:
        Path.replace = original


def write_easytpp_model(directory):
    model = scenarios.build_easytpp_model()
    loss = scenarios.compute_easytpp_loss(model)  # This also calibrates it.
    write_pickle(directory / "easytpp.pt.xz", {"model": model, "loss": loss})


def main(version):
    directory = Path(__file__).with_name(f"format_{version}")
    expected = {}
    for name, scenario in scenarios.get_model_scenarios(version).items():
        model = scenario.fit(epochs=2)
        expected[name] = scenarios.compute_model_results(model, scenario.make_events())
        write_pickle(directory / f"{name}.pt.xz", {"model": model, "state": model.state_dict()})
        if scenario.is_small:
            ppfkit.save(model, directory / name)
            write_unfinished_checkpoint(scenario, directory / f"{name}_unfinished")

    objects = scenarios.make_data_objects()
    expected |= {name: scenarios.describe_data_object(value) for name, value in objects.items()}
    write_pickle(directory / "data_objects.pt.xz", objects)

    write_easytpp_model(directory)

    if version >= 2:
        head = scenarios.make_calibrated_head()
        expected["head"] = scenarios.compute_head_results(head)
        write_pickle(directory / "head.pt.xz", {"head": head, "state": head.state_dict()})

    torch.manual_seed(0)
    flow, inputs = ppfkit.CNF(hidden=(4,), context=2), scenarios.make_flow_inputs()
    flow.requires_grad_(False)
    expected["flow"] = torch.cat(flow(*inputs)).tolist()
    write_pickle(directory / "flow.pt.xz", {"flow": flow, "solution": flow.solve(*inputs)})
    program = torch.export.export(flow, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds absolute paths.
    torch.export.save(program, directory / "flow.pt2")

    (directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
