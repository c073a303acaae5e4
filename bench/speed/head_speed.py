"""Time the fused head against closed-form baselines, and the flow on repeated contexts."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ppfkit
from bench.common import CACHE_DIRECTORY, cli
from bench.common.fields import Case, build_task
from bench.common.processes import run_in_subprocess
from bench.common.reporting import format_number, format_speedup, format_table, publish_page
from bench.common.solver_comparison import compute_errors, is_within_bounds
from bench.common.timing import measure_timings
from bench.solvers import TOLERANCES, Workload
from bench.solvers.torch_solvers import build_flow, make_workload
from ppfkit.flow.backends import cpp

FEATURE_COUNT = 32  # the input width of the head in `ppf`
GAP_COUNTS = 3840, 61_440
_LOG_PROB = "`log_prob` with gradient"
_ROUND_SECONDS = 0.5  # A training loop repeats one call, so a round must hold many calls.
Row = list[str]
_MEMORY_SCRIPT = """
import torch
from bench.common.processes import get_peak_memory_mb
from bench.speed.head_speed import build_head_workloads, load_trained_head, sample_inputs
head, (history, gaps) = load_trained_head(), sample_inputs(2_000_000)
warmup_inputs = history[:9000].detach().requires_grad_(), gaps[:9000]
for workload in build_head_workloads(head, *warmup_inputs).values():
    workload()
initial_peak = get_peak_memory_mb()
build_head_workloads(head, history, gaps)[{label!r}]()
print((get_peak_memory_mb() - initial_peak) / ((2 * history.nbytes + 2 * gaps.nbytes) / 1e6))
"""


def sample_inputs(count: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Sample histories and gaps.

    A third of the gaps are timeouts near 2. The others are exponential, with a mean that depends
    on the history.
    """
    generator = torch.Generator().manual_seed(count)
    history = torch.randn(count, FEATURE_COUNT, generator=generator, dtype=dtype)
    gaps = torch.empty(count, dtype=dtype).exponential_(generator=generator) * history[:, 0].exp()
    is_timeout = torch.rand(count, generator=generator) < 1 / 3
    gaps = gaps.where(~is_timeout, 2 + 0.1 * torch.rand(count, generator=generator)) + 1e-9
    return history.requires_grad_(), gaps


@functools.cache
def load_trained_head() -> ppfkit.FlowHead:
    """Load the head from the cache directory, training it on first use."""
    torch.manual_seed(0)
    head, path = ppfkit.FlowHead(FEATURE_COUNT, 8), CACHE_DIRECTORY / "head.pt"
    if not path.exists():
        history, gaps = sample_inputs(20_000)
        optimizer = torch.optim.Adam(head.parameters(), 5e-3)
        head.calibrate(gaps)
        for indices in torch.randint(len(gaps), (1000, 2000)):
            optimizer.zero_grad()
            (-head(history.detach()[indices]).log_prob(gaps[indices]).mean()).backward()
            optimizer.step()
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        torch.save(head.state_dict(), path)
    head.load_state_dict(torch.load(path))
    return head


class LogNormalMixture(nn.Module):
    """A baseline head in plain PyTorch. It returns the log density of each gap."""

    def __init__(self, component_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(FEATURE_COUNT, 3 * component_count)

    def forward(self, history: Tensor, gaps: Tensor) -> Tensor:
        loc, log_scale, logits = self.linear(history).chunk(3, -1)
        log_gaps = gaps.log()
        terms = (
            logits.log_softmax(-1)
            - log_scale
            - 0.5 * ((log_gaps[:, None] - loc) / log_scale.exp()) ** 2
        )
        return terms.logsumexp(-1) - log_gaps - 0.5 * math.log(2 * math.pi)


def add_backward(forward: Callable[[], Tensor], module: nn.Module, history: Tensor) -> Workload:
    """Differentiate the sum of `forward()` in `history` and the parameters of `module`."""
    leaves = [history, *module.parameters()]
    return lambda: torch.autograd.grad(forward().sum(), leaves)


def build_head_workloads(
    head: ppfkit.FlowHead, history: Tensor, gaps: Tensor
) -> dict[str, Callable[[], Any]]:
    forwards: dict[str, Callable[[], Tensor]] = {
        _LOG_PROB: lambda: head(history).log_prob(gaps),
        "`log_cell_density` with gradient": lambda: head(history).log_cell_density(gaps, 0.01),
        "Survival with gradient": lambda: head(history).log_survival_function(gaps),
    }
    return {label: add_backward(forward, head, history) for label, forward in forwards.items()} | {
        "Median": lambda: head(history).icdf(0.5),
        "`sample(after=)`": lambda: head(history).sample(after=gaps),
    }


def measure_baselines() -> Iterator[Row]:
    import zuko

    small_mixture, large_mixture = LogNormalMixture(8), LogNormalMixture(64)
    splines = zuko.flows.NSF(1, FEATURE_COUNT)

    def compute_spline_log_prob(history: Tensor, gaps: Tensor) -> Tensor:
        return splines(history).log_prob(gaps.log()[:, None]) - gaps.log()

    baselines: dict[str, tuple[Any, nn.Module]] = {  # the log density, and its parameters' module
        "8 log-normals": (small_mixture, small_mixture),
        "8 log-normals, compiled": (torch.compile(small_mixture, dynamic=False), small_mixture),
        "64 log-normals": (large_mixture, large_mixture),
        "zuko's spline flow": (compute_spline_log_prob, splines),
    }
    targets_by_size = ("1x", "", "5x", "5x"), ("2x", "1x", "10x", "10x")
    for gap_count, targets in zip(GAP_COUNTS, targets_by_size, strict=True):
        history, gaps = sample_inputs(gap_count)
        workloads = {"ppfkit": build_head_workloads(load_trained_head(), history, gaps)[_LOG_PROB]}
        for name, (log_prob, module) in baselines.items():
            forward = functools.partial(log_prob, history, gaps)
            workloads[name] = add_backward(forward, module, history)
        timings = measure_timings(workloads, round_seconds=_ROUND_SECONDS)
        for name, target in zip(baselines, targets, strict=True):
            speedup = format_speedup(timings[name].median / timings["ppfkit"].median)
            times = str(timings["ppfkit"]), str(timings[name])
            yield [name, f"{gap_count:,}", *times, speedup, target]


def _measure_relative_times(label: str, head: ppfkit.FlowHead, gap_count: int) -> Row:
    """Return the time of `log_prob`, and each other call's time as a multiple of it."""
    workloads = build_head_workloads(head, *sample_inputs(gap_count, head.scale.dtype))
    log_prob, *timings = measure_timings(workloads, 3 if gap_count > 1e5 else 7).values()
    ratios = (f"{timing.median / log_prob.median:.2f}" for timing in timings)
    return [label, f"{gap_count:,}", str(log_prob), *ratios]


def measure_head_variants(quick: bool) -> Iterator[Row]:
    head = load_trained_head()
    for gap_count in GAP_COUNTS if quick else (1, 100, *GAP_COUNTS, 2_000_000):
        yield _measure_relative_times("8 components", head, gap_count)
    if quick:
        return
    for component_count in 1, 3, 63, 64:
        variant = ppfkit.FlowHead(FEATURE_COUNT, component_count)
        variant.link, variant.flow = head.link, head.flow
        label = f"{component_count} component{'s' * (component_count > 1)}"
        yield _measure_relative_times(label, variant, GAP_COUNTS[1])
    yield _measure_relative_times("8, in float64", copy.deepcopy(head).double(), GAP_COUNTS[1])
    default_instruction_set = cpp.instruction_set
    for instruction_set in cpp.INSTRUCTION_SETS[1:]:
        cpp.instruction_set = instruction_set
        yield _measure_relative_times(f"8, {instruction_set} instruction set", head, GAP_COUNTS[1])
    cpp.instruction_set = default_instruction_set


def _build_repeated_context_workload(
    context_count: int,
    point_count: int,
    with_gradient: bool,
    method: str,
    tolerance: float,
    dtype: torch.dtype = torch.float32,
) -> Workload:
    """With gradient, select contexts by `index=`. Without, run the inverse and broadcast them."""
    task = build_task(Case("trained", context_count, with_context=True))
    flow = build_flow(task, method=method, rtol=tolerance, atol=tolerance).to(dtype)
    rng, shape = np.random.default_rng(0), (point_count // context_count, context_count)
    context = torch.from_numpy(np.asarray(task.context)).to(dtype).requires_grad_()
    x = torch.from_numpy(rng.standard_normal(shape, np.float32)).to(dtype)
    solve: Callable[[], Any] = functools.partial(flow.inverse, x, context)
    if with_gradient:
        index = torch.from_numpy(rng.integers(context_count, size=shape))
        solve = functools.partial(flow, 1.5 * x, context, index=index)
    return make_workload(solve, [*flow.parameters(), context], with_gradient)


def measure_repeated_contexts() -> Iterator[Row]:
    cases = {  # (context count, point count, with gradient), and the target speedup
        "16 contexts over 61,440 points, by `index=`, with gradient": ((16, 61_440, True), "30x"),
        "1,500 samples for each of 200 contexts, by broadcasting": ((200, 300_000, False), "20x"),
    }
    for label, (case, target) in cases.items():
        outputs = _build_repeated_context_workload(*case, "direct", 1e-7, torch.float64)()
        reference = [tensor.detach().numpy() for tensor in outputs]

        def is_accurate(workload: Workload, reference: list[np.ndarray] = reference) -> bool:
            return is_within_bounds(*compute_errors(workload(), reference, with_context=True))

        workloads = {}
        for method in "auto", "direct":
            build_workload = functools.partial(_build_repeated_context_workload, *case, method)
            workloads[method] = next(filter(is_accurate, map(build_workload, TOLERANCES)))
            workloads[f"default {method}"] = build_workload(1e-5)
        auto, default_auto, direct, default_direct = measure_timings(workloads, 3).values()
        yield [
            label,
            str(auto),
            str(direct),
            format_speedup(direct.median / auto.median),
            target,
            f"{format_number(default_direct.median / default_auto.median)}x",
        ]


def main(quick: bool) -> None:
    cli.require_packages("zuko")
    labels = list(build_head_workloads(load_trained_head(), *sample_inputs(1)))
    speedup_header = "Speedup", "Target"
    sections = [
        f"The default head of 8 components on a history of {FEATURE_COUNT} features, trained on "
        "skewed gaps with timeouts. Every time includes the linear layer, and gradients are taken "
        "in the history and all weights. Each time is a median, ± half the range of the rounds.",
        "## `log_prob` with gradient, against the baselines",
        format_table(
            ["Baseline", "Gaps", "ppfkit", "Baseline's time", *speedup_header], measure_baselines()
        ),
        "## The other calls, relative to `log_prob` with gradient. The target is at most 1.5.",
        format_table(["Head", "Gaps", *labels], measure_head_variants(quick)),
        "## Repeated contexts, against the direct method at equal achieved error",
        format_table(
            ["Workload", "`auto`", "`direct`", *speedup_header, "Speedup at the default tolerance"],
            measure_repeated_contexts(),
        ),
    ]
    if not quick:
        ratios = [run_in_subprocess(_MEMORY_SCRIPT.format(label=label)) for label in labels]
        sections += [
            "## Peak extra memory on two million gaps. The target is at most 3.",
            "Relative to the size of the history, its gradient, the gaps and the outputs.",
            format_table(labels, [[f"{ratio:.2f}" for ratio in ratios]]),
        ]
    publish_page("head_speed", "The head's speed", sections, ["zuko"], quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)
