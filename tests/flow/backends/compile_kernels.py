"""Cross-compiles every Triton kernel for a GPU architecture, and prints its resource usage.

Usage: python compile_kernels.py {80,89,90} [--largest]

It needs no GPU. It is a script because the interpreter and the compiler cannot share a process. It
calls the library's launchers, so that the arguments are specialized as they would be on a GPU.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ppfkit import CNF, FlowHead
from ppfkit.distributions.kernels.triton import launches as head_launches
from ppfkit.flow.backends.triton import backend, launches

MAX_SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
SMALL_FLOW_OPTIONS = {"hidden": (5,), "activation": "softplus"}
FLOW_OPTIONS_BY_CAPABILITY = {
    80: [SMALL_FLOW_OPTIONS],  # sm_89 has the same instructions, and less shared memory.
    89: [{}, {"hidden": (128,) * 3, "context": 8}],
    90: [{}, {"context": 64}, SMALL_FLOW_OPTIONS],
}
LARGEST_FLOW_OPTIONS = [
    {"hidden": hidden, "activation": activation, "context": context}
    for hidden in ((128,) * 3, (64,) * 5, (64,) * 3)  # The last is the largest for large tiles.
    for activation in ("tanh", "softplus")
    for context in (0, 8)
]


def launch_flow_kernels(flow):
    config = flow._build_solver_config(reverse=False, return_status=False)
    launcher = launches.Launcher(config, [p.detach() for p in flow.parameters()], record_tape=True)
    launcher.counters.zero_()
    x = torch.zeros(65536)
    bias = torch.zeros(len(x), flow.hidden[0]) if flow.context else None
    paths = backend.get_candidate_paths(config, len(x))
    for tile_size in sorted({path.tile_size for path in paths}):
        outputs, step_tape = launcher.launch_direct(x, bias, tile_size)
        launcher.launch_adjoint(step_tape, outputs[2], bias, x, x)
    if not flow.context:
        fit = launcher.launch_panels(x)[1]
        launcher.launch_input_gradient(fit, x, x, x)
        launcher.launch_node_adjoint(fit, x, x, x)


def launch_head_kernels(component_count, dtype):
    distribution, x = FlowHead(1, component_count)(torch.zeros(64, 1)), torch.zeros(64)
    head_launches.launch_link(distribution.transform.parts[0], x.to(dtype))
    kernel = head_launches.DensityKernel(component_count, distribution.base.max_log_scale)
    inputs = distribution.base.packed, x, x, x
    kernel.backward(inputs, kernel.forward(*inputs), ())


def get_resource_usage(kernel):
    """Return the compiled kernel's register count and spilled bytes."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())


def main(capability, flow_options):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run, compiled_hashes = triton.JITFunction.run, set()

    def compile_without_launching(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        if kernel.hash in compiled_hashes:
            return
        compiled_hashes.add(kernel.hash)
        if kernel.name in ("evaluate_kernel", "input_gradient_kernel"):
            # The loop must carry its index and two pairs of sums. See initialize_clenshaw.
            carried_count = re.search(r"scf\.while \((.*?)\)", kernel.asm["ttir"])[1].count("=")
            assert carried_count == 5, f"{kernel.name}'s loop carries {carried_count} values, not 5"
        register_count, spilled_bytes = get_resource_usage(kernel)
        shared_bytes = kernel.metadata.shared
        print(
            f"{kernel.name:22} {register_count:3} registers, {spilled_bytes} B spilled, "
            f"{shared_bytes} B shared"
        )
        if shared_bytes > MAX_SHARED_MEMORY_BYTES[capability]:
            print(f"{kernel.name:22} does not fit in shared memory")

    triton.JITFunction.run = compile_without_launching
    head_launches.get_launch_context = contextlib.nullcontext
    for options in flow_options:
        print(f"sm_{capability} {options}", flush=True)
        launch_flow_kernels(CNF(**options))
    print(f"sm_{capability} heads", flush=True)
    launch_head_kernels(1, torch.float32)
    launch_head_kernels(5, torch.float64)


if __name__ == "__main__":
    capability = int(sys.argv[1])
    use_largest = "--largest" in sys.argv
    main(
        capability, LARGEST_FLOW_OPTIONS if use_largest else FLOW_OPTIONS_BY_CAPABILITY[capability]
    )
