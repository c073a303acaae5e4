"""Modules that record their constructor's arguments as JSON, so that `load` can rebuild them."""

from typing import Any, Self

from torch import nn

from ppfkit import legacy_formats

_SCALAR_TYPES = (str, int, float, bool, type(None))


def get_class_path(cls: type) -> str:
    """Return `module:qualname`."""
    return f"{cls.__module__}:{cls.__qualname__}"


def encode_value(value: Any) -> Any:
    """Convert an argument to JSON data. Of an unsupported value, only the type is recorded."""
    if isinstance(value, _SCALAR_TYPES):
        return value
    if isinstance(value, list):
        return list(map(encode_value, value))
    if isinstance(value, tuple | range):
        return {"tuple": encode_value(list(value))}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode_value(item) for key, item in value.items()}}
    if isinstance(value, Configurable):
        return value.get_constructor_config()
    if isinstance(value, type) and issubclass(value, Configurable):
        return {"type": get_class_path(value)}
    if getattr(value, "ndim", None) == 0 and not hasattr(value, "detach"):  # A NumPy scalar.
        return encode_value(value.item())
    return {"unsaved": get_class_path(type(value))}


def encode_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Convert the arguments of one constructor call to JSON data."""
    return {"positional": encode_value(args), "named": encode_value(kwargs)}


class Configurable(nn.Module):
    """A module that records its constructor's arguments."""

    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        module.__dict__["_arguments"] = encode_arguments(args, kwargs)
        return module

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(legacy_formats.upgrade_pickled_state(type(self), state))

    def get_constructor_config(self) -> dict[str, Any]:
        """Return the class path and the constructor's arguments, as JSON data."""
        return {"class": get_class_path(type(self)), **self._arguments}

    def matches_config_of(self, default: "Configurable") -> bool:
        """Return whether this has the class of `default`, and its arguments or none on record."""
        unrecorded = {"class": get_class_path(type(default)), **encode_arguments((), {})}
        return self.get_constructor_config() in (default.get_constructor_config(), unrecorded)


def _list_subclasses(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [subclass for child in children for subclass in (child, *_list_subclasses(child))]


def _find_class(class_path: str) -> type:
    """Search the classes that this process has defined. A class path never causes an import."""
    module, _, qualname = class_path.rpartition(":")
    candidates = [cls for cls in _list_subclasses(Configurable) if cls.__qualname__ == qualname]
    exact = [cls for cls in candidates if cls.__module__ == module]
    # A script's classes are in __main__ while it runs, and in its module when it is imported.
    moved = [cls for cls in candidates if "__main__" in (module, cls.__module__)]
    if matches := exact or [cls for cls in moved if not cls.__module__.startswith("ppfkit.")]:
        return matches[-1]  # A notebook may have defined the class several times.
    raise ImportError(
        f"it needs the class {qualname} from {module}. Import that, then call ppfkit.load"
    )


def decode_value(data: Any) -> Any:
    """Invert `encode_value`, instantiating each module from its config."""
    if isinstance(data, list):
        return list(map(decode_value, data))
    if not isinstance(data, dict):
        return data
    if "tuple" in data:
        return tuple(decode_value(data["tuple"]))
    if "dict" in data:
        return {key: decode_value(item) for key, item in data["dict"].items()}
    if "type" in data:
        return _find_class(data["type"])
    if "unsaved" in data:
        raise TypeError(
            f"an argument of type {data['unsaved'].rpartition(':')[2]} is not plain data"
        )
    cls = _find_class(data["class"])
    with legacy_formats.accept_saved_arguments():
        return cls(*decode_value(data["positional"]), **decode_value(data["named"]))
