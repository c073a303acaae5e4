"""Migrations of what earlier releases saved. No other module knows an earlier format.

Format 1 had a bare LSTM in place of an encoder, and no link, clock, cure fraction or stored window.
Format 2 had other attribute names and module paths, and wrote `settings` beside a `recipe`.
`tests/compatibility` holds files of each format.

`import ppfkit` imports this module, so it imports neither torch nor another part of ppfkit.
"""

import contextlib
import contextvars
import math
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

State = dict[str, Any]

# The class paths that pickles name: {earlier module: {earlier name: current path}}.
_CLASSES_OF_REMOVED_MODULES = {
    "ppfkit.distributions.never": {"NeverLayer": "ppfkit.distributions.cure:CureLayer"},
    "ppfkit.flow.problem": {
        name: f"ppfkit.flow.types:{name}" for name in ("Solution", "SolverError", "Status")
    },
    "ppfkit.models.lineage": {"Lineage": "ppfkit.legacy_formats:_Format2SplitRecord"},
}
_MOVED_CLASSES = _CLASSES_OF_REMOVED_MODULES | {
    "ppfkit.data.events": {"Edge": "ppfkit.data.events:BoundarySource"},
    "ppfkit.distributions.calibration": {"Grid": "ppfkit.distributions.grid:Grid"},
    "ppfkit.models.layers": {"Wide": "ppfkit.models.layers:ConvLinear"},
    "ppfkit.simulate.datasets": {"_Either": "ppfkit.simulate.datasets:_EqualMixture"},
}
_BUILT_IN_MODEL_PATHS = {
    "ppf": "ppfkit.models.recurrent:PPF",
    "ppf-d": "ppfkit.models.recurrent:PPFD",
    "app-lstm": "ppfkit.models.recurrent:APPLSTM",
    "ppf-p": "ppfkit.models.variational:PPFP",
    "app-vae": "ppfkit.models.variational:APPVAE",
}

# Each table maps an earlier name to the current one.
_MODEL_NAMES = {
    "clocks": "inverse_time_scales",
    "ages": "age_bounds",
    "inlet": "encoder_input_projection",
    "dated": "has_datetimes",
    "lineage": "split_record",
}
_WINDOW_NAMES = {"begun_by": "first_event_quantile"}
_DESCRIPTION_NAMES = {"recipe": "config", "parts": "replaced_modules", "dated": "has_datetimes"}
_EVENTS_NAMES = {
    "given": "conditioning_counts",
    "start_rule": "start_source",
    "end_rule": "end_source",
}
_INFERRED_END_SOURCES = ("the latest time", "none, as the lengths are equal")

# Format 1 was trained as with end="none", and did not clamp a sequence's age.
_FORMAT_1_WINDOW = {"end": None}
_FORMAT_1_AGE_BOUNDS = (0, math.inf)

# Format 2's Transformer validated no argument, and reduced `heads` to gcd(hidden, heads). It still
# does while a module is rebuilt from its config, since a subclass's __init__ may hold the values.
IS_REBUILDING = contextvars.ContextVar("is_rebuilding", default=False)
_MAX_FORMAT_2_HEAD_COUNT = 64  # The largest `heads` with which an unfinished run resumes.


@contextlib.contextmanager
def accept_saved_arguments() -> Iterator[None]:
    """Let constructors take the arguments that an earlier release accepted."""
    token = IS_REBUILDING.set(True)
    try:
        yield
    finally:
        IS_REBUILDING.reset(token)


class _Format2SplitRecord(NamedTuple):
    """A row for each sequence: its id hash, its times at positions 0, 1, 3 and 7, its bounds."""

    keys: Any
    anchors: Any
    bounds: Any

    def upgrade(self) -> Any:
        """Return a `SplitRecord` whose `tie_counts` of 0 make it match events by position."""
        import numpy as np

        is_sampled = ~np.isnan(self.anchors)
        return pkgutil.resolve_name("ppfkit.models.split_record:SplitRecord")(
            fit_offsets=np.array([0, len(self.keys)]),
            id_hashes=self.keys,
            split_bounds=self.bounds,
            sample_offsets=np.append(0, is_sampled.sum(1).cumsum()),
            times=self.anchors[is_sampled],
            positions=np.array([0, 1, 3, 7], np.int32)[is_sampled.nonzero()[1]],
            tie_counts=np.zeros(is_sampled.sum(), np.int32),
        )


def install_moved_classes(module_name: str) -> None:
    """Let `pickle` find, in the module `module_name`, the classes that have left it."""

    def resolve_class(name: str) -> Any:
        if name not in _MOVED_CLASSES[module_name]:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_MOVED_CLASSES[module_name][name])

    vars(sys.modules[module_name])["__getattr__"] = resolve_class


def install_removed_modules() -> None:
    """Let `pickle` import the modules that no longer exist."""
    for module_name in _CLASSES_OF_REMOVED_MODULES:
        sys.modules[module_name] = ModuleType(module_name)
        install_moved_classes(module_name)


def _rename_keys(mapping: State, names: dict[str, str]) -> State:
    """Keep the order, since an optimizer's state identifies parameters by position."""
    return {names.get(key, key): value for key, value in mapping.items()}


def _wrap_in_encoder(lstm: Any) -> Any:
    with pkgutil.resolve_name("torch.random:fork_rng")([]):
        encoder_class = pkgutil.resolve_name("ppfkit.models.encoders:LSTM")
        encoder = encoder_class(lstm.input_size, lstm.hidden_size)
    encoder.rnn = lstm
    return encoder


def _upgrade_pickled_model(state: State) -> State:
    if "inverse_time_scales" in state["_buffers"]:
        return state
    state = _rename_keys(state, _MODEL_NAMES) | {"local_time": None, "summary_layer": None}
    state.pop("doubts_age", None)
    buffers = state["_buffers"] = _rename_keys(state["_buffers"], _MODEL_NAMES)
    modules = state["_modules"] = _rename_keys(state["_modules"], _MODEL_NAMES)
    if "split_record" in state:
        state["split_record"] = state["split_record"].upgrade()
    if "encoder" not in modules:
        state["_modules"] = _rename_keys(modules, {"lstm": "encoder"}) | {
            "encoder": _wrap_in_encoder(modules["lstm"]),
            "encoder_input_projection": pkgutil.resolve_name("torch.nn:Identity")(),
        }
    if "window" not in state:
        state |= {"window": _FORMAT_1_WINDOW, "never": None}
        buffers["age_bounds"] = buffers["inverse_time_scales"].new_tensor(_FORMAT_1_AGE_BOUNDS)
    return state | {"window": _rename_keys(state["window"], _WINDOW_NAMES)}


def _upgrade_pickled_head(state: State) -> State:
    if "use_fine_link" in state:
        return state
    if "fine" not in state:
        state = state | {"link": None, "fine": True, "never": None, "clock": None}
    if "mark_contexts" not in state["_parameters"]:
        state = state | {"mark_contexts": None}
    return _rename_keys(state, {"fine": "use_fine_link"})


def _upgrade_pickled_flow(state: State) -> State:
    return state if "field" in state["_modules"] else {"field": None} | state


def _upgrade_pickled_easytpp_model(state: State) -> State:
    names = {"seen": "calibration_sequences", "calibrated_on": "calibrated_count"}
    # Format 1 calibrated once, on the first batch, which set the resolution.
    sequences: State | None = None if state["_buffers"]["resolution"] else {}
    return {"calibration_sequences": sequences, "calibrated_count": 0} | _rename_keys(state, names)


def _upgrade_pickled_events(state: State) -> State:
    state = _rename_keys(state, _EVENTS_NAMES)
    if "inferred_end" in state or state.get("end_source") not in _INFERRED_END_SOURCES:
        return state
    numpy, inferred_end = map(pkgutil.resolve_name, ("numpy", "ppfkit.data.events:InferredEnd"))
    latest_times = numpy.nan_to_num(state["ends"], nan=state["times"].max(initial=-math.inf))
    bounds = numpy.stack([latest_times, numpy.full_like(latest_times, math.inf)], 1)
    return state | {"inferred_end": inferred_end(bounds, bool(numpy.isnan(state["ends"]).all()))}


_PICKLE_UPGRADES: dict[str, Callable[[State], State]] = {
    "ppfkit.models.base:Model": _upgrade_pickled_model,
    "ppfkit.distributions.heads:FlowHead": _upgrade_pickled_head,
    "ppfkit.flow.cnf:CNF": _upgrade_pickled_flow,
    "ppfkit.hosts.easytpp:PPF": _upgrade_pickled_easytpp_model,
    "ppfkit.data.events:Events": _upgrade_pickled_events,
}


def upgrade_pickled_state(cls: type, state: State) -> State:
    """Return the current form of the `__dict__` that any release pickled for a `cls` instance."""
    for base in cls.__mro__:
        if upgrade := _PICKLE_UPGRADES.get(f"{base.__module__}:{base.__qualname__}"):
            state = upgrade(state)
    return state


def upgrade_model_state_dict(model: Any, state: State, prefix: str) -> None:
    """Rename, in place, the keys of `state` under `prefix` to those that `model` has now."""
    names = _MODEL_NAMES | {"lstm": "encoder.rnn"}
    for key in [key for key in state if key.startswith(prefix)]:
        name, dot, rest = key.removeprefix(prefix).partition(".")
        if name in names and not hasattr(model, name):  # A subclass may reuse an earlier name.
            state[prefix + names[name] + dot + rest] = state.pop(key)
    if prefix + "inverse_time_scales" in state:
        state.setdefault(prefix + "age_bounds", model.age_bounds.new_tensor(_FORMAT_1_AGE_BOUNDS))


def upgrade_saved_model(description: State, tensors: State) -> tuple[State, State]:
    """Return the current form of a `model.json` and of the tensors in its weights file."""
    if description["format_version"] >= 3:
        return description, tensors
    description = _rename_keys(description, _DESCRIPTION_NAMES)
    description["window"] = _rename_keys(description.get("window", _FORMAT_1_WINDOW), _WINDOW_NAMES)
    if "config" not in description:
        description["config"] = {
            "class": _BUILT_IN_MODEL_PATHS[description["model"]],
            "positional": {"tuple": []},
            "named": {"dict": description["settings"]},
        }
    description = {"replaced_modules": {}, "calendar_level": None} | description
    tensors = _rename_keys(tensors, _MODEL_NAMES)
    if "lineage/keys" in tensors:
        arrays = (tensors.pop(f"lineage/{name}").numpy() for name in _Format2SplitRecord._fields)
        record = _Format2SplitRecord(*arrays).upgrade()
        for name, array in record._asdict().items():
            tensors[f"split_record/{name}"] = pkgutil.resolve_name("torch:tensor")(array)
    return description, tensors


def _replace_head_counts(data: Any, heads: int) -> Any:
    """Copy JSON `data`, with `heads` in each Transformer's config where that was equivalent."""
    if isinstance(data, list):
        return [_replace_head_counts(item, heads) for item in data]
    if not isinstance(data, dict):
        return data
    data = {key: _replace_head_counts(item, heads) for key, item in data.items()}
    if data.get("class") == "ppfkit.models.encoders:Transformer":
        positional, named = data["positional"]["tuple"], data["named"]["dict"]
        reduced = math.gcd(named.get("hidden") or positional[1], heads)
        if named.get("heads") == reduced:
            named["heads"] = heads
        elif positional[3:4] == [reduced]:
            positional[3] = heads
    return data


def list_checkpoint_identities(model: Any, architecture: State) -> list[tuple[Any, ...]]:
    """Return each value that may identify `model` in a checkpoint fingerprint of format 1 or 2."""
    identities = []
    for heads in range(1, _MAX_FORMAT_2_HEAD_COUNT + 1):
        variant, identity = _replace_head_counts(architecture, heads), [model.name, model.settings]
        if variant["config"]["class"] not in _BUILT_IN_MODEL_PATHS.values():
            identity.append(variant["config"])
        if variant["replaced_modules"]:
            identity.append(variant["replaced_modules"])
        if tuple(identity) not in identities:
            identities.append(tuple(identity))
    return identities
