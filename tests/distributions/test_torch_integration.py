"""A head works with PyTorch's compiler, autocast, serialization, threads and data loaders."""

import copy
import io
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from flows import make_flow
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from ppfkit import FlowHead
from ppfkit.flow.autograd import custom_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class ModelWithHead(torch.nn.Module):
    def __init__(self, conditional=False, **flow_options):
        super().__init__()
        self.head = FlowHead(4, 2, conditional=conditional)
        self.head.flow = make_flow(2, hidden=(16, 16), context=4 * conditional, **flow_options)
        self.head.link.set_hazard(np.array([0, 0.5]), np.array([0.6, 0.9]), tail_shape=0.2)

    def forward(self, history, gaps):
        distribution = self.head(history)
        return distribution.log_prob(gaps) + distribution.log_interval_prob(gaps, gaps + 0.5)


def make_inputs(batch_size=60, device=DEVICE):
    generator = torch.Generator().manual_seed(batch_size)
    history = torch.randn(batch_size, 4, generator=generator).to(device)
    gaps = torch.rand(batch_size, generator=generator).to(device) + 0.1
    return history, gaps


def run_forward_backward(function, module, batch_size=60):
    """Return `function(history, gaps)`, and the gradients of its sum for `module`'s parameters."""
    values = function(*make_inputs(batch_size))
    return values.detach(), torch.autograd.grad(values.sum(), list(module.parameters()))


def assert_same_results(function, reference, module, batch_size=60, **tolerances):
    actual = run_forward_backward(function, module, batch_size)
    expected = run_forward_backward(reference, module, batch_size)
    torch.testing.assert_close(actual, expected, **tolerances)


@pytest.fixture(params=[False, True], ids=["shared", "conditional"])
def model(request):
    return ModelWithHead(request.param).to(DEVICE)


@pytest.mark.slow
def test_head_compiles_as_one_graph(model):
    torch.compiler.reset()
    # Inductor's code generation is slow, so only one of the models uses it.
    backend = "aot_eager" if model.head.flow.context else "inductor"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    # A second batch size triggers recompilation with dynamic shapes.
    for batch_size in (60, 35) if model.head.flow.context else (60,):
        assert_same_results(compiled, model, model, batch_size, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("flow_options", [{"backend": "torch"}, {}])
def test_inverse_solve_and_sample_compile(flow_options):
    torch.compiler.reset()
    model = ModelWithHead(**flow_options).to(DEVICE)

    def run_eager(history, gaps):
        samples = model.head(history).sample()
        return (
            model.head.flow.inverse(gaps)[0]
            + model.head.flow.solve(gaps).steps
            + model(history, gaps) * (samples > 0)
        )

    compiled = torch.compile(run_eager, fullgraph=True, backend="aot_eager")
    assert_same_results(compiled, run_eager, model, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_discretized_head_compiles_as_one_graph():
    torch.compiler.reset()
    model = ModelWithHead().to(DEVICE)
    model.head.calibrate(torch.arange(100) % 7 / 4)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert model.head.link.grid.step == 0.25
    assert_same_results(compiled, model, model, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_indexed_context_compiles():
    torch.compiler.reset()
    flow, context = make_flow(2, hidden=(8,), context=4).to(DEVICE), make_inputs(3)[0]

    def run_eager(history, gaps):
        return sum(flow(gaps, context, index=history.argmax(1) % 3))

    compiled = torch.compile(run_eager, fullgraph=True, backend="aot_eager")
    assert_same_results(compiled, run_eager, flow)


def test_solve_op_passes_opcheck(model):
    flow, (history, x) = model.head.flow, make_inputs()
    config = flow._build_solver_config(reverse=False, return_status=False)
    context = history.requires_grad_() if flow.context else None
    arguments = (
        x.requires_grad_(),
        context,
        list(flow.parameters()),
        list(config.widths),
        *config[1:10],
    )
    assert set(torch.library.opcheck(custom_ops.solve_op, arguments).values()) == {"SUCCESS"}


def test_make_fx_and_export_record_the_solve():
    flow, x = make_flow(2).requires_grad_(False), torch.randn(5)
    torch.testing.assert_close(make_fx(flow)(torch.zeros(5))(x), flow(x))
    torch.testing.assert_close(torch.export.export(flow, (torch.zeros(5),)).module()(x), flow(x))


def test_autocast_keeps_float32(model):
    history, gaps = make_inputs()
    with torch.autocast(DEVICE, torch.bfloat16):
        values = model(history.bfloat16(), gaps)
        values.sum().backward()
        context = history if model.head.flow.context else None
        z = model.head.flow(gaps, context)[0]
    assert values.dtype == torch.float32 and torch.equal(z, model.head.flow(gaps, context)[0])
    torch.testing.assert_close(values, model(history, gaps), rtol=0.05, atol=0.05)


def test_inference_mode_and_activation_checkpointing_preserve_results(model):
    with torch.inference_mode():
        values = model(*make_inputs())
    assert torch.equal(values, run_forward_backward(model, model)[0])
    assert_same_results(lambda *args: checkpoint(model, *args, use_reentrant=False), model, model)


def test_functional_call_uses_the_supplied_parameters(model):
    scaled_model = copy.deepcopy(model)
    for parameter in scaled_model.parameters():
        parameter.data *= 0.7

    def run_functional(*args):
        return torch.func.functional_call(model, dict(scaled_model.named_parameters()), args)

    assert_same_results(run_functional, scaled_model, scaled_model)


def test_deepcopy_pickle_and_state_dict_preserve_results(model):
    expected, file = run_forward_backward(model, model), io.BytesIO()
    torch.save(model.state_dict(), file)
    restored = ModelWithHead(bool(model.head.flow.context)).to(DEVICE)
    restored.head.calibrate([5.0, 9.0])
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for model_copy in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), restored:
        torch.testing.assert_close(run_forward_backward(model_copy, model_copy), expected)


def test_float64_matches_float32():
    model, inputs = ModelWithHead(), make_inputs(device="cpu")
    float32_values = model(*inputs)
    float64_values = model.double()(*(tensor.double() for tensor in inputs))
    assert float64_values.dtype == torch.float64
    torch.testing.assert_close(float64_values.float(), float32_values, rtol=1e-4, atol=1e-3)


def test_concurrent_threads_match_sequential_calls(model):
    batch_sizes = range(100, 1700, 100)
    expected = [run_forward_backward(model, model, size) for size in batch_sizes]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda size: run_forward_backward(model, model, size), batch_sizes))
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_forked_workers_solve_after_the_parent_has_used_threads(set_thread_count):
    set_thread_count(2)
    flow, x = make_flow(method="direct").requires_grad_(False), torch.randn(500)
    expected = flow(x)[0]
    loader = torch.utils.data.DataLoader(
        [0, 1],
        collate_fn=lambda _: flow(x)[0],
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert [torch.equal(z, expected) for z in loader] == [True, True]
    # Unlike a DataLoader worker, this process inherits the thread count of 2.
    child = multiprocessing.get_context("fork").Process(target=flow, args=(x,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_import_and_load_change_no_global_state_and_import_no_heavy_modules():
    code = """
import os, random, sys, warnings, numpy, torch
def get_global_state():
    return (dict(os.environ), list(warnings.filters), random.getstate(),
            numpy.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype(),
            torch.is_grad_enabled(), numpy.geterr(), (torch.tensor(1e-40) * 2).item())
initial_state = get_global_state()
import ppfkit
ppfkit.CNF, ppfkit.FlowHead, ppfkit.PPFD, ppfkit.fit
assert get_global_state() == initial_state
ppfkit.load(sys.argv[1])
assert get_global_state() == initial_state
ppfkit.CNF()(torch.zeros(3))
assert not {"numba", "triton", "polars", "matplotlib", "torch._dynamo"} & set(sys.modules)
"""
    model_directory = Path(__file__).parents[1] / "compatibility/format_1/small_model"
    subprocess.run([sys.executable, "-c", code, model_directory], check=True)
