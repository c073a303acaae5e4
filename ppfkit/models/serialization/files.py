"""`save` and `load`: a directory with a JSON description that names a safetensors file."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ppfkit import legacy_formats
from ppfkit.data.reader_options import READER_OPTION_TYPES
from ppfkit.models.base import Model, require_model
from ppfkit.models.level import CalendarLevel
from ppfkit.models.split_record import SplitRecord
from ppfkit.utils.atomic_write import lock_directory, write_atomically
from ppfkit.utils.constructor_config import get_class_path
from ppfkit.utils.devices import resolve_device

from .config import MODELS, build_model, get_verified_architecture

FORMAT_VERSION = 3
DESCRIPTION_FILENAME = "model.json"
_WEIGHTS_GLOB = f"weights-{'[0-9a-f]' * 16}.safetensors"
_SPLIT_RECORD_KEYS = [f"split_record/{field}" for field in SplitRecord._fields]


def _is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _are_reader_options(value: Any) -> bool:
    return isinstance(value, dict) and all(
        key in READER_OPTION_TYPES and (item is None or isinstance(item, READER_OPTION_TYPES[key]))
        for key, item in value.items()
    )


def _is_window(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if value.get("start") is not None and "first_event_quantile" not in value:
        return False
    return all(item is None or _is_finite_number(item) for item in value.values())


_ATTRIBUTE_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    "resolution": lambda value: value is None or (_is_finite_number(value) and value >= 0),
    "time_unit": lambda value: isinstance(value, str | None),
    "has_datetimes": lambda value: isinstance(value, bool),
    "reading": _are_reader_options,
    "window": _is_window,
    "calendar_level": lambda value: value is None or bool(CalendarLevel.from_json(value)),
    "curve": lambda value: isinstance(value, list) and all(isinstance(v, dict) for v in value),
}


def check_no_saved_model(directory: Path) -> None:
    """Raise `FileExistsError` if `directory` already holds a model."""
    if (directory / DESCRIPTION_FILENAME).exists():
        raise FileExistsError(
            f"{directory} already holds a model. Choose another directory, or overwrite it "
            "(--overwrite, or overwrite=True)."
        )


def _get_weights_filename(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def _validate_attributes(description: dict[str, Any]) -> None:
    for key, is_valid in _ATTRIBUTE_VALIDATORS.items():
        if not is_valid(description[key]):
            raise ValueError(f"its {key} cannot be {description[key]!r:.80}")


def describe_model(model: Model) -> dict[str, Any]:
    """Return the content of `model.json`. Raise `ValueError` if `model` would load differently."""
    attributes = {key: getattr(model, key) for key in _ATTRIBUTE_VALIDATORS}
    attributes = json.loads(json.dumps(attributes, default=float))
    try:
        _validate_attributes(attributes)
    except ValueError as error:
        raise ValueError(f"this model cannot be saved: {error}") from None
    return {"format_version": FORMAT_VERSION} | get_verified_architecture(model) | attributes


def save(model: Model, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write a model to a directory, as `model.json` and one safetensors file.

    The write is atomic: at every moment the directory holds either the earlier model or this one.

    Args:
        model: The model to save. It may be a subclass, or have a replaced head or encoder.
        folder: The output directory, which is created if it does not exist.
        overwrite: Whether to replace a model that the directory already holds.

    Raises:
        FileExistsError: If the directory holds a model and `overwrite` is false.
        ValueError: If `load` could not rebuild the model, as with a hook, a wrapped layer or a
            constructor argument that is not plain data.
        TypeError: If `model` is not a `Model`.

    Examples:
        >>> import os, ppfkit, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ppfkit.save(ppfkit.PPFD(hidden=8), directory)
        ...     "model.json" in os.listdir(directory)
        True
    """
    description = describe_model(require_model(model))
    tensors = {key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()}
    tensors.update(zip(_SPLIT_RECORD_KEYS, map(torch.tensor, model.split_record), strict=True))
    weights = safetensors.torch.save(tensors)
    description["weights"] = filename = _get_weights_filename(weights)
    path = (Path(folder) / DESCRIPTION_FILENAME).resolve()  # The weights follow a symlink too.
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock_directory(path.parent, exclusive=True):
        if not overwrite:
            check_no_saved_model(Path(folder))
        previous_paths = (
            list(path.parent.glob(_WEIGHTS_GLOB)) if path.name == DESCRIPTION_FILENAME else []
        )
        mode_source = next(iter(previous_paths), path)
        write_atomically(path.with_name(filename), weights, mode_source)
        write_atomically(path, json.dumps(description, indent=1).encode())
        for previous_path in previous_paths:
            if previous_path.name != filename:
                previous_path.unlink()


def load(folder: str | os.PathLike[str], device: str | torch.device = "cpu") -> Model:
    """Open a model that `save` or `fit` wrote, in this release or an earlier one.

    Nothing in the directory is executed or imported, so import any custom classes first.

    Args:
        folder: The directory that holds `model.json`.
        device: The device to put the model on.

    Returns:
        The model, in evaluation mode.

    Raises:
        FileNotFoundError: If the directory has no `model.json`.
        PermissionError: If the directory or its files may not be read.
        ImportError: If the model needs a custom class that this process has not defined.
        ValueError: If the files are damaged, or have a newer format than this release reads.

    Examples:
        >>> import ppfkit, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ppfkit.save(ppfkit.PPFD(hidden=8), directory)
        ...     ppfkit.load(directory).hidden
        8
    """
    path = Path(folder) / DESCRIPTION_FILENAME
    if not path.is_file():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # Raises for a directory that may not be searched.
        raise FileNotFoundError(f"{folder} holds no saved model: it has no {DESCRIPTION_FILENAME}")
    try:
        with lock_directory(path.resolve().parent, exclusive=False):
            description = json.loads(path.read_bytes())
            version = description["format_version"]
            model = _restore_model(path, description) if version <= FORMAT_VERSION else None
    except PermissionError:
        raise
    except ImportError as error:
        raise ImportError(f"the model in {folder} cannot be opened yet: {error}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, OSError) as error:
        raise ValueError(f"the model in {folder} is damaged: {error!r:.300}") from error
    if model is None:
        raise ValueError(
            f"the model in {folder} has format version {version}, newer than this ppfkit's "
            f"{FORMAT_VERSION}. Upgrade ppfkit to open it."
        )
    return model.to(resolve_device(device)).eval()


def _read_tensors(description_path: Path, filename: str) -> dict[str, torch.Tensor]:
    path = description_path.with_name(Path(filename).name)
    if not path.exists():  # model.json is a symlink, and the weights are beside its target.
        path = description_path.resolve().with_name(path.name)
    content = path.read_bytes()
    if _get_weights_filename(content) != filename:
        raise ValueError(f"{filename} does not match its checksum")
    return safetensors.torch.load(content)


def _check_layer_sizes(config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """Reject a built-in model whose constructor would allocate far more than the file holds."""
    if config["class"] in map(get_class_path, MODELS.values()):
        max_size = max(size for tensor in tensors.values() for size in tensor.shape)
        arguments = *config["positional"]["tuple"], *config["named"]["dict"].values()
        if any(isinstance(size, int) and size > max_size for size in arguments):
            raise ValueError("its settings are larger than its weights")


def _restore_model(path: Path, description: dict[str, Any]) -> Model:
    tensors = _read_tensors(path, description["weights"])
    description, tensors = legacy_formats.upgrade_saved_model(description, tensors)
    _validate_attributes(description)
    split_arrays = [tensors.pop(key).numpy() for key in _SPLIT_RECORD_KEYS if key in tensors]
    _check_layer_sizes(description["config"], tensors)
    model = build_model(description, tensors)
    model.split_record = SplitRecord(*split_arrays)
    for key in _ATTRIBUTE_VALIDATORS:
        setattr(model, key, description[key])
    model.calendar_level = description["calendar_level"] and CalendarLevel.from_json(
        description["calendar_level"]
    )
    return model
