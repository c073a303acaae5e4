"""A fast one-dimensional continuous normalizing flow for the time between events."""

import importlib
from typing import TYPE_CHECKING, Any

from . import legacy_formats

if TYPE_CHECKING:
    from . import plots as plots
    from .data.events import Events as Events
    from .data.io.read import read_events as read_events
    from .distributions.gap.continuous import GapDistribution as GapDistribution
    from .distributions.heads import FlowHead as FlowHead
    from .flow.backends.cuda_graphs import check_replays as check_replays
    from .flow.cnf import CNF as CNF
    from .flow.types import SolverError as SolverError
    from .flow.types import Status as Status
    from .inference.evaluate import evaluate as evaluate
    from .inference.forecast import forecast as forecast
    from .inference.predict import Predictions as Predictions
    from .inference.predict import predict as predict
    from .inference.rollout import sample_futures as sample_futures
    from .inference.score import score as score
    from .models.base import Model as Model
    from .models.encoders import Encoder as Encoder
    from .models.recurrent import APPLSTM as APPLSTM
    from .models.recurrent import PPF as PPF
    from .models.recurrent import PPFD as PPFD
    from .models.serialization.files import load as load
    from .models.serialization.files import save as save
    from .models.variational import APPVAE as APPVAE
    from .models.variational import PPFP as PPFP
    from .simulate.datasets import paper_dataset as paper_dataset
    from .simulate.processes import Hawkes as Hawkes
    from .simulate.processes import Poisson as Poisson
    from .simulate.rates import Bumps as Bumps
    from .simulate.rates import Piecewise as Piecewise
    from .simulate.rates import RateFunction as RateFunction
    from .training.fit import fit as fit

# Names load on first use, so that the command line's help and the simulators start without torch.
_DEFINING_MODULES = {
    "CNF": "flow.cnf",
    "SolverError": "flow.types",
    "Status": "flow.types",
    "check_replays": "flow.backends.cuda_graphs",
    "FlowHead": "distributions.heads",
    "GapDistribution": "distributions.gap.continuous",
    "Events": "data.events",
    "read_events": "data.io.read",
    "Hawkes": "simulate.processes",
    "Poisson": "simulate.processes",
    "Bumps": "simulate.rates",
    "Piecewise": "simulate.rates",
    "RateFunction": "simulate.rates",
    "paper_dataset": "simulate.datasets",
    "Encoder": "models.encoders",
    "Model": "models.base",
    "PPF": "models.recurrent",
    "PPFD": "models.recurrent",
    "APPLSTM": "models.recurrent",
    "PPFP": "models.variational",
    "APPVAE": "models.variational",
    "save": "models.serialization.files",
    "load": "models.serialization.files",
    "fit": "training.fit",
    "evaluate": "inference.evaluate",
    "predict": "inference.predict",
    "Predictions": "inference.predict",
    "score": "inference.score",
    "forecast": "inference.forecast",
    "sample_futures": "inference.rollout",
}
__all__ = [*_DEFINING_MODULES, "plots"]

legacy_formats.install_removed_modules()


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module(".plots", __name__)
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'ppfkit' has no attribute {name!r}")
    module = importlib.import_module(f".{_DEFINING_MODULES[name]}", __name__)
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
