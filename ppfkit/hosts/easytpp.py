"""ppfkit's default model for EasyTPP 0.3. Import this module, then use `model_id: PPF`."""

from typing import Any

import numpy as np
import torch
from easy_tpp.model import TorchBaseModel
from torch import Tensor

from ppfkit import legacy_formats
from ppfkit.data.events import Events, compute_offsets
from ppfkit.inference.rollout import sample_futures
from ppfkit.models import recurrent
from ppfkit.models.inputs.batching import Batch, SequenceChunks
from ppfkit.models.next_event import NextEventDistribution

_MAX_CALIBRATION_SEQUENCES = 100_000  # The calibration is final once it has used this many.
_MODEL_SETTINGS = ("components", "link", "flow", "dropout", "encoder")


class PPF(TorchBaseModel):
    """`ppfkit.PPF` behind EasyTPP's model interface.

    EasyTPP gives a model no access to the data before training. So the data-dependent
    initialization, `Model.calibrate`, runs on the training sequences seen so far each time that
    their number doubles. It runs a last time after the first epoch, or at 100,000 sequences.

    Args:
        model_config: EasyTPP's model configuration. Its `model_specs` may hold the arguments
            `components`, `link`, `flow`, `dropout` and `encoder` of `ppfkit.PPF`, and a
            `resolution`: the step to which times are rounded, in the data's unit.

    Attributes:
        model: The `ppfkit.PPF`, for use with `ppfkit.evaluate` and the other functions.
    """

    def __init__(self, model_config: Any) -> None:
        super().__init__(model_config)
        del self.layer_type_emb
        specs = dict(model_config.model_specs or {})
        self.stated_resolution = specs.pop("resolution", None)
        settings = {name: specs[name] for name in _MODEL_SETTINGS if name in specs}
        self.model = recurrent.PPF(self.num_event_types, self.hidden_size, **settings)
        self.model.set_history_summaries(True)  # EasyTPP builds its optimizer before calibration.
        # A buffer, so that EasyTPP's checkpoints store it. It is zero until the first calibration.
        self.register_buffer("resolution", torch.zeros((), dtype=torch.float64))
        # The distinct training sequences so far, or None once the calibration is final.
        self.calibration_sequences: dict[bytes, np.ndarray] | None = {}
        self.calibrated_count = 0  # The number of sequences in the latest calibration.
        self.register_load_state_dict_post_hook(PPF._keep_loaded_calibration)
        self.to(self.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(legacy_formats.upgrade_pickled_state(type(self), state))

    def _keep_loaded_calibration(self, _: Any) -> None:
        self.calibration_sequences = None if self.resolution else {}

    def _calibrate_model(self, sequences: list[np.ndarray]) -> None:
        offsets = compute_offsets([len(times) for times in sequences])
        events = Events.from_arrays(np.concatenate(sequences), offsets)
        # Later batches may contain ties. A very fine resolution bounds their log-likelihood, and
        # has a negligible effect on that of other gaps.
        fallback_resolution = 1e-4 * np.median(events.gaps[events.gaps > 0])
        self.resolution.fill_(self.stated_resolution or events.resolution or fallback_resolution)
        self.model.calibrate(events.replace(stated_resolution=float(self.resolution)))

    def _update_calibration(self, events: Events, sequences: dict[bytes, np.ndarray]) -> None:
        """Add a training batch to `sequences`, and calibrate again when that is due."""
        previous_count = len(sequences)
        if self.training:
            # Keyed by content: a duplicate would leak across the calibration's validation folds.
            sequences |= {times.tobytes(): times for times in events.sequences()}
        if not sequences:  # The model is evaluated before any training.
            if not self.resolution:
                self._calibrate_model(events.sequences())
            return
        is_final = len(sequences) == previous_count or len(sequences) >= _MAX_CALIBRATION_SEQUENCES
        if is_final or len(sequences) >= 2 * self.calibrated_count:
            self._calibrate_model(list(sequences.values()))
            self.calibration_sequences = None if is_final else sequences
            self.calibrated_count = len(sequences)

    def _prepare_events(self, gaps: Tensor, marks: Tensor, mask: Tensor) -> Events:
        """Convert the positions in `mask` [batch, length] to events, and update the calibration."""
        # EasyTPP's float32 gaps are more precise than the differences of its float32 times.
        times = gaps.detach().double().where(mask, 0).cumsum(1)[mask].cpu().numpy()
        offsets = compute_offsets(mask.sum(1).cpu().numpy())
        events = Events.from_arrays(
            times, offsets, marks=marks[mask].cpu().numpy(), mark_names=self.model.mark_names
        )
        if self.calibration_sequences is not None:
            self._update_calibration(events, self.calibration_sequences)
        self.model.resolution = float(self.resolution)
        return events.replace(stated_resolution=self.model.resolution)

    def _unpack_batch(self, batch: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gaps, the marks and the mask of non-padding events, each [batch, length]."""
        _, gaps, marks, mask, _ = self.resolve_batch_inputs(batch, inputs)
        return gaps, marks, mask.bool()

    def _build_batch(self, events: Events) -> Batch:
        chunks = SequenceChunks(events)
        return chunks.build_batch(np.arange(len(chunks)), self.model.device)

    def _predict_after_each_event(
        self, gaps: Tensor, marks: Tensor, mask: Tensor
    ) -> NextEventDistribution:
        events = self._prepare_events(gaps, marks, mask)
        # Setting the window's end adds the step after the last event.
        batch = self._build_batch(events.replace(ends=events.last_times))
        steps = torch.cat([batch.event_steps, batch.final_steps]).sort().values
        return self.model.predict(self.model.states(batch)[steps])

    def loglike_loss(self, batch: Any = None, **inputs: Tensor) -> tuple[Tensor, int]:
        """Return the summed negative log-likelihood and the number of scored events.

        Each sequence's first event only conditions the later ones.
        """
        events = self._prepare_events(*self._unpack_batch(batch, inputs))
        log_likelihoods = self.model(self._build_batch(events))[0]
        return -log_likelihoods.sum(), len(log_likelihoods)

    def predict_one_step_at_every_event(
        self, batch: Any = None, **inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the mean next gap and the most probable next mark, each [batch, length - 1].

        The mean is the optimal point forecast for EasyTPP's metric, the RMSE.
        """
        gaps, marks, mask = self._unpack_batch(batch, inputs)
        next_event = self._predict_after_each_event(gaps, marks, mask)
        mean_gaps = torch.zeros_like(gaps).masked_scatter(mask, next_event.gap.mean.to(gaps))
        predicted_marks = torch.zeros_like(marks).masked_scatter(mask, next_event.predict_mark())
        return mean_gaps[:, :-1], predicted_marks[:, :-1]

    def compute_intensities_at_sample_times(
        self,
        time_seqs: Tensor,
        time_delta_seqs: Tensor,
        type_seqs: Tensor,
        sample_dtimes: Tensor,
        **options: Any,
    ) -> Tensor:
        """Return intensities [batch, length, sample, mark] at `sample_dtimes` after each event."""
        mask = type_seqs != self.pad_token_id
        next_event = self._predict_after_each_event(time_delta_seqs, type_seqs, mask)
        elapsed = sample_dtimes.expand(*mask.shape, -1)[mask].T
        intensities = next_event.compute_intensities(elapsed.clamp(min=self.model.resolution or 0))
        padded = intensities.new_zeros(*mask.shape, len(elapsed), self.num_event_types)
        padded[mask] = intensities.transpose(0, 1)
        return padded[:, -1:] if options.get("compute_last_step_only") else padded

    def predict_multi_step_since_last_event(
        self, batch: Any = None, forward: bool = False, **inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Sample `num_step_gen` events per sequence, and return them with the observed last ones.

        The result is the sampled gaps and marks, then the observed gaps and marks, each
        [batch, num_step_gen + 1]. Column 0 of the sampled ones is the last event of the history.
        The history excludes each sequence's last `num_step_gen` events, unless `forward` is true.
        """
        gaps, marks, mask = self._unpack_batch(batch, inputs)
        step_count, lengths = self.gen_config.num_step_gen, mask.sum(1)
        if (lengths <= step_count).any():
            raise ValueError(
                f"every sequence needs more than num_step_gen={step_count} events, but one has "
                f"{int(lengths.min())}"
            )
        remaining_counts = mask.flip(1).cumsum(1).flip(1)  # including the event itself
        held_out_count = 0 if forward else step_count
        history = self._prepare_events(gaps, marks, mask & (remaining_counts > held_out_count))
        seed = int(torch.randint(2**62, ()))
        trajectories = sample_futures(
            self.model, history, n_events=step_count, seed=seed, progress=False
        )
        is_last_in_history = mask & (remaining_counts == held_out_count + 1)
        is_target = mask & (remaining_counts <= step_count + 1)
        predictions, targets = [], []
        for observed, sampled in (gaps, trajectories.gaps), (marks, trajectories.marks):
            continuation = torch.from_numpy(sampled.reshape(-1, step_count)).to(observed)
            predictions.append(torch.cat([observed[is_last_in_history][:, None], continuation], 1))
            targets.append(observed[is_target].view(-1, step_count + 1))
        return *predictions, *targets
