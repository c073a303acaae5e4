"""Variational autoencoders, with a latent code between the history and each next event."""

import functools
import math
from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor, nn

from ppfkit.distributions.gap.continuous import GapDistribution, compute_gap_log_likelihood
from ppfkit.distributions.heads import ExponentialHead, FlowHead

from .base import Model
from .chunking import iterate_chunks
from .encoders import EncoderChoice
from .inputs.batching import Batch
from .inputs.features import embed_batch
from .layers import ConvLinear
from .likelihood import compute_cure_logits, compute_mark_log_probs
from .next_event import PRIOR_SAMPLE_COUNT, NextEventDistribution, make_uniform_log_weights

_DECODER_WIDTH = 256
_DECODER_CHUNK_SIZE = 1536  # The number of codes whose activations fit in a CPU's cache.
# From this many samples on, the few steps of a chunk reuse one draw of noise. Each step's bound
# keeps its distribution, and separate draws would take a third of the time.
_MIN_SAMPLES_FOR_SHARED_NOISE = 256


def _build_decoder(latent_width: int, output_width: int) -> nn.Sequential:
    return nn.Sequential(
        ConvLinear(latent_width, _DECODER_WIDTH),
        nn.ReLU(inplace=True),
        ConvLinear(_DECODER_WIDTH, _DECODER_WIDTH),
        nn.ReLU(inplace=True),
        nn.Linear(_DECODER_WIDTH, output_width),
    )


def _apply_decoder(decoder: nn.Module, codes: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not codes.is_cpu:
        return decoder(codes)
    chunks = codes.flatten(0, 1).split(_DECODER_CHUNK_SIZE)
    return torch.cat([decoder(chunk) for chunk in chunks]).unflatten(0, codes.shape[:2])


def _sample_noise(mean: Tensor, samples: int) -> Tensor:
    """Draw standard normals [step or 1, sample, latent] for `mean` [step, 1, latent]."""
    is_shared = (
        samples >= _MIN_SAMPLES_FOR_SHARED_NOISE and mean.is_cpu and not torch.is_grad_enabled()
    )
    return torch.randn_like(mean[: 1 if is_shared else None].expand(-1, samples, -1))


class Variational(Model):
    """The base class of the VAEs, which have a latent code for each step.

    The prior is conditioned on the events before the step. The approximate posterior is
    conditioned on the step's event too.
    """

    is_variational = True

    def __init__(
        self, marks: int | Sequence[str], hidden: int, latent: int, encoder: EncoderChoice = "lstm"
    ) -> None:
        super().__init__(marks, hidden, encoder, latent=latent)
        self.posterior_lstm = nn.LSTM(self.features, self.hidden, batch_first=True)
        self.prior_layer = nn.Linear(self.hidden, 2 * latent)
        self.posterior_layer = nn.Linear(self.hidden, 2 * latent)
        self.decoders = nn.ModuleList(_build_decoder(latent, 1) for _ in range(2))
        self.mark_decoder = _build_decoder(latent, self.n_marks) if self.n_marks else None
        for parameter in self.posterior_layer.parameters():
            nn.init.zeros_(parameter)

    @override
    def _get_mark_modules(self) -> list[Any]:
        assert self.mark_decoder is not None
        return [*super()._get_mark_modules(), self.mark_decoder[-1]]

    def prior(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the diagonal normal prior of the next event's latent code.

        Args:
            states: [step, hidden], rows of the result of `states` or `final_states`.

        Returns:
            The mean and the log standard deviation, each [step, 1, latent]. The middle dimension
            broadcasts over samples.

        Examples:
            >>> import ppfkit, torch
            >>> model = ppfkit.PPFP(hidden=8, latent=3)
            >>> mean, log_std = model.prior(model.final_states(ppfkit.read_events([[1.0, 2.5]])))
            >>> codes = mean + log_std.exp() * torch.randn(1, 50, 3)
            >>> mean.shape, codes.shape
            (torch.Size([1, 1, 3]), torch.Size([1, 50, 3]))
        """
        mean, log_std = self.prior_layer(states)[:, None].chunk(2, -1)
        # With less noise at initialization, the decoders learn to use the history sooner.
        return mean, log_std - 1

    def decode(self, codes: Tensor, with_marks: bool = True) -> NextEventDistribution:
        """Compute the distribution of the next event given each latent code.

        Args:
            codes: The latent codes, [step, sample, latent].
            with_marks: Whether to run the mark decoder. If false, the result has a single mark.

        Returns:
            An equally weighted mixture over each step's codes, without any cure fraction. Its
            `branches` is the `GapDistribution` given each code, with batch shape [step, sample],
            and its `gap` is their mixture.

        Examples:
            >>> import ppfkit, torch
            >>> decoded = ppfkit.PPFP(hidden=8, latent=3).decode(torch.randn(2, 5, 3))
            >>> decoded.branches.batch_shape
            torch.Size([2, 5])
            >>> torch.allclose(decoded.gap.cdf(1.0), decoded.branches.cdf(1.0).mean(1), atol=1e-5)
            True
        """
        features = torch.cat([_apply_decoder(decoder, codes) for decoder in self.decoders], -1)
        decode_marks = None
        if with_marks and self.mark_decoder is not None:
            decode_marks = functools.partial(_apply_decoder, self.mark_decoder)
        mark_log_probs = compute_mark_log_probs(decode_marks, codes)
        return NextEventDistribution(
            make_uniform_log_weights(codes), self.head(features), mark_log_probs
        )

    def _decode_prior_samples(
        self, states: Tensor, samples: int, with_marks: bool
    ) -> NextEventDistribution:
        mean, log_std = self.prior(states)
        codes = torch.addcmul(mean, _sample_noise(mean, samples), log_std.exp())
        uncured = self.decode(codes, with_marks)
        return uncured._replace(cure_logits=compute_cure_logits(self.never, states))

    @override
    def predict(self, states: Tensor, samples: int = PRIOR_SAMPLE_COUNT) -> NextEventDistribution:
        return self._decode_prior_samples(states, samples, with_marks=True)

    @override
    def predict_gap(self, states: Tensor, samples: int) -> GapDistribution:
        return self._decode_prior_samples(states, samples, with_marks=False).gap

    @override
    def count_values_per_step(self, samples: int) -> int:
        return max(samples, 1) * max(_DECODER_WIDTH, self.settings["latent"], self.n_marks)

    @override
    def compute_event_log_likelihoods(self, batch: Batch, states: Tensor, samples: int) -> Tensor:
        posterior_states = self.posterior_lstm(embed_batch(self.embed, batch))[0].flatten(0, 1)
        inputs = (
            states.index_select(0, batch.event_steps),
            posterior_states.index_select(0, batch.event_steps + 1),
            batch.gather_events(batch.gaps),
            batch.gather_events(batch.marks),
        )
        values_per_step = self.count_values_per_step(samples)
        bounds = [
            self._compute_lower_bound(samples, *(tensor[chunk] for tensor in inputs))
            for chunk in iterate_chunks(len(batch.event_steps), values_per_step, self.device)
        ]
        return torch.cat(bounds)

    def _compute_lower_bound(
        self, samples: int, states: Tensor, posterior_states: Tensor, gaps: Tensor, marks: Tensor
    ) -> Tensor:
        """Return each event's IWAE bound from `samples` codes or, if that is 0, its ELBO."""
        # The posterior is parameterized in the prior's standardized coordinates, so that the two
        # are equal at initialization.
        prior_mean, prior_log_std = self.prior(states)
        shift, log_std_ratio = self.posterior_layer(posterior_states)[:, None].chunk(2, -1)
        noise = _sample_noise(prior_mean, max(samples, 1))
        standardized = torch.addcmul(shift, noise, log_std_ratio.exp())
        decoded = self.decode(torch.addcmul(prior_mean, standardized, prior_log_std.exp()))
        terms = compute_gap_log_likelihood(decoded.branches, gaps[:, None], self.resolution)
        if self.n_marks and (mark_log_probs := decoded.branch_mark_log_probs) is not None:
            terms = terms + mark_log_probs.take_along_dim(marks[:, None, None], 2)[..., 0]
        if not samples:
            kl_divergence = 0.5 * (shift**2 + (2 * log_std_ratio).exp() - 1) - log_std_ratio
            return (terms - kl_divergence.sum(-1))[:, 0]
        dot = torch.linalg.vecdot
        squared_norm_difference = dot(noise, noise) - dot(standardized, standardized)
        log_weights = terms + 0.5 * squared_norm_difference + log_std_ratio.sum(-1)
        return log_weights.logsumexp(1) - math.log(samples)


class PPFP(Variational):
    """PPF-P, the probabilistic Point Process Flow (Mehrasa et al., 2019): "ppf-p" in `fit`.

    A recurrent variational autoencoder. Each event has a latent code z, with a normal prior that
    depends on the encoder's state h. Given z, the gap and the mark are independent:

        p(gap, mark | h) = integral of p(z | h) p(gap | z) p(mark | z) dz.

    A smooth link and a continuous normalizing flow map the gap to a normal variable, whose mean and
    standard deviation each have a decoder from z. Training maximizes the evidence lower bound, and
    `evaluate` reports the importance-weighted (IWAE) bound. `Model` gives the full likelihood.

    Args:
        marks: The number of marks, or their names. With 0, the model ignores the data's marks.
        hidden: The width of the encoder's output. An `Encoder` instance keeps its width instead.
        latent: The width of the latent code.
        encoder: The prior's encoder: "lstm", "gru", "transformer", or an `Encoder` subclass or
            instance. The approximate posterior always has an LSTM.

    Raises:
        ValueError: If `encoder` is none of those.

    Examples:
        >>> import ppfkit
        >>> model, events = ppfkit.PPFP(hidden=8, latent=3), ppfkit.read_events([[1.0, 2.5, 3.2]])
        >>> ppfkit.evaluate(model, events, samples=10, progress=False)["iwae_samples"]
        10
    """

    name = "ppf-p"

    def __init__(
        self,
        marks: int | Sequence[str] = 0,
        hidden: int = 128,
        latent: int = 256,
        encoder: EncoderChoice = "lstm",
    ) -> None:
        super().__init__(marks, hidden, latent, encoder)
        self.head = FlowHead(len(self.decoders), link="smooth")
        nn.init.eye_(self.head.linear.weight)
        nn.init.zeros_(self.head.linear.bias)
        self.head.linear.requires_grad_(False)


class APPVAE(Variational):
    """APP-VAE, the probabilistic baseline of the PPF paper: "app-vae" in `fit`.

    It has the encoders and decoders of `PPFP`, but given the latent code z the gap is exponential:

        p(gap, mark | h) = integral of p(z | h) rate(z) exp(-rate(z) gap) p(mark | z) dz.

    Here h is the encoder's state. `Model` gives the full likelihood.

    Args:
        marks: The number of marks, or their names. With 0, the model ignores the data's marks.
        hidden: The width of the encoder's output. An `Encoder` instance keeps its width instead.
        latent: The width of the latent code.
        encoder: The prior's encoder: "lstm", "gru", "transformer", or an `Encoder` subclass or
            instance. The approximate posterior always has an LSTM.

    Raises:
        ValueError: If `encoder` is none of those.

    Examples:
        >>> import ppfkit, torch
        >>> gap = ppfkit.APPVAE(hidden=8, latent=3).decode(torch.zeros(1, 1, 3)).branches
        >>> torch.allclose(gap.log_hazard(0.5), gap.log_hazard(3.0), atol=1e-5)  # A constant rate.
        True
    """

    name = "app-vae"

    def __init__(
        self,
        marks: int | Sequence[str] = 0,
        hidden: int = 128,
        latent: int = 256,
        encoder: EncoderChoice = "lstm",
    ) -> None:
        super().__init__(marks, hidden, latent, encoder)
        self.head = ExponentialHead(len(self.decoders))
