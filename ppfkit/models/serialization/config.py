"""A model's architecture as JSON data, and the reconstruction of the model from it."""

from typing import Any

import torch

from ppfkit.models.base import Model
from ppfkit.models.dummy import (
    LONG_SEQUENCE_LENGTH,
    are_close,
    build_single_batch,
    make_dummy_events,
)
from ppfkit.models.eval_mode import use_eval_mode
from ppfkit.models.recurrent import APPLSTM, PPF, PPFD
from ppfkit.models.variational import APPVAE, PPFP
from ppfkit.utils.constructor_config import Configurable, decode_value

MODELS = {cls.name: cls for cls in (PPF, PPFD, PPFP, APPLSTM, APPVAE)}

# "config" is the model's constructor call. "replaced_modules" maps the path of each submodule that
# was assigned after construction to its own constructor call. "added_marks", if present, has the
# marks that fine-tuning added.
Architecture = dict[str, Any]


def _instantiate_model(config: dict[str, Any]) -> Model:
    if not isinstance(model := decode_value(config), Model):
        raise TypeError(f"its config builds a {type(model).__name__}, not a Model")
    return model


def _replace_submodule(model: Model, path: str, config: dict[str, Any]) -> None:
    parent_path, _, name = path.rpartition(".")
    model.get_submodule(parent_path).add_module(name, decode_value(config))


def build_model(architecture: Architecture, state: dict[str, torch.Tensor]) -> Model:
    """Instantiate `architecture` on the CPU and load `state`, without consuming random numbers."""
    # Not on the meta device, whose first use imports torch's compiler and takes a second.
    with torch.device("cpu"), torch.random.fork_rng([]):
        model = _instantiate_model(architecture["config"])
        for path, config in architecture["replaced_modules"].items():
            _replace_submodule(model, path, config)
        model.add_marks(architecture.get("added_marks", []))
        model.to(state["inverse_time_scales"].dtype).load_state_dict(state)
    return model


def describe_architecture(model: Model) -> Architecture:
    """Return the config of `model`, and of each submodule that its constructor would not build."""
    config, replaced_modules = model.get_constructor_config(), {}
    with torch.device("cpu"), torch.random.fork_rng([]):
        rebuilt = _instantiate_model(config)
        for path, module in model.named_modules():
            if not path or not isinstance(module, Configurable):
                continue
            default = dict(rebuilt.named_modules()).get(path)
            if not isinstance(default, Configurable) or not module.matches_config_of(default):
                replaced_modules[path] = module.get_constructor_config()
                _replace_submodule(rebuilt, path, replaced_modules[path])
    architecture: Architecture = {"config": config, "replaced_modules": replaced_modules}
    if added_marks := model.mark_names[len(model.settings["marks"]) :]:
        architecture["added_marks"] = list(added_marks)
    return architecture


def _compute_dummy_log_likelihoods(model: Model) -> torch.Tensor:
    with use_eval_mode(model, 0):
        events = make_dummy_events(model, [LONG_SEQUENCE_LENGTH, 3])
        return torch.cat(model(build_single_batch(model, events)))


def get_verified_architecture(model: Model) -> Architecture:
    """Return the architecture, after checking that it rebuilds to the same log-likelihoods."""
    try:
        architecture = describe_architecture(model)
        rebuilt = build_model(architecture, dict(model.state_dict())).to(model.device)
        rebuilt.resolution = model.resolution
        if not are_close(*map(_compute_dummy_log_likelihoods, (rebuilt, model))):
            raise ValueError("the rebuilt model gives different log-likelihoods")
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(
            "this model cannot be saved, as it would not load as it is: "
            f"{' '.join(str(error).split()):.300}. Make your changes in a subclass's __init__, "
            "whose arguments are plain data, or save model.state_dict() yourself."
        ) from error
    return architecture
