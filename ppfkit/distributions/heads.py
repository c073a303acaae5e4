"""Modules that map an embedding of the history to the distribution of the next gap."""

import math
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from ppfkit.flow.cnf import CNF
from ppfkit.utils.constructor_config import Configurable
from ppfkit.utils.devices import has_float64

from .calibration.cure_fraction import fit_cure_fraction
from .calibration.observations import Observations, build_observations
from .calibration.periodic_rate import (
    attach_periodic_rate,
    initialize_clock,
    select_clock_and_hazard,
)
from .calibration.piecewise_hazard import fit_hazard
from .clock import Clock
from .cure import CureLayer, CureModelDistribution
from .gap.continuous import GapDistribution, Value, as_device_tensor
from .gap.discretized import DiscretizedGapDistribution
from .latent.families import LogExponential, Normal
from .latent.mixture import BaseDistribution
from .link import PIECE_COUNT, HazardLink
from .transforms import ComposeTransform, FlowTransform, LogTransform, Transform

# The flow's default hidden widths for each link. A fine link leaves little for the flow to model.
_FLOW_WIDTHS = {"hazard": (16, 16, 16), "smooth": (64, 64, 64), "log": (64, 64, 64)}
# In the far tail, a component of scale s has the link's hazard over s^2, so s is kept below 2.
_MAX_LOG_SCALE = math.log(2)
_MIN_LOG_GAP_STD = 1e-6  # Below this, the gaps are equal up to rounding errors.
_MARK_CONTEXT_WIDTH = 16
# The initial base distribution under a hazard link: the scale of the weights relative to the
# default of nn.Linear, and the largest component location.
_HAZARD_INITIAL_WEIGHT_SCALE, _HAZARD_MAX_INITIAL_LOC = 0.3, 0.8
# Under link="log": the largest component location, and the log scale of each component.
_LOG_MAX_INITIAL_LOC, _LOG_INITIAL_LOG_SCALE = 1.5, -0.7


def _validate_flow_arguments(
    features: int, conditional: bool, marks: int, flow: Any, options: dict[str, Any]
) -> None:
    """Raise an error for an invalid combination of `FlowHead`'s flow arguments."""
    if marks and (marks < 0 or conditional or flow is not True):
        flow_text = type(flow).__name__ if isinstance(flow, nn.Module) else repr(flow)
        raise ValueError(
            "marks must be >= 0, and marks > 0 requires flow=True and conditional=False; "
            f"got marks={marks}, conditional={conditional}, flow={flow_text}"
        )
    if "context" in options:
        raise ValueError(
            "`context` is not a FlowHead option: pass conditional=True to use the history as the "
            "flow's context"
        )
    if isinstance(flow, CNF):
        if options:
            raise ValueError(
                f"the options {[*options]} have no effect, because `flow` is an already "
                "constructed CNF"
            )
        if flow.context != features and (flow.context or conditional):
            raise ValueError(
                f"a flow conditioned on the history requires context={features}, "
                f"got context={flow.context}"
            )
    elif isinstance(flow, nn.Module):
        raise TypeError(
            f"flow must be True, False or a CNF, got {type(flow).__name__}. For a custom vector "
            "field, pass field=."
        )
    elif not flow and (options or conditional):
        raise ValueError(
            f"the options {[*options] or ['conditional']} have no effect with flow=False"
        )


def _count_base_parameters(component_count: int) -> int:
    return 3 * component_count if component_count > 1 else 2


def _validate_batch_shape(values: Tensor, name: str, batch_shape: torch.Size) -> Tensor:
    """Return `values`, or raise an error if they do not broadcast to `batch_shape`."""
    sizes = zip(reversed(values.shape), reversed(batch_shape), strict=False)
    if values.dim() > len(batch_shape) or any(size not in (1, target) for size, target in sizes):
        raise ValueError(
            f"`{name}` must broadcast to the batch shape {tuple(batch_shape)}, "
            f"got shape {tuple(values.shape)}"
        )
    return values


class GapHead(Configurable):
    """The base class of the heads.

    Attributes:
        linear: The layer from the history to the parameters of the base distribution.
        shift: The mean of the log gaps that the head was calibrated on.
        scale: Their standard deviation.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, features: int, output_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, output_count)
        self.register_buffer("shift", torch.tensor(0.0))
        self.register_buffer("scale", torch.tensor(1.0))

    def calibrate(
        self,
        gaps: Any,
        resolution: float | None = None,
        *,
        waits: Any = (),
        groups: Any = None,
        at: Any = None,
        waits_at: Any = (),
    ) -> None:
        """Initialize the head from the training gaps, in place. Call it once before training.

        This is data-dependent initialization, not probability calibration. It fits the mean and
        standard deviation of the log gaps. If the head has them, it also fits the link's
        piecewise-exponential marginal distribution, the clock's periodic rate and the initial cure
        fraction. No parameter changes shape, so an optimizer may be constructed beforehand.

        The arrays may be tensors, NumPy arrays, lists or data frame columns, and are flattened.
        All times have one unit, which becomes the unit of the head's distributions.

        Args:
            gaps: All the training inter-event times, without padding. A zero gap (a tie) counts
                as a quarter of the resolution or, without one, of the smallest positive gap.
            resolution: The step to which the gaps are rounded. None detects it, and 0 treats the
                gaps as continuous. With a step, the density is uniform within each cell (rounding
                interval), except under `link="log"`.
            waits: The right-censored durations, each from a sequence's last event to the end of
                its observation window. They add exposure but no events to the fit. Only with them
                can the link's tail be heavier than exponential.
            groups: A label for each gap. Gaps with the same label, such as those of a sequence
                and its duplicates, share a fold in the cross-validation of the link's resolution.
            at: The time at which each gap began, in float64. If the head has a `period`, this
                fits the clock, and the link in its operational time. Without `at`, training alone
                learns the clock, and the link is smooth.
            waits_at: The time at which each of `waits` began. It is required with `at`.

        Raises:
            ValueError: If a duration is negative, NaN or over 1e30, no gap is positive,
                `resolution` is negative or not finite, a start time is not finite, or the length
                of `groups`, `at` or `waits_at` does not match.

        Examples:
            Two events in a total exposure of 8 give an exponential distribution with mean 4.

            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0], waits=[5.0])
            >>> round(head(torch.zeros(4)).mean.item(), 1)
            4.0
        """
        self.fit_observations(build_observations(gaps, resolution, waits, groups, at, waits_at))

    def fit_observations(self, observations: Observations) -> None:
        """Perform `calibrate` on data that are already validated."""
        log_gaps = np.log(observations.gaps)
        self.shift.fill_(log_gaps.mean())
        self.scale.fill_(log_gaps.std() if log_gaps.std() > _MIN_LOG_GAP_STD else 1)

    def forward(self, history: Tensor, at: Value | None = None) -> GapDistribution:
        """Return the distribution of the next gap. See `FlowHead.forward` for the arguments."""
        if history.shape[-1:] != (self.linear.in_features,):
            raise ValueError(
                f"history must have shape [..., {self.linear.in_features}], "
                f"got {tuple(history.shape)}"
            )
        # Autocast ends here, because tail probabilities need more than 16 bits.
        return self.build_distribution(self.linear(history).to(self.scale.dtype), history, at)

    def build_distribution(
        self, outputs: Tensor, history: Tensor, at: Value | None
    ) -> GapDistribution:
        """Build the distribution from the `outputs` [*batch, width] of the linear layer."""
        raise NotImplementedError


class FlowHead(GapHead):
    """A conditional density of the gap: the time from the last event to the next one.

    It maps an embedding of the event history to a `GapDistribution`. Three increasing transforms
    take the gap t to a latent z, which follows a normal mixture that a linear layer computes from
    the history:

        z = flow(link(clock(t))),    density(t) = mixture(z | history) dz/dt

    - The clock is an optional periodic time warp. It maps t to operational time, the integral of
      a rate that repeats each `period`, from the time `at` of the last event to `at + t`.
    - The link is a fixed Gaussianizing transform, ndtri(1 - exp(-H(t))). H is the marginal
      cumulative hazard of a piecewise-exponential fit to the training gaps, with a generalized
      Pareto tail beyond the largest one.
    - The flow is a one-dimensional continuous normalizing flow. The default one starts as the
      identity, and a `CNF` or `field` that is passed in keeps its weights.

    Call `calibrate` once on the training gaps, then maximize the log-likelihood. The distribution
    has a method for each type of observation:

    - An exact gap: `log_prob`.
    - A right-censored duration, such as the time from the last event to the end of the observation
      window: `log_survival_function`. `calibrate` takes these durations as `waits`.
    - A rounded gap, which is interval-censored to its cell (rounding interval): `log_cell_density`.

    To forecast when some time has already elapsed without an event (left truncation), pass that
    time as `after` to `sample` or `icdf`.

    Args:
        features: The width of the history embedding.
        components: The number of normal components in the mixture.
        link: "hazard" fits H as finely as cross-validation supports, "smooth" fits only its broad
            shape, and "log" replaces the link by the standardized logarithm. The default is
            "hazard", or "log" if `flow` is False.
        never: Whether to add a cure fraction, the history-dependent probability p that no further
            event occurs. The survival function becomes p + (1 - p) S(t), a mixture cure model,
            and p is learned from right-censored durations.
        period: The length of a cycle, such as a week, in the unit of the gaps. It adds the clock,
            and each call then requires `at`.
        conditional: Whether the flow also takes the history as its context. Each gap then needs a
            separate ODE solve.
        marks: If positive, the number of marks (event types). The flow then has a learned context
            for each mark, and each call requires `mark`.
        flow: True builds a `CNF`, and an existing `CNF` is used as it is. False omits the flow,
            which leaves a log-normal mixture unless `link` is set.
        **flow_options: Keyword arguments of `CNF`, such as `hidden` or `field`, except `context`.
            `hidden` defaults to (16, 16, 16) with `link="hazard"`, and otherwise to (64, 64, 64).

    Raises:
        ValueError: If `features`, `components` or `period` is not positive, `link` is unknown, or
            `conditional`, `marks`, `flow` and `flow_options` conflict.
        TypeError: If `flow` is a module other than a `CNF`.

    Examples:
        The loss of three observed gaps and one right-censored duration:

        >>> import ppfkit, torch
        >>> gaps, censored = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([6.0])
        >>> head = ppfkit.FlowHead(features=8)
        >>> head.calibrate(gaps, waits=censored)
        >>> gap = head(torch.zeros(4, 8))  # In practice, an encoder computes the histories.
        >>> loss = -gap[:3].log_prob(gaps).sum() - gap[3:].log_survival_function(censored).sum()
        >>> loss.backward()
        >>> round(loss.item(), 2)  # The initial fit is exponential with mean 4: 3 log(4) + 3.
        7.16
    """

    def __init__(
        self,
        features: int,
        components: int = 1,
        *,
        link: str | None = None,
        never: bool = False,
        period: float | None = None,
        conditional: bool = False,
        marks: int = 0,
        flow: bool | CNF = True,
        **flow_options: Any,
    ) -> None:
        if features < 1 or components < 1:
            raise ValueError(
                f"features and components must be positive, got {features=}, {components=}"
            )
        _validate_flow_arguments(features, conditional, marks, flow, flow_options)
        link = link or ("hazard" if flow else "log")
        if link not in _FLOW_WIDTHS:
            raise ValueError(f"link must be one of {tuple(_FLOW_WIDTHS)}, got {link!r}")
        super().__init__(features, _count_base_parameters(components))
        self.components, self.use_fine_link = components, link != "smooth"
        self.link = None if link == "log" else HazardLink()
        self.flow = flow if isinstance(flow, CNF) else None
        if flow and self.flow is None:
            if flow_options.get("field") is None:
                flow_options.setdefault("hidden", _FLOW_WIDTHS[link])
            context_width = _MARK_CONTEXT_WIDTH if marks else features * conditional
            self.flow = CNF(context=context_width, **flow_options)
            for parameter in self.flow.layers[-1:].parameters():  # Start from the identity.
                nn.init.zeros_(parameter)
        with torch.no_grad():
            self._initialize_base()
        self.mark_contexts = (
            nn.Parameter(torch.randn(marks, _MARK_CONTEXT_WIDTH)) if marks else None
        )
        self.never = CureLayer(features) if never else None
        self.clock = None if period is None else Clock(period)

    def _initialize_base(self) -> None:
        """Spread the component locations, because training cannot separate equal components."""
        count, bias = self.components, self.linear.bias
        offsets = torch.linspace(-1, 1, count) * (count > 1)
        if self.link is not None:  # Start near the standard normal, which gives the marginal fit.
            self.linear.weight *= _HAZARD_INITIAL_WEIGHT_SCALE
            bias.zero_()
            bias[:count] = _HAZARD_MAX_INITIAL_LOC * offsets
            bias[count : 2 * count] = 0.5 * torch.log1p(-bias[:count].square().mean())
        elif count > 1:
            bias[:count] = _LOG_MAX_INITIAL_LOC * offsets
            bias[count : 2 * count] = _LOG_INITIAL_LOG_SCALE

    @override
    def fit_observations(self, observations: Observations) -> None:
        super().fit_observations(observations)
        period = None if self.clock is None else self.clock.period
        if self.never is not None:
            cure_fraction, observations = fit_cure_fraction(observations, period)
            if cure_fraction:
                self.never.initialize_bias(cure_fraction)
        if self.clock is not None:
            observations = attach_periodic_rate(observations, period)
            initialize_clock(self.clock, observations)
        if self.link is None:
            return
        # If training has yet to learn the clock, it would misalign the features of a fine link.
        is_clock_pending = self.clock is not None and observations.start_times is None
        use_fine_link = self.use_fine_link and not is_clock_pending
        hazard = fit_hazard(observations, PIECE_COUNT, use_fine_link)
        if self.clock is not None and self.clock.fitted.any():
            hazard = select_clock_and_hazard(observations, self.clock, hazard, use_fine_link)
        self.link.set_hazard(*hazard)
        self.link.grid = observations.grid

    def zero_history_weights(self) -> None:
        """Zero the linear layer and the flow's last layer, which leaves the link's marginal fit."""
        for layer in self.linear, *([] if self.flow is None else self.flow.layers[-1:]):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def reset_history_weights(self) -> None:
        """Reinitialize a zeroed linear layer, whose equal components training cannot separate."""
        if not any(parameter.any() for parameter in self.linear.parameters()):
            self.linear.reset_parameters()
            with torch.no_grad():
                self._initialize_base()

    def _build_clock_transform(
        self, clock: Clock, at: Value | None, batch_shape: torch.Size
    ) -> Transform:
        """Validate `at`, and return the time warp that starts there."""
        if at is None:
            raise ValueError(
                "`at`, the time of each last event, is required because this FlowHead has "
                f"period={clock.period}"
            )
        at = as_device_tensor(at, torch.float64, self.scale.device)
        return clock(_validate_batch_shape(at, "at", batch_shape))

    def forward(
        self, history: Tensor, at: Value | None = None, mark: Tensor | int | None = None
    ) -> GapDistribution:
        """Return the distribution of the next gap after each history.

        Args:
            history: The embeddings of the events so far, of shape [*batch, features].
            at: The time of each last event, broadcastable to [*batch], in the unit of the gaps and
                with the same origin as in `calibrate`. Use float64 for large times. It is required
                if the head has a `period`, and ignored otherwise.
            mark: The index of each next event's mark, in [0, marks), broadcastable to [*batch].
                Pass it if and only if the head has `marks`.

        Returns:
            A `GapDistribution` of batch shape [*batch], conditional on `mark` if that is passed.

        Raises:
            ValueError: If an argument has the wrong shape, a required `at` or `mark` is missing,
                or `mark` is passed to a head without `marks`.
            TypeError: If the head has a hazard link or a clock, and the device lacks float64.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=8, period=24.0)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with median 2 log(2)
            >>> gap = head(torch.zeros(2, 8), at=torch.tensor([9.0, 17.5]))
            >>> [round(median, 2) for median in gap.icdf(0.5).tolist()]  # The clock is untrained.
            [1.39, 1.39]
        """
        if self.mark_contexts is None and mark is not None:
            raise ValueError("`mark` was passed, but this FlowHead has marks=0")
        if self.mark_contexts is not None and mark is None:
            raise ValueError(
                f"`mark` is required because this FlowHead has marks={len(self.mark_contexts)}"
            )
        distribution = super().forward(history, at)
        if mark is None or self.flow is None:
            return distribution
        marks = as_device_tensor(mark, None, self.scale.device)
        marks = _validate_batch_shape(marks, "mark", distribution.batch_shape)
        mark_flow = FlowTransform(self.flow, self.mark_contexts, marks[..., None])
        transform = ComposeTransform((*distribution.transform.parts[:-1], mark_flow))
        return distribution.rebuild(distribution.base, transform)

    @override
    def build_distribution(
        self, outputs: Tensor, history: Tensor, at: Value | None
    ) -> GapDistribution:
        if outputs.shape[-1] != (output_count := _count_base_parameters(self.components)):
            raise ValueError(
                f"components={self.components} requires {output_count} outputs from the head's "
                f"linear layer, got {outputs.shape[-1]}"
            )
        if not has_float64(outputs.device) and (self.link or self.clock):
            raise TypeError(
                f"the link and the clock require float64, which {outputs.device.type} does not "
                'support. Keep the head on the CPU and pass history.cpu(), or use link="log" '
                "without a period."
            )
        link = LogTransform(self.shift, self.scale) if self.link is None else self.link()
        transforms: list[Transform] = [link]
        if self.clock is not None:
            transforms.insert(0, self._build_clock_transform(self.clock, at, outputs.shape[:-1]))
        if self.flow is not None:
            context = history.to(outputs.dtype) if self.flow.context else None
            transforms.append(FlowTransform(self.flow, context))
        base = BaseDistribution(Normal, outputs, 0.0 if self.link is None else _MAX_LOG_SCALE)
        transform = ComposeTransform(tuple(transforms))
        distribution = GapDistribution(base, transform)
        if self.link is not None and self.link.grid.step:
            distribution = DiscretizedGapDistribution(base, transform, self.link.grid)
        if self.never is None:
            return distribution
        return CureModelDistribution(distribution, self.never(history).to(outputs.dtype))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Adopt the link and default flow widths of `state`, since its weights depend on them."""
        if prefix + "shift" in state:
            if prefix + "link.knots" not in state:
                self.link = None
            elif self.link is None:
                self.link = HazardLink().to(self.scale)
        if self.flow is not None:
            widths, defaults = self.flow.hidden, _FLOW_WIDTHS.values()
            keys = (f"{prefix}flow.layers.{i}.bias" for i in range(len(widths)))
            saved_widths = tuple(len(state.get(key, ())) for key in keys)
            if saved_widths != widths and saved_widths in defaults and widths in defaults:
                self.flow.resize_(saved_widths)
        super()._load_from_state_dict(state, prefix, *args)


class ExponentialHead(GapHead):
    """An exponential gap: a constant intensity until the next event, as in APP-LSTM and APP-VAE."""

    def __init__(self, features: int) -> None:
        super().__init__(features, 1)

    @override
    def build_distribution(
        self, outputs: Tensor, history: Tensor, at: Value | None
    ) -> GapDistribution:
        # Starting from the mean of a log-normal fit, no observed gap has an extreme likelihood.
        log_mean = self.shift + (0.5 * self.scale**2).minimum(2 * self.scale)
        base = BaseDistribution(LogExponential, nn.functional.pad(outputs, (0, 1)))
        transform = LogTransform(log_mean, torch.ones_like(log_mean))
        return GapDistribution(base, ComposeTransform((transform,)))
