"""Models in which the encoder's state determines the next event's distribution directly."""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from ppfkit.data.events import Events
from ppfkit.data.units import format_duration
from ppfkit.distributions.calibration.cure_fraction import fit_cure_fraction
from ppfkit.distributions.calibration.periodic_rate import attach_periodic_rate
from ppfkit.distributions.clock import Clock
from ppfkit.distributions.cure import add_cure_fraction
from ppfkit.distributions.gap.branch_mixture import sample_categorical
from ppfkit.distributions.gap.continuous import GapDistribution, compute_gap_log_likelihood
from ppfkit.distributions.gap.discretized import remove_grid
from ppfkit.distributions.heads import ExponentialHead, FlowHead

from .base import Model
from .encoders import EncoderChoice
from .inputs.batching import Batch, SequenceChunks
from .inputs.features import (
    PERIODIC_FEATURE_COUNT,
    compute_periodic_features,
    count_event_features,
    select_period,
)
from .inputs.local_time import LocalTime
from .inputs.preprocessing import extract_observations
from .inputs.summaries import SummaryLayer, compute_log_rates
from .layers import Dropout
from .likelihood import (
    add_mark_log_likelihoods,
    apply_cure_fraction,
    compute_cure_logits,
    compute_fused_log_likelihoods,
    compute_mark_log_probs,
)
from .next_event import (
    PRIOR_SAMPLE_COUNT,
    NextEventDistribution,
    make_uniform_log_weights,
    sample_scaled_hazard,
)

_NEXT_MARK_INIT_STD = 0.3  # Small enough that the next activation starts nearly linear.


class Recurrent(Model):
    """The base class of the models without a latent variable, whose likelihood is exact."""

    def __init__(
        self,
        marks: int | Sequence[str],
        hidden: int,
        encoder: EncoderChoice = "lstm",
        **settings: Any,
    ) -> None:
        super().__init__(marks, hidden, encoder, **settings)
        self.mark_layer = nn.Linear(self.hidden, self.n_marks) if self.n_marks else None

    def gap_given(self, states: Tensor, marks: Tensor) -> GapDistribution:
        """Return the distribution of the next gap, given the state and the next event's mark.

        Override it to change what the head receives. The result is conditional on there being a
        next event, since the model applies any cure fraction afterwards. It may depend on `marks`
        only in a `PPF`.

        Args:
            states: [..., state], rows of the result of `states` or `final_states`.
            marks: The next mark's indices, which broadcast with `states.shape[:-1]`.

        Returns:
            The head's distribution of the gap, in the model's time unit.

        Examples:
            >>> import ppfkit, torch
            >>> model = ppfkit.PPF(["buy", "view"], hidden=8).eval()
            >>> states = model.final_states(ppfkit.read_events([[1.0]], marks=[["view"]]))
            >>> medians = model.gap_given(states, torch.tensor([0, 1])).icdf(0.5)
            >>> medians.shape, bool(medians[0] != medians[1])
            (torch.Size([2]), True)
        """
        return self.head(states)

    @override
    def _get_mark_modules(self) -> list[Any]:
        return [*super()._get_mark_modules(), self.mark_layer]

    def _compute_mark_log_probs(self, states: Tensor) -> Tensor:
        return compute_mark_log_probs(self.mark_layer, states[..., : self.hidden])

    def _predict_gap_given_marks(self, states: Tensor, marks: Tensor) -> GapDistribution:
        """Return `gap_given` with the cure fraction applied."""
        uncured = self.gap_given(states, marks)
        return add_cure_fraction(uncured, compute_cure_logits(self.never, states))

    @override
    def predict(self, states: Tensor, samples: int = PRIOR_SAMPLE_COUNT) -> NextEventDistribution:
        branch_states = states[:, None]
        mark_log_probs = compute_mark_log_probs(self.mark_layer, branch_states)
        branches = self.gap_given(branch_states, branch_states.new_zeros(1, dtype=torch.long))
        return NextEventDistribution(
            make_uniform_log_weights(branch_states),
            branches,
            mark_log_probs,
            compute_cure_logits(self.never, states),
        )

    @override
    def predict_given_marks(self, states: Tensor, marks: Tensor) -> tuple[GapDistribution, Tensor]:
        distribution = self._predict_gap_given_marks(states, marks)
        return distribution, self._compute_mark_log_probs(states).exp()

    @override
    def compute_event_log_likelihoods(self, batch: Batch, states: Tensor, samples: int) -> Tensor:
        states, marks = states.index_select(0, batch.event_steps), batch.gather_events(batch.marks)
        gap_terms = compute_gap_log_likelihood(
            self.gap_given(states, marks), batch.gather_events(batch.gaps), self.resolution
        )
        return add_mark_log_likelihoods(gap_terms, self.mark_layer, states, self.hidden, marks)


class PPFD(Recurrent):
    """PPF-D, the deterministic Point Process Flow (Mehrasa et al., 2019): "ppf-d" in `fit`.

    Given the encoder's state h, the gap and the mark are independent:

        p(gap, mark | h) = p(gap | h) p(mark | h).

    The mark is categorical. A smooth link and a continuous normalizing flow map the gap to a normal
    variable whose mean and standard deviation depend on h. `Model` gives the full likelihood.

    Args:
        marks: The number of marks, or their names. With 0, the model ignores the data's marks.
        hidden: The width of the encoder's output. An `Encoder` instance keeps its width instead.
        encoder: "lstm", "gru", "transformer", or an `Encoder` subclass or instance.

    Raises:
        ValueError: If `encoder` is none of those.

    Examples:
        >>> import ppfkit, torch
        >>> model = ppfkit.PPFD(marks=2, hidden=8)
        >>> states = torch.ones(1, 8)
        >>> first, second = (model.gap_given(states, torch.tensor([mark])) for mark in (0, 1))
        >>> torch.equal(first.cdf(1.0), second.cdf(1.0))  # The gap is independent of the mark.
        True
    """

    name = "ppf-d"

    def __init__(
        self, marks: int | Sequence[str] = 0, hidden: int = 128, encoder: EncoderChoice = "lstm"
    ) -> None:
        super().__init__(marks, hidden, encoder)
        self.head = FlowHead(self.hidden, link="smooth")


class APPLSTM(Recurrent):
    """APP-LSTM, the deterministic baseline of the PPF paper: "app-lstm" in `fit`.

    Given the encoder's state h, the gap is exponential and the mark is categorical:

        p(gap, mark | h) = rate(h) exp(-rate(h) gap) p(mark | h).

    `Model` gives the full likelihood.

    Args:
        marks: The number of marks, or their names. With 0, the model ignores the data's marks.
        hidden: The width of the encoder's output. An `Encoder` instance keeps its width instead.
        encoder: "lstm", "gru", "transformer", or an `Encoder` subclass or instance.

    Raises:
        ValueError: If `encoder` is none of those.

    Examples:
        >>> import ppfkit, torch
        >>> model, events = ppfkit.APPLSTM(hidden=8), ppfkit.read_events([[1.0, 2.5]])
        >>> gap = ppfkit.predict(model, events, future=True, progress=False).gap
        >>> torch.allclose(gap.log_hazard(0.5), gap.log_hazard(3.0), atol=1e-5)  # A constant rate.
        True
    """

    name = "app-lstm"

    def __init__(
        self, marks: int | Sequence[str] = 0, hidden: int = 128, encoder: EncoderChoice = "lstm"
    ) -> None:
        super().__init__(marks, hidden, encoder)
        self.head = ExponentialHead(self.hidden)


class PPF(Recurrent):
    """The default model, "ppf" in `fit`: a flow over a normal mixture, conditioned on the mark.

    Given the encoder's state h, the gap depends on the next mark:

        p(gap, mark | h) = p(mark | h) p(gap | mark, h).

    The mark is categorical. The variable z = flow(link(clock(gap))) is a mixture of normals whose
    parameters depend on h and the mark; see `FlowHead`. The clock is a periodic time warp, which
    `fit` adds only if the training data show a cycle. The encoder then also receives Fourier
    features of each event's time. `Model` gives the full likelihood.

    Once the model is calibrated, h includes history summaries: the sequence's event rate at nine
    time scales, and its age. `fit` also estimates a calendar level, which forecasts follow.

    Args:
        marks: The number of marks, or their names. With 0, the model ignores the data's marks.
        hidden: The width of the encoder's output. An `Encoder` instance keeps its width instead.
            The head takes `hidden // 2` features.
        components: The number of normals in the base distribution.
        flow: Whether the head has a continuous normalizing flow. False with no `link` gives the
            log-normal mixture baseline.
        dropout: The dropout probability of the encoder's output.
        link: "hazard", "smooth" or "log", as in `FlowHead`. By default "hazard", or "log" if
            `flow` is false.
        period: The length of the cycle to test for: a number in the data's time unit, a duration
            such as "1d", or "none". By default datetimes are tested for a week, or for a day if
            they span too few weeks. Numeric times and the log-normal mixture have no default.
        encoder: "lstm", "gru", "transformer", or an `Encoder` subclass or instance.

    Raises:
        ValueError: If `encoder` or `link` is none of those, or `components` is not positive.

    Examples:
        >>> import ppfkit
        >>> times = [[0.5, 1.25 + i / 7, 9.0] for i in range(20)]
        >>> events = ppfkit.read_events(times, marks=[["view", "view", "buy"]] * 20)
        >>> model = ppfkit.PPF(events.mark_names, hidden=8, components=2)
        >>> model = ppfkit.fit(events, model, epochs=1, progress=False)
        >>> predictions = ppfkit.predict(model, events[:1], future=True, progress=False)
        >>> model.mark_names, round(predictions.mark_probabilities.sum().item(), 3)
        (('buy', 'view'), 1.0)
    """

    name = "ppf"

    def __init__(
        self,
        marks: int | Sequence[str] = 0,
        hidden: int = 64,
        components: int = 8,
        flow: bool = True,
        dropout: float = 0.1,
        link: str | None = None,
        period: Any = None,
        encoder: EncoderChoice = "lstm",
    ) -> None:
        settings: dict[str, Any] = {"components": components, "flow": flow, "dropout": dropout}
        if link is not None:
            settings["link"] = link
        if period is not None:
            settings["period"] = format_duration(period)
        super().__init__(marks, hidden, encoder, **settings)
        head_width = self.hidden // 2
        self.dropout = Dropout(dropout)
        self.state_layer = nn.Linear(self.hidden, head_width)
        self.next_mark = nn.Embedding(max(self.n_marks, 1), head_width)
        nn.init.normal_(self.next_mark.weight, std=_NEXT_MARK_INIT_STD)
        self.head = FlowHead(head_width, components, link=link, flow=flow)
        self.local_time: LocalTime | None = None  # Set only with a clock.

    @property
    @override
    def features(self) -> int:
        periodic_feature_count = PERIODIC_FEATURE_COUNT * (self.clock is not None)
        return count_event_features(self.n_marks) + periodic_feature_count

    @override
    def calibrate(self, events: Events) -> None:
        super().calibrate(events)
        self.set_history_summaries(True)
        self.extend_summary_range(events)

    @override
    def _calibrate_head(self, events: Events) -> float:
        period = select_period(events, self.settings.get("period", self._get_default_period()))
        self.local_time = LocalTime.from_events(events) if period else None
        local_events = self.local_time.localize_events(events) if self.local_time else events
        cure_fraction, observations = fit_cure_fraction(extract_observations(local_events), period)
        observations = attach_periodic_rate(observations, period)
        self._set_period(period if observations.is_periodic else None)
        if self.local_time and self.clock is None:  # Without a clock, gaps are elapsed time.
            self.local_time = None
            return super()._calibrate_head(events)
        self.head.fit_observations(observations)
        return cure_fraction

    def _get_default_period(self) -> str | float | None:
        """Return the argument of `select_period` for a model constructed with `period=None`."""
        input_width = getattr(self.encoder_input_projection, "in_features", self.encoder.inputs)
        if self.clock is not None and input_width == count_event_features(self.n_marks):
            # Calibration would have widened the input, so the user built the head with this clock.
            return self.clock.period
        has_link_or_flow = isinstance(self.head, FlowHead) and (self.head.link or self.head.flow)
        return None if has_link_or_flow else "none"

    def _set_period(self, period: float | None) -> None:
        if period is not None or self.clock is not None:
            assert isinstance(self.head, FlowHead)
            self.head.clock = None if period is None else Clock(period).to(self.inverse_time_scales)

    @override
    def _get_mark_modules(self) -> list[Any]:
        return [*super()._get_mark_modules(), self.next_mark]

    def set_history_summaries(self, has_summaries: bool) -> None:
        """Add or remove `summary_layer`. `calibrate` adds it, with weights of zero."""
        if not has_summaries:
            self.summary_layer = None
        elif self.summary_layer is None:
            self.summary_layer = SummaryLayer(self.hidden).to(self.inverse_time_scales)

    @torch.no_grad()
    def extend_summary_range(self, events: Events) -> None:
        """Raise `summary_layer.max_log_rates` to cover the preprocessed `events`."""
        if self.summary_layer is None:
            return
        chunks, maxima = SequenceChunks(events), self.summary_layer.max_log_rates
        for chunk_indices in chunks.group_by_length():
            batch = chunks.build_batch(chunk_indices, self.device)
            counts, exposures = self.compute_decayed_counts(batch), pad(batch.elapsed, (1, 0))
            log_rates = compute_log_rates(counts, exposures, self.inverse_time_scales)
            steps = torch.cat([batch.event_steps, batch.final_steps])
            maxima.clamp_(min=log_rates.flatten(0, 1)[steps].amax(0))

    @override
    def _match_optional_modules(self, state: dict[str, Tensor], prefix: str) -> None:
        has_clock = prefix + "head.clock.terms" in state
        if has_clock != (self.clock is not None):
            self._set_period(1.0 if has_clock else None)  # The clock's state has the true period.
        self.local_time = LocalTime() if prefix + "local_time._extra_state" in state else None
        super()._match_optional_modules(state, prefix)
        self.set_history_summaries(prefix + "summary_layer.weight" in state)

    @override
    def embed(self, gaps: Tensor, elapsed: Tensor, marks: Tensor, began: Tensor) -> Tensor:
        features = super().embed(gaps, elapsed, marks, began)
        if self.clock is None:
            return features
        times = self.local_time(began + elapsed) if self.local_time else began + elapsed
        return torch.cat([features, compute_periodic_features(times, self.clock.period)], -1)

    @override
    def state_at(self, outputs: Tensor, times: Tensor) -> Tensor:
        outputs = self.dropout(outputs)
        if self.clock is None:
            return outputs
        # On a grid coarser than that of training, a time stands for the middle of its cell.
        midpoint_offset = ((self.resolution or 0) - self.clock.step) / 2
        times = times + midpoint_offset
        if self.local_time:
            columns = self.local_time.encode_times(times, self.clock)
        else:
            columns = times.remainder(self.clock.period)[..., None]
        return torch.cat([outputs, columns.nan_to_num().to(self.inverse_time_scales.dtype)], -1)

    @override
    def gap_given(self, states: Tensor, marks: Tensor) -> GapDistribution:
        mark_features = self.next_mark(marks if self.n_marks else marks * 0)
        features = self.state_layer(states[..., : self.hidden]) + mark_features
        # The summaries are unbounded, and tanh would pull a very high or low rate toward the mean.
        features = features.tanh() if self.summary_layer is None else 2 * silu(features)
        options = {} if getattr(self.head, "mark_contexts", None) is None else {"mark": marks}
        # The last column is the time modulo the period. A head without a clock ignores it.
        distribution = self.head(features, states[..., -1].detach(), **options)
        if self.local_time and self.clock is not None:
            return self.local_time.localize_clock(distribution, states[..., -2:], self.clock)
        return distribution

    @override
    def predict(self, states: Tensor, samples: int = PRIOR_SAMPLE_COUNT) -> NextEventDistribution:
        log_weights = self._compute_mark_log_probs(states)
        all_marks = torch.arange(log_weights.shape[1], device=states.device)
        branches = self.gap_given(states[:, None], all_marks)
        if branches.batch_shape != log_weights.shape:  # An override may ignore the mark.
            base = branches.base.map_tensors(lambda tensor: tensor.expand(*log_weights.shape, -1))
            branches = branches.rebuild(base, branches.transform)
        cure_logits = compute_cure_logits(self.never, states)
        return NextEventDistribution(log_weights, branches, None, cure_logits)

    @override
    def sample_next_event(self, states: Tensor, elapsed: Tensor | None) -> tuple[Tensor, Tensor]:
        if elapsed is not None:
            return super().sample_next_event(states, elapsed)
        # No elapsed time reweights the marks, so only the sampled mark's distribution is needed.
        marks = sample_categorical(self._compute_mark_log_probs(states).exp())
        return self._predict_gap_given_marks(states, marks).sample(), marks

    @override
    def sample_scaled_event(
        self, states: Tensor, elapsed: Tensor | None, hazard_factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        if elapsed is not None:
            return super().sample_scaled_event(states, elapsed, hazard_factors)
        # Scaling the hazard given the mark, not their mixture's, saves evaluating every mark.
        marks = sample_categorical(self._compute_mark_log_probs(states).exp())
        uncured = remove_grid(self.gap_given(states, marks), self.resolution)
        distribution = add_cure_fraction(uncured, compute_cure_logits(self.never, states))
        return sample_scaled_hazard(distribution, None, hazard_factors), marks

    @override
    def count_values_per_step(self, samples: int) -> int:
        return self.next_mark.weight.numel()

    @override
    def compute_log_likelihoods(
        self, batch: Batch, states: Tensor, samples: int
    ) -> tuple[Tensor, Tensor]:
        # The fused computation would bypass a subclass's overrides of the two sets of terms.
        if type(self) is PPF and (
            terms := compute_fused_log_likelihoods(
                self.gap_given,
                self.mark_layer,
                batch,
                states,
                hidden=self.hidden,
                mark_count=max(self.n_marks, 1),
                resolution=self.resolution,
            )
        ):
            return apply_cure_fraction(self.never, batch, states, *terms)
        return super().compute_log_likelihoods(batch, states, samples)
