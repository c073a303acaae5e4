"""`Model`: the modules that all models have, and the methods that subclasses override."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, override

import numpy as np
import torch
from torch import Tensor, nn

from ppfkit import legacy_formats
from ppfkit.data.events import Events
from ppfkit.distributions.calibration.cure_fraction import fit_cure_fraction
from ppfkit.distributions.clock import Clock
from ppfkit.distributions.cure import CureLayer
from ppfkit.distributions.gap.continuous import GapDistribution
from ppfkit.distributions.heads import GapHead
from ppfkit.utils.constructor_config import Configurable, encode_arguments

from .chunking import iterate_chunks
from .encoders import EncoderChoice, build_encoder, resize_input_projection
from .inputs.batching import Batch, SequenceChunks
from .inputs.features import (
    MARK_EMBEDDING_WIDTH,
    compute_time_features,
    count_event_features,
    embed_batch,
    embed_marks,
)
from .inputs.preprocessing import (
    align_time_axis,
    apply_stored_options,
    copy_time_metadata,
    extract_observations,
    get_censoring_time,
    preprocess_events,
)
from .inputs.summaries import (
    SummaryLayer,
    accumulate_decayed_counts,
    compute_log_rates,
    get_decay_rates,
)
from .level import CalendarLevel
from .likelihood import apply_cure_fraction
from .next_event import PRIOR_SAMPLE_COUNT, NextEventDistribution
from .split_record import SplitRecord


class Model(Configurable):
    """The abstract base class of the models: an autoregressive marked temporal point process.

    An encoder summarizes the events before event i as a state h_i, which determines the
    distribution of that event's gap g_i (its inter-event time) and mark m_i. A sequence of n
    events, observed for a further time c without an event, has the log-likelihood

        sum_i log p(g_i, m_i | h_i) + log P(G > c | h_(n+1)).

    The last term is right-censored, and is present only if the end of the window is known. If
    times are rounded to a resolution r, gaps are interval-censored: the density is replaced by
    P(g - r/2 < G < g + r/2) / r, and c by c + r/2. If the training data support it, `fit` adds a
    cure fraction q(h), the probability of no further event. Then p becomes (1 - q) p, and
    P(G > c) becomes q + (1 - q) P(G > c).

    To customize a model, subclass `PPF`, `PPFD`, `PPFP`, `APPLSTM` or `APPVAE`, and override
    `embed` (with `features`), `state_at`, `states` or `gap_given`.

    Args:
        marks: The number of marks, or their names. With 0, the model ignores the data's marks.
        hidden: The width of the encoder's output. An `Encoder` instance keeps its width instead.
        encoder: "lstm", "gru", "transformer", or an `Encoder` subclass or instance.
        **settings: The other constructor arguments of a built-in subclass, to be saved with it.

    Attributes:
        encoder: The `Encoder` of the history.
        head: The module that maps features to the distribution of the gap.
        never: The layer that computes the logit of the cure fraction, or None.
        summary_layer: The layer that adds the history summaries to the encoder's output, or None.
        calendar_level: The calendar level that scales the intensity in forecasts, or None.
        mark_names: The name of each mark index.
        resolution: The step to which the training times were rounded, in `time_unit`, or None.
        time_unit: The unit of the training times, or None if they had none.
        curve: The training history: for each epoch, the "train" and "validation" log-likelihoods
            in nats per scored event.

    Examples:
        >>> import ppfkit
        >>> model = ppfkit.PPF(["buy", "view"], hidden=8)
        >>> isinstance(model, ppfkit.Model), model.mark_names, model.hidden
        (True, ('buy', 'view'), 8)
    """

    name: ClassVar[str]
    is_variational: ClassVar[bool] = False  # Whether the likelihood is a bound from latent samples.
    head: GapHead
    inverse_time_scales: Tensor
    age_bounds: Tensor
    split_record = SplitRecord()
    calendar_level: CalendarLevel | None = None
    _clamps_summaries = False

    def __init__(
        self,
        marks: int | Sequence[str],
        hidden: int,
        encoder: EncoderChoice = "lstm",
        **settings: Any,
    ) -> None:
        super().__init__()
        self.mark_names = tuple(map(str, range(marks) if isinstance(marks, int) else marks))
        self.resolution: float | None = None
        self.time_unit: str | None = None
        self.has_datetimes = False
        self.reading: dict[str, Any] = {}  # Options of `read_events`, which apply to later data.
        self.window: dict[str, Any] = {}  # See `inputs.stored_window`.
        self.curve: list[dict[str, float]] = []
        self.embedding = nn.Embedding(self.n_marks, MARK_EMBEDDING_WIDTH) if self.n_marks else None
        feature_count = count_event_features(self.n_marks)
        self.encoder = build_encoder(encoder, feature_count, hidden)
        self.encoder_input_projection = resize_input_projection(
            self.encoder, nn.Identity(), feature_count
        )
        self.settings = {"marks": self.mark_names, "hidden": self.hidden, **settings}
        if isinstance(encoder, str) and encoder != "lstm":
            self.settings["encoder"] = encoder
        # The reciprocals of the mean gap and of the mean duration of a sequence.
        self.register_buffer("inverse_time_scales", torch.ones(2))
        # The age feature is clamped to this range, which the training data cover.
        self.register_buffer("age_bounds", torch.tensor((0, math.inf)))
        self.never: CureLayer | None = None
        self.summary_layer: SummaryLayer | None = None

    @property
    def n_marks(self) -> int:
        """The number of marks, which is 0 for a model without marks."""
        return len(self.mark_names)

    @property
    def hidden(self) -> int:
        """The width of the encoder's output."""
        return self.encoder.hidden

    @property
    def features(self) -> int:
        """The width of the result of `embed`. A subclass that changes that width overrides this."""
        return count_event_features(self.n_marks)

    @property
    def clock(self) -> Clock | None:
        """The head's periodic time warp, or None if it has none."""
        return getattr(self.head, "clock", None)

    @property
    def ablations(self) -> list[str]:
        """The inputs that `fit` found uninformative, and removed.

        With "history", the gap's distribution is the link's marginal fit. With "age", forecasts do
        not depend on the time since a sequence began.
        """
        is_removed = {
            "history": not any(weight.any() for weight in self.head.linear.parameters()),
            "age": self.age_bounds.diff() == 0
            or (self.calendar_level and self.calendar_level.has_fixed_age),
        }
        return [name for name in is_removed if is_removed[name]]

    @property
    def is_calibrated(self) -> bool:
        """Whether `calibrate` has been called, or a calibrated model's state has been loaded."""
        return bool((self.inverse_time_scales != 1).any() or self.age_bounds[1].isfinite())

    @property
    def device(self) -> torch.device:
        """The device of the model's tensors."""
        return self.inverse_time_scales.device

    def calibrate(self, events: Events) -> None:
        """Initialize the data-dependent parts of the model. `fit` calls this before training.

        This sets the time unit, the resolution, the scaling of the features and the fixed parts of
        the head. It adds or removes the cure-fraction layer and, in `PPF`, the clock. `PPF` also
        gains its history summaries.

        Args:
            events: The training split.

        Raises:
            ValueError: If the head has a cure fraction, since the model adds that itself.
        """
        if getattr(self.head, "never", None) is not None:
            raise ValueError(
                "model.head must have never=False: Model.calibrate adds the cure-fraction layer"
            )
        copy_time_metadata(self, events)
        self.calendar_level = None
        cure_fraction = self._calibrate_head(events)
        self._configure_layers(has_cure_layer=cure_fraction > 0)
        if self.never is not None:
            self.never.initialize_bias(cure_fraction)
        gaps = events.gaps[events.scored]
        # After a split in time, every later age would exceed those seen in training, so a scale of
        # zero disables the age feature.
        inverse_duration = len(events) / gaps.sum() if events.conditioning_counts is None else 0
        self.inverse_time_scales.copy_(torch.tensor([1 / gaps.mean(), inverse_duration]))
        self.age_bounds.copy_(torch.tensor([0, np.nanmax(events.last_times - events.first_times)]))

    def _calibrate_head(self, events: Events) -> float:
        """Fit the head to the uncured observations, and return the estimated cure fraction."""
        cure_fraction, observations = fit_cure_fraction(extract_observations(events), None)
        self.head.fit_observations(observations)
        return cure_fraction

    def _configure_layers(self, has_cure_layer: bool) -> None:
        """Add or remove the cure-fraction layer, and resize the input projection to `features`."""
        if not has_cure_layer:
            self.never = None
        elif self.never is None:
            self.never = CureLayer(self.hidden).to(self.inverse_time_scales)
        projection = resize_input_projection(
            self.encoder, self.encoder_input_projection, self.features
        )
        self.encoder_input_projection = projection.to(self.inverse_time_scales)

    def add_marks(self, names: Sequence[str]) -> None:
        """Append marks to a model that has some. Each starts with the mean of their parameters."""
        self.mark_names += tuple(names)
        for module in self._get_mark_modules() if names else ():
            for name, parameter in list(module.named_parameters(recurse=False)):
                new_rows = parameter.detach().mean(0).expand(len(names), *parameter.shape[1:])
                rows = torch.cat([parameter.detach(), new_rows])
                setattr(module, name, nn.Parameter(rows, parameter.requires_grad))
            for size_name in {"out_features", "num_embeddings"} & vars(module).keys():
                setattr(module, size_name, self.n_marks)

    def _get_mark_modules(self) -> list[Any]:
        """Return the modules whose direct parameters have one row for each mark."""
        return [self.embedding, self.head]

    def copy_for_forecast(self, has_fixed_age: bool | None = None) -> Self:
        """Return a shallow copy that clamps the history summaries to their range in the data.

        With `has_fixed_age`, which by default is that of the calendar level, it also reads every
        age as half the mean duration of a sequence.
        """
        model = copy.copy(self)
        model._clamps_summaries = True
        if has_fixed_age is None:
            has_fixed_age = self.calendar_level is not None and self.calendar_level.has_fixed_age
        if has_fixed_age:
            model._buffers = self._buffers | {"age_bounds": 0.5 / self.inverse_time_scales[[1, 1]]}
        return model

    def get_constructor_config(self) -> dict[str, Any]:
        """Return the class and constructor arguments. A built-in model gives normalized ones."""
        is_built_in = type(self).__module__.startswith("ppfkit.")
        return super().get_constructor_config() | (
            encode_arguments((), self.settings) if is_built_in else {}
        )

    @override
    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        legacy_formats.upgrade_model_state_dict(self, state, prefix)
        if prefix + "inverse_time_scales" in state:
            self._match_optional_modules(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)

    def _match_optional_modules(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add or remove the modules that calibration selects, so that `state` loads."""
        self._configure_layers(has_cure_layer=prefix + "never.bias" in state)

    def split(self, events: Events) -> tuple[Events, Events, Events]:
        """Split events so that each sequence that `fit` saw is in the split that it had then.

        A sequence is recognized by its id and a sample of its times, also if some events have been
        removed. Events appended to it since `fit` join its last split. Other sequences are
        assigned as by `Events.split`.

        Args:
            events: The sequences to split.

        Returns:
            The training, validation and test splits.

        Examples:
            >>> import ppfkit
            >>> events = ppfkit.read_events([[0, 1 + i, 40] for i in range(20)])
            >>> model = ppfkit.fit(events, "app-lstm", hidden=4, epochs=1, progress=False)
            >>> test = model.split(events)[2]
            >>> ppfkit.evaluate(model, test, forecasts=False, progress=False)["n_trained_on"]
            0
        """
        events = apply_stored_options(self, events)
        converted = align_time_axis(self, events)
        return events.apply_split_bounds(self.split_record.get_split_bounds(converted))

    def embed(self, gaps: Tensor, elapsed: Tensor, marks: Tensor, began: Tensor) -> Tensor:
        """Compute each event's input features. Override it with `features` to change them.

        By default they encode the gap, the age of the sequence and the mark, and do not depend on
        the time unit. A `PPF` with a clock adds Fourier features of the time. An override must
        treat each event separately, and accept arbitrary values in the padding. A chunk is a
        window of at most 256 events of one sequence. Times are float64, in the model's unit.

        Args:
            gaps: [chunk, event], the inter-event times. NaN for a first event with no window start.
            elapsed: [chunk, event], the time from the beginning of the sequence to each event.
            marks: [chunk, event], the mark indices. A mark unseen in training has an index of
                `n_marks` or more.
            began: [chunk, 1], the calendar time from which `elapsed` is measured.

        Returns:
            The features, [chunk, event, features].

        Examples:
            >>> import ppfkit, torch
            >>> class WithBurstFlag(ppfkit.PPFD):
            ...     @property
            ...     def features(self):
            ...         return super().features + 1
            ...     def embed(self, gaps, elapsed, marks, began):
            ...         default = super().embed(gaps, elapsed, marks, began)
            ...         return torch.cat([default, (gaps < 1)[..., None].to(default)], -1)
            >>> gaps = torch.tensor([[3.0, 0.5]], dtype=torch.float64)
            >>> marks, began = torch.zeros(1, 2, dtype=torch.long), gaps.new_zeros(1, 1)
            >>> WithBurstFlag(hidden=4).embed(gaps, gaps.cumsum(1), marks, began)[..., -1]
            tensor([[0., 1.]])
        """
        ages = elapsed.clamp(*self.age_bounds)
        time_features = compute_time_features(
            gaps, ages, self.head, self.inverse_time_scales, self.resolution
        )
        if self.embedding is None:
            return time_features
        mark_features = embed_marks(self.embedding, marks, self.n_marks, self.training)
        return torch.cat([time_features, mark_features], -1)

    def state_at(self, outputs: Tensor, times: Tensor) -> Tensor:
        """Map the encoder's outputs to states. Override it to add layers after the encoder.

        By default this is the identity. `PPF` applies dropout and, if it has a clock, appends a
        column with the time modulo the period. An override must therefore end by calling
        `super().state_at`, and in evaluation mode must treat each row separately.

        Args:
            outputs: [step, hidden], the encoder's output after each event.
            times: [step], the calendar time of that event, in the model's unit.

        Returns:
            The states, [step, hidden]. A clock adds one column, or two in a time zone.

        Examples:
            >>> import ppfkit, torch
            >>> class Rectified(ppfkit.PPFD):
            ...     def state_at(self, outputs, times):
            ...         return super().state_at(outputs.relu(), times)
            >>> Rectified(hidden=2).state_at(torch.tensor([[-1.0, 2.0]]), torch.zeros(1))
            tensor([[0., 2.]])
        """
        return outputs

    def states(self, batch: Batch) -> Tensor:
        """Compute the state before each step, by `embed`, the encoder and `state_at`.

        Override it to change the whole pass. No state may depend on a later event. An override
        makes `sample_futures` slower, since the history is then encoded again at every step.

        Args:
            batch: Padded chunks of sequences. Its `gaps`, `elapsed`, `marks` and `began` are the
                arguments of `embed`.

        Returns:
            The states, [chunk * (event + 1), state], with the columns of `state_at`. The first row
            of each chunk is for the empty history, and row i follows its first i events.

        Examples:
            >>> import ppfkit
            >>> class Rectified(ppfkit.PPFD):
            ...     def states(self, batch):
            ...         return super().states(batch).relu()
            >>> states = Rectified(hidden=8).final_states(ppfkit.read_events([[1.0, 2.5]]))
            >>> bool((states >= 0).all())
            True
        """
        outputs = self.encoder(self.encoder_input_projection(embed_batch(self.embed, batch)))
        if self.summary_layer is not None:
            elapsed = nn.functional.pad(batch.elapsed, (1, 0))
            outputs = self.add_summaries(outputs, self.compute_decayed_counts(batch), elapsed)
        return self.state_at(outputs.flatten(0, 1), batch.times.flatten())

    @property
    def summary_decay_rates(self) -> Tensor:
        """The decay rates [rate] of the history summaries, of which a model may have none."""
        decay_rates = get_decay_rates(self.inverse_time_scales)
        return decay_rates[:0] if self.summary_layer is None else decay_rates

    def compute_decayed_counts(self, batch: Batch) -> Tensor:
        """Return the decayed counts [chunk, step, rate] of the whole history before each step."""
        decay_rates = self.summary_decay_rates
        earlier_counts = batch.count_earlier_events(decay_rates)
        return accumulate_decayed_counts(earlier_counts, batch.gaps, decay_rates)

    def add_summaries(self, outputs: Tensor, decayed_counts: Tensor, elapsed: Tensor) -> Tensor:
        """Add the history summaries' term, if the model has one, to the encoder's `outputs`."""
        if self.summary_layer is None:
            return outputs
        log_rates = compute_log_rates(decayed_counts, elapsed, self.inverse_time_scales)
        if self._clamps_summaries:
            log_rates = log_rates.minimum(self.summary_layer.max_log_rates)
        ages = elapsed.clamp(*self.age_bounds)
        return outputs + self.summary_layer.embed(log_rates, ages, self.inverse_time_scales)

    def final_states(self, events: Events) -> Tensor:
        """Compute the state after each sequence's last event, from which a forecast starts.

        Args:
            events: The histories. They are converted to the model's time unit and mark indices.

        Returns:
            The states, [sequence, state], with the columns of `state_at`.

        Examples:
            >>> import ppfkit, torch
            >>> events = ppfkit.read_events([[1.0, 2.5], [1.0, 2.5], [4.0]])
            >>> states = ppfkit.PPFD(hidden=8).final_states(events)
            >>> states.shape, torch.allclose(states[0], states[1], atol=1e-6)
            (torch.Size([3, 8]), True)
        """
        events = preprocess_events(self, events)
        outputs = self.inverse_time_scales.new_zeros(len(events), self.hidden)
        states = self.state_at(outputs, outputs[:, 0])
        chunks = SequenceChunks(events, future=True)
        for chunk_indices in chunks.group_by_length():
            batch = chunks.build_batch(chunk_indices, self.device)
            states[batch.sequence_indices] = self.states(batch)[batch.final_steps]
        return states

    def predict(self, states: Tensor, samples: int = PRIOR_SAMPLE_COUNT) -> NextEventDistribution:
        """Return the next event's distribution for each state. A VAE mixes `samples` codes."""
        raise NotImplementedError

    def predict_gap(self, states: Tensor, samples: int) -> GapDistribution:
        """Return `predict(states, samples).gap`, which a subclass may compute without the marks."""
        return self.predict(states, samples).gap

    def predict_given_marks(self, states: Tensor, marks: Tensor) -> tuple[GapDistribution, Tensor]:
        """Return p(gap | `marks`), or in a VAE p(gap), and the mark probabilities [step, mark]."""
        distribution = self.predict(states)
        return distribution.gap, distribution.compute_mark_probabilities()

    def sample_next_event(self, states: Tensor, elapsed: Tensor | None) -> tuple[Tensor, Tensor]:
        """Draw a gap and a mark for each state, conditional on the gap exceeding `elapsed`."""
        if elapsed is None:
            return self.predict(states, 1).sample()
        return self._sample_in_chunks(states, lambda event, chunk: event.sample(elapsed[chunk]))

    def sample_scaled_event(
        self, states: Tensor, elapsed: Tensor | None, hazard_factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Draw as `sample_next_event` does, with the intensity times `hazard_factors` [step]."""

        def sample_chunk(event: NextEventDistribution, chunk: slice) -> tuple[Tensor, Tensor]:
            lower_bounds = None if elapsed is None else elapsed[chunk]
            return event.sample_scaled(lower_bounds, hazard_factors[chunk], self.resolution)

        return self._sample_in_chunks(states, sample_chunk)

    def _sample_in_chunks(
        self,
        states: Tensor,
        sample: Callable[[NextEventDistribution, slice], tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        values_per_step = self.count_values_per_step(PRIOR_SAMPLE_COUNT)
        chunks = iterate_chunks(len(states), values_per_step, self.device)
        gaps, marks = zip(*(sample(self.predict(states[c]), c) for c in chunks), strict=True)
        return torch.cat(gaps), torch.cat(marks)

    def count_values_per_step(self, samples: int) -> int:
        """Estimate the size of the largest tensor that `predict` needs for one state."""
        return self.hidden + self.n_marks

    def forward(self, batch: Batch, samples: int = 0) -> tuple[Tensor, Tensor]:
        """Compute the terms of a batch's log-likelihood.

        Args:
            batch: Padded chunks of sequences.
            samples: For a VAE, the number of latent samples in the importance-weighted (IWAE)
                bound, or 0 for the evidence lower bound on which it is trained.

        Returns:
            The log-likelihood of each scored event, and that of each right-censored interval.
        """
        return self.compute_log_likelihoods(batch, self.states(batch), samples)

    def compute_log_likelihoods(
        self, batch: Batch, states: Tensor, samples: int
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `forward`, given the result of `states`."""
        event_terms = self.compute_event_log_likelihoods(batch, states, samples)
        censored_terms = self.compute_censored_log_likelihoods(batch, states, samples)
        return apply_cure_fraction(self.never, batch, states, event_terms, censored_terms)

    def compute_event_log_likelihoods(self, batch: Batch, states: Tensor, samples: int) -> Tensor:
        """Return log p(gap, mark) for each scored event, conditional on there being an event."""
        raise NotImplementedError

    def compute_censored_log_likelihoods(
        self, batch: Batch, states: Tensor, samples: int
    ) -> Tensor:
        """Return the log survival of each censored interval, conditional on a later event."""
        if not len(batch.censored_durations):
            return states.new_zeros(0)
        states = states[batch.final_steps]
        censoring_times = get_censoring_time(batch.censored_durations, self.resolution)
        terms = []
        for chunk in iterate_chunks(len(states), self.count_values_per_step(samples), self.device):
            distribution = self.predict_gap(states[chunk], max(samples, 1)).finite
            terms.append(distribution.log_survival_function(censoring_times[chunk]))
        return torch.cat(terms)


def require_model(model: Any) -> Model:
    """Return `model`, or raise `TypeError` if it is not a `Model`."""
    if not isinstance(model, Model):
        raise TypeError(f"expected a model, not {model!r:.60}; see ppfkit.fit and ppfkit.load")
    return model
