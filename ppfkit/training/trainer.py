"""The training loop, with early stopping. Each distributed process takes a shard of a batch."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed
from torch import nn
from torch.optim.swa_utils import update_bn
from tqdm import tqdm

from ppfkit.data.events import Events
from ppfkit.flow.types import SolverError
from ppfkit.models.base import Model
from ppfkit.models.eval_mode import use_seed
from ppfkit.models.inputs.batching import Batch, SequenceChunks
from ppfkit.utils import torch_compat
from ppfkit.utils.warnings import warn

from .checkpoint import TrainingState

# The default batch size gives this many steps per epoch, but stays within the range.
_TARGET_STEPS_PER_EPOCH = 16
_BATCH_SIZE_RANGE = (4, 64)
_WARMUP_STEP_COUNT = 20
_MAX_GRADIENT_NORM = 5.0
# The exponential moving average (EMA) of the weights has a time constant of about
# step_count / _EMA_WARMUP_DIVISOR steps, until that reaches _MAX_EMA_STEPS.
_EMA_WARMUP_DIVISOR = 5
_MAX_EMA_STEPS = 100
_BATCH_NORM_BATCH_COUNT = 16
_VALIDATION_SAMPLE_COUNT = 4  # Latent samples in a VAE's validation bound.
# A plateau is a run of epochs, of at least this many steps, with no improvement on validation.
# Each plateau decays the learning rate, and the one after the last decay stops training.
_MIN_PLATEAU_STEPS = 150
_MIN_IMPROVEMENT = 3e-4  # Nats per event.
_LEARNING_RATE_DECAY = 0.3
_MAX_DECAY_COUNT = 2


def get_rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _sum_over_processes(value: torch.Tensor) -> torch.Tensor:
    if get_rank_and_world_size()[1] > 1:
        torch.distributed.all_reduce(value)
    return value


class _NaNOnSolverError(nn.Module):
    """Turns a failed solve into NaN terms and gradients, which an all-reduce sends to every rank.

    If one rank raised instead, the ranks would enter different collectives.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, samples: int = 0) -> tuple[torch.Tensor, ...]:
        try:
            return self.model(batch, samples)
        except SolverError as error:
            warn(f"the flow could not be solved on rank {get_rank_and_world_size()[0]}: {error}")
            return tuple(math.nan * parameter.flatten() for parameter in self.parameters())


def accumulate_gradients(
    model: nn.Module, chunks: SequenceChunks, chunk_indices: np.ndarray, normalizer: float
) -> torch.Tensor:
    """Backpropagate `-log_likelihood / normalizer`, and return this shard's log-likelihood.

    Using one `normalizer` for all batches and processes gives every event the same weight.
    """
    rank, world_size = get_rank_and_world_size()
    shard = chunk_indices[rank::world_size]
    # A process with an empty shard must join the all-reduce, so it runs one chunk at weight zero.
    device = next(model.parameters()).device
    batch = chunks.build_batch(shard if len(shard) else chunk_indices[:1], device)
    log_likelihood = torch.cat(model(batch)).sum() * bool(len(shard))
    (log_likelihood * (-world_size / normalizer)).backward()  # DDP divides by the world size.
    return log_likelihood.detach()


def compute_mean_log_likelihood(model: Model, chunks: SequenceChunks) -> float:
    """Return nats per scored event. The seed is fixed, so every call uses the same latent noise."""
    rank, world_size = get_rank_and_world_size()
    total = torch.zeros((), dtype=torch.float64, device=model.device)
    module = model if world_size == 1 else _NaNOnSolverError(model)
    with use_seed(0, model.device), torch.no_grad():
        for chunk_indices in chunks.group_by_length()[rank::world_size]:
            batch = chunks.build_batch(chunk_indices, model.device)
            total += sum(terms.double().sum() for terms in module(batch, _VALIDATION_SAMPLE_COUNT))
    return float(_sum_over_processes(total)) / len(chunks.events.scored)


def _count_plateaus(curve: list[dict[str, float]], plateau_epoch_count: int) -> int:
    """Return how many times `plateau_epoch_count` epochs have passed without improvement."""
    plateau_count, epochs_without_improvement, best = 0, 0, -math.inf
    for epoch in curve:
        epochs_without_improvement += 1
        if epoch["validation"] > best + _MIN_IMPROVEMENT:
            epochs_without_improvement, best = 0, epoch["validation"]
        elif epochs_without_improvement == plateau_epoch_count:
            plateau_count, epochs_without_improvement = plateau_count + 1, 0
    return plateau_count


class Trainer:
    """Advances a `TrainingState` one epoch at a time."""

    def __init__(
        self, state: TrainingState, train: Events, validation: Events, batch_size: int | None
    ) -> None:
        self.state = state
        self.train_chunks = SequenceChunks(train)
        self.validation_chunks = SequenceChunks(validation)
        chunk_count = len(self.train_chunks)
        self.batch_size = batch_size or int(
            np.clip(chunk_count // _TARGET_STEPS_PER_EPOCH, *_BATCH_SIZE_RANGE)
        )
        self.steps_per_epoch = -(-chunk_count // self.batch_size)
        self.plateau_epoch_count = -(-_MIN_PLATEAU_STEPS // self.steps_per_epoch)
        self.parallel_model: nn.Module = state.model
        if get_rank_and_world_size()[1] > 1:
            self.parallel_model = nn.parallel.DistributedDataParallel(
                _NaNOnSolverError(state.model)
            )

    def _update_average_buffers(self, rng: np.random.Generator) -> None:
        """Copy the model's buffers to the average, then recompute its BatchNorm statistics."""
        model, average, chunks = self.state.model, self.state.average, self.train_chunks
        for path, buffer in model.named_buffers():
            module_path, _, name = path.rpartition(".")
            setattr(average.get_submodule(module_path), name, buffer.clone())
        groups = chunks.group_randomly(self.batch_size, rng)[:_BATCH_NORM_BATCH_COUNT]
        update_bn(([chunks.build_batch(group, model.device)] for group in groups), average)

    def run_epoch(self, seed: int, learning_rate: float, progress_bar: tqdm) -> None:
        """Train and validate for one epoch. Raise `FloatingPointError` if training diverges."""
        state, event_count = self.state, len(self.train_chunks.events.scored)
        parameters: list[torch.Tensor] = list(state.model.parameters())
        average_parameters: list[torch.Tensor] = list(state.average.parameters())
        rng = np.random.default_rng([seed, len(state.curve)])
        total = torch.zeros((), dtype=torch.float64, device=state.model.device)
        events_per_step = event_count / self.steps_per_epoch
        state.model.train()
        with use_seed(int(rng.integers(2**62)) + get_rank_and_world_size()[0], state.model.device):
            for chunk_indices in self.train_chunks.group_randomly(self.batch_size, rng):
                state.step_count += 1
                warmup_factor = min(1, state.step_count / _WARMUP_STEP_COUNT)
                state.optimizer.param_groups[0]["lr"] = learning_rate * warmup_factor
                state.optimizer.zero_grad()
                total += accumulate_gradients(
                    self.parallel_model, self.train_chunks, chunk_indices, events_per_step
                )
                norm = nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM, foreach=True)
                if not norm.isfinite():
                    raise FloatingPointError("the gradient is NaN or infinite")
                state.optimizer.step()
                ema_weight = max(
                    1 / _MAX_EMA_STEPS,
                    _EMA_WARMUP_DIVISOR / (state.step_count - 1 + _EMA_WARMUP_DIVISOR),
                )
                with torch.no_grad():
                    torch_compat.foreach_lerp_(average_parameters, parameters, ema_weight)
                progress_bar.update()
            self._update_average_buffers(rng)
        log_likelihood = compute_mean_log_likelihood(state.average, self.validation_chunks)
        if not math.isfinite(log_likelihood):
            raise FloatingPointError(f"the validation log-likelihood is {log_likelihood}")
        if log_likelihood > state.best_log_likelihood:
            state.best.load_state_dict(state.average.state_dict())
        state.curve.append(
            {"train": float(_sum_over_processes(total)) / event_count, "validation": log_likelihood}
        )

    def run(
        self,
        seed: int,
        learning_rate: float,
        max_epochs: float,
        progress: bool,
        on_epoch_end: Callable[[], None],
    ) -> None:
        """Run epochs until the last plateau, `max_epochs` or divergence."""
        state = self.state
        with tqdm(total=self.steps_per_epoch, disable=not progress, unit="step") as progress_bar:
            while len(state.curve) < max_epochs:
                plateau_count = _count_plateaus(state.curve, self.plateau_epoch_count)
                if plateau_count > _MAX_DECAY_COUNT:
                    break
                epoch = len(state.curve) + 1
                progress_bar.reset()
                progress_bar.set_description(f"{state.model.name} epoch {epoch}", refresh=False)
                decayed_learning_rate = learning_rate * _LEARNING_RATE_DECAY**plateau_count
                try:
                    self.run_epoch(seed, decayed_learning_rate, progress_bar)
                except (FloatingPointError, SolverError) as error:
                    message = f"training diverged in epoch {epoch}: {error}"
                    if not state.curve:
                        raise FloatingPointError(
                            f"{message}. Lower the learning rate (learning_rate={learning_rate})."
                        ) from error
                    warn(f"{message}. The best weights so far are kept.")
                    break
                best = state.best_log_likelihood
                progress_bar.set_postfix(validation=f"{best:.4f}", refresh=False)
                on_epoch_end()
