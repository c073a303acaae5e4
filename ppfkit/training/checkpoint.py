"""The state from which a training run resumes after its last completed epoch."""

import copy
import functools
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from ppfkit import legacy_formats
from ppfkit.data.events import Events
from ppfkit.models.base import Model
from ppfkit.models.serialization.config import describe_architecture
from ppfkit.utils.atomic_write import write_atomically

CHECKPOINT_FILENAME = "checkpoint.safetensors"


class TrainingState:
    """The model, a moving average of it, the best average so far, and the optimizer."""

    def __init__(self, model: Model, learning_rate: float, weight_decay: float) -> None:
        self.model = model
        # The moving average, not the model itself, is validated and finally returned.
        self.average, self.best = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
        for module in self.average.modules():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()
        self.build_optimizer = functools.partial(
            torch.optim.AdamW,
            lr=learning_rate,
            betas=(0.9, 0.99),
            weight_decay=weight_decay,
            fused=True,
        )
        self.optimizer = self.build_optimizer(model.parameters())
        self.step_count = 0
        self.curve: list[dict[str, float]] = []

    @property
    def best_log_likelihood(self) -> float:
        return max((epoch["validation"] for epoch in self.curve), default=-math.inf)

    def _join_models(self) -> torch.nn.Module:
        return torch.nn.ModuleList([self.model, self.average, self.best])

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the three models' tensors and the optimizer's moments, as copies on the CPU."""
        tensors = dict(self._join_models().state_dict())
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in moments.items()}
        return {name: tensor.cpu().clone() for name, tensor in tensors.items()}

    def load_state_dict(self, tensors: dict[str, torch.Tensor]) -> None:
        """Restore the result of `state_dict`, consuming `tensors`."""
        moments: dict[int, dict[str, torch.Tensor]] = {}
        for key in [key for key in tensors if key.startswith("optimizer.")]:
            _, index, name = key.split(".")
            moments.setdefault(int(index), {})[name] = tensors.pop(key).clone()
        self._join_models().load_state_dict(tensors)
        # Loading may add or remove modules, so the optimizer is rebuilt.
        self.optimizer = self.build_optimizer(self.model.parameters())
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


class Checkpoint:
    """The file that holds a `TrainingState`, with a fingerprint of the run that it belongs to."""

    def __init__(
        self,
        path: Path,
        state: TrainingState,
        datasets: tuple[Events, ...],
        hyperparameters: tuple[Any, ...],
    ) -> None:
        self.path, self.state = path, state
        self._datasets, self._hyperparameters = datasets, hyperparameters
        self._architecture = describe_architecture(state.model)
        self._fingerprint = self._compute_fingerprint((self._architecture,))

    def _compute_fingerprint(self, model_identity: tuple[Any, ...]) -> str:
        digest = hashlib.sha256(repr((*model_identity, *self._hyperparameters)).encode())
        for events in self._datasets:
            for array in events.times, events.marks, events.offsets, events.starts, events.ends:
                digest.update(array.tobytes())
        return digest.hexdigest()

    def _is_same_run(self, fingerprint: str | None) -> bool:
        identities = legacy_formats.list_checkpoint_identities(self.state.model, self._architecture)
        return fingerprint == self._fingerprint or any(
            fingerprint == self._compute_fingerprint(identity) for identity in identities
        )

    def write(self) -> None:
        """Replace the file with the current state."""
        progress = json.dumps([self.state.step_count, self.state.curve])
        metadata = {"run": self._fingerprint, "progress": progress}
        write_atomically(self.path, safetensors.torch.save(self.state.state_dict(), metadata))

    def resume(self, discard_if_unusable: bool) -> None:
        """Load the file into the state, if it exists and belongs to this run."""
        if not self.path.exists():
            return
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
            tensors = safetensors.torch.load(self.path.read_bytes())
        except safetensors.SafetensorError as error:
            if discard_if_unusable:
                return
            raise ValueError(
                f"{self.path} is damaged ({error}); delete it to start again"
            ) from error
        if not self._is_same_run(metadata.get("run")):
            if discard_if_unusable:
                return
            raise FileExistsError(
                f"{self.path} is an unfinished run with other data or settings. Repeat that run to "
                "resume it, choose another directory, or overwrite it (--overwrite, "
                "overwrite=True). If an earlier ppfkit began it, finish it with that version, "
                "whose models open in this one, or pass the options that the changelog names."
            )
        self.state.load_state_dict(tensors)
        self.state.step_count, self.state.curve = json.loads(metadata["progress"])
