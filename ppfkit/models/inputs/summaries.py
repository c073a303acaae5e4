"""History summaries: sufficient statistics of a whole sequence, whatever the encoder's context.

The decayed count at time t is the sum of exp(-decay_rate (t - t_i)) over the events t_i <= t. It
is the state of a Hawkes process, so it takes constant memory along a sampled trajectory.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ppfkit.data.events import Events, concatenate_ranges

# In units of the mean event rate. The decayed count at the last rate is the plain event count.
_DECAY_RATES = (*(4.0**power for power in range(2, -6, -1)), 0.0)
# The age also enters linearly, in mean durations of a sequence. At this scale it is the input from
# which the network learns a trend first, so that the other inputs do not become proxies for time.
_LINEAR_AGE_SCALE, _MAX_LINEAR_AGE = 8.0, 2.0


def accumulate_decayed_counts(counts: Tensor, gaps: Tensor, decay_rates: Tensor) -> Tensor:
    """Return [row, step, rate]: `counts` [row, rate], then its value after each of `gaps`.

    This is a parallel prefix scan in float32, whose terms are all positive.
    """
    decays = (gaps.T.nan_to_num(0, 0, 0)[..., None] * -decay_rates).float().exp_()
    totals, shift = torch.cat([counts[None].float(), torch.ones_like(decays)]), 1
    while shift < len(totals):
        totals[shift:] = totals[shift:].addcmul(decays, totals[:-shift])
        decays, shift = decays[shift:] * decays[:-shift], 2 * shift
    return totals.transpose(0, 1)


def count_decayed_prefixes(
    events: Events, sequences: np.ndarray, lengths: np.ndarray, decay_rates: np.ndarray
) -> np.ndarray:
    """Return the decayed counts [prefix, rate] at the last event of each prefix, in linear time.

    Prefix i has the first `lengths[i]` events of sequence `sequences[i]`. The prefixes of one
    sequence are consecutive, and of increasing positive length.
    """
    is_first = np.diff(sequences, prepend=-1) != 0
    block_lengths = np.where(is_first, lengths, np.diff(lengths, prepend=0))
    stops = events.offsets[sequences] + lengths
    end_times = events.times[stops - 1]
    lags = np.repeat(end_times, block_lengths)
    lags -= events.times[concatenate_ranges(stops - block_lengths, block_lengths)]
    block_starts = block_lengths.cumsum() - block_lengths
    counts = np.stack([np.add.reduceat(np.exp(-r * lags), block_starts) for r in decay_rates], 1)
    # A parallel prefix sum adds the earlier blocks of each sequence.
    shift = 1
    while (is_same := sequences[shift:] == sequences[:-shift]).any():
        lags = np.where(is_same, end_times[shift:] - end_times[:-shift], 0)
        counts[shift:] += counts[:-shift] * np.exp(-np.outer(lags, decay_rates)) * is_same[:, None]
        shift *= 2
    return counts


def get_decay_rates(inverse_time_scales: Tensor) -> Tensor:
    """Return the decay rates [rate] in float64, in the model's unit."""
    mean_rate = inverse_time_scales[0].double()
    return mean_rate * mean_rate.new_tensor(_DECAY_RATES)


def compute_log_rates(counts: Tensor, exposures: Tensor, inverse_time_scales: Tensor) -> Tensor:
    """Divide the decayed `counts` [..., rate] by the equally decayed `exposures` [...].

    The result is relative to the mean rate, with one mean gap added to each exposure. Unlike a
    count, it does not drift as a sequence ages.
    """
    exposures = (exposures * inverse_time_scales[0]).to(inverse_time_scales.dtype)[..., None]
    decay_rates = exposures.new_tensor(_DECAY_RATES[:-1])
    exposures = torch.cat([-(-decay_rates * exposures).expm1() / decay_rates, exposures], -1)
    return (counts.to(exposures.dtype).clamp(min=1) / (1 + exposures)).log()


class SummaryLayer(nn.Linear):
    """Maps the summaries to a term that is added to the encoder's output. It starts at zero.

    Attributes:
        max_log_rates: [rate], the largest values in the data. Forecasts clamp the summaries to
            them, since an extrapolated feedback can make a sampled trajectory explode.
    """

    max_log_rates: Tensor

    def __init__(self, hidden: int) -> None:
        super().__init__(len(_DECAY_RATES) + 2, hidden, bias=False)
        self.register_buffer("max_log_rates", torch.zeros(len(_DECAY_RATES)))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def embed(self, log_rates: Tensor, ages: Tensor, inverse_time_scales: Tensor) -> Tensor:
        """Return [..., hidden]. `ages` [...] are the exposures, clamped to the training range."""
        mean_rate, inverse_duration = inverse_time_scales
        ages = (ages * inverse_duration).to(log_rates.dtype)[..., None]
        log_ages = (ages + inverse_duration / mean_rate).log() / 2
        linear_ages = _LINEAR_AGE_SCALE * (ages.clamp(max=_MAX_LINEAR_AGE) - 0.5)
        return self(torch.cat([log_rates, log_ages, linear_ages], -1).nan_to_num(0, 0, 0))
