"""Restricted loading of pickles and `torch.save` files: they can build data, but run no code."""

import io
import math
import pickle
import zipfile
from typing import Any, NamedTuple

import numpy as np

_DTYPE_BY_STORAGE_TYPE = {
    **{"Double": "<f8", "Float": "<f4", "Half": "<f2", "Bool": "?", "Byte": "u1"},
    **{"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1"},
}
_STORAGE_HEADER_SIZE = 8  # The bytes that hold a storage's length, before its values.


class _CheckedArray(np.ndarray):
    """An array that is allocated only if the pickle contains the values to fill it."""

    def __new__(cls, *arguments: Any) -> "_CheckedArray":
        if arguments and arguments[0] is not cls:  # NumPy's `_reconstruct` passes the class first.
            raise pickle.UnpicklingError("it declares an array without its values")
        return np.empty(0).view(cls)

    def __setstate__(self, state: Any, /) -> None:
        shape, data = state[1], state[-1]
        if math.prod(shape) > len(data):
            raise pickle.UnpicklingError(
                f"it declares an array of shape {shape} without its values"
            )
        super().__setstate__(state)


_NUMPY_CONSTRUCTORS: dict[str, Any] = {
    "multiarray.scalar": np.float64().__reduce__()[0],
    "multiarray._reconstruct": lambda *arguments: _CheckedArray(*arguments),
    "numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
}
# All that a pickle may call: the constructors of NumPy's scalars and arrays.
_ALLOWED_GLOBALS: dict[str, Any] = {
    "numpy.dtype": np.dtype,
    "numpy.ndarray": _CheckedArray,
    "_codecs.encode": lambda text, _="": text.encode("latin1"),
    **dict.fromkeys(("builtins.bytes", "__builtin__.bytes"), lambda: b""),  # For empty arrays.
    **{
        f"numpy.{module}.{name}": constructor
        for module in ("core", "_core")  # As NumPy 1 and NumPy 2 name it.
        for name, constructor in _NUMPY_CONSTRUCTORS.items()
    },
}


class _RestrictedUnpickler(pickle.Unpickler):
    allowed_globals = _ALLOWED_GLOBALS

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.allowed_globals:
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return self.allowed_globals[f"{module}.{name}"]


class _Storage(NamedTuple):
    buffer: bytearray
    dtype: str


def _rebuild_tensor(
    storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any
) -> np.ndarray:
    """Return a view of `storage`. NumPy checks that it lies within the buffer."""
    values = np.frombuffer(storage.buffer, storage.dtype)
    byte_strides = [stride * values.itemsize for stride in strides]
    return np.ndarray(shape, values.dtype, values, offset * values.itemsize, byte_strides)


class _LegacyTorchUnpickler(_RestrictedUnpickler):
    """For the format before torch 1.6, which TriTPP's data has and torch loads only unsafely."""

    allowed_globals = _ALLOWED_GLOBALS | {
        "__builtin__.set": set,
        "collections.Counter": dict,
        "collections.OrderedDict": dict,
        "torch.Size": tuple,
        "torch._utils._rebuild_parameter": lambda values, *_: values,
        "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
        **{f"torch.{name}Storage": dtype for name, dtype in _DTYPE_BY_STORAGE_TYPE.items()},
    }

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.storages: dict[str, _Storage] = {}
        self.remaining_byte_count = len(stream.getvalue())  # Bounds the total allocation.

    def persistent_load(self, persistent_id: Any) -> _Storage:
        _, dtype, key, _, element_count, _ = persistent_id
        if key not in self.storages:
            byte_count = element_count * np.dtype(dtype).itemsize
            self.remaining_byte_count -= byte_count
            if self.remaining_byte_count < 0:
                raise pickle.UnpicklingError("it declares tensors without their values")
            self.storages[key] = _Storage(bytearray(byte_count), dtype)
        return self.storages[key]


def _load_legacy_torch_file(stream: io.BytesIO) -> Any:
    """Load what follows the magic number.

    That is four pickles (a protocol version, system information, the data and the keys of its
    storages), and then the values of each storage.
    """
    for _ in range(2):
        _RestrictedUnpickler(stream).load()
    unpickler = _LegacyTorchUnpickler(stream)
    data = unpickler.load()
    for key in _RestrictedUnpickler(stream).load():
        buffer = unpickler.storages.pop(key).buffer
        stream.seek(_STORAGE_HEADER_SIZE, io.SEEK_CUR)
        if stream.readinto(buffer) < len(buffer):
            raise pickle.UnpicklingError("it ends inside a tensor")
    if unpickler.storages:
        raise pickle.UnpicklingError("it declares tensors without their values")
    return data


def _load_zipped_torch_file(content: bytes) -> Any:
    import torch

    dtype_classes = {type(np.dtype(code)) for code in "?bBhilqefd"}
    numpy_globals = [
        (value, name) for name, value in _ALLOWED_GLOBALS.items() if "encode" not in name
    ]
    with torch.serialization.safe_globals([*numpy_globals, *dtype_classes]):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def load_pickle(content: bytes) -> Any:
    """Load a pickle or `torch.save` file of plain data. Anything else raises `ValueError`."""
    try:
        if zipfile.is_zipfile(io.BytesIO(content)):
            return _load_zipped_torch_file(content)
        data = _RestrictedUnpickler(stream := io.BytesIO(content)).load()
        # The legacy format of torch.save starts with a pickled magic number.
        return _load_legacy_torch_file(stream) if isinstance(data, int) else data
    except (MemoryError, OverflowError) as error:
        raise ValueError("it declares more data than it contains or than fits in memory") from error
    except Exception as error:  # A corrupt pickle can raise any exception.
        # Keep only the cause, since torch's message also suggests loading the file unsafely.
        cause = str(error).split("WeightsUnpickler error: ")[-1].split(". ")[0]
        raise ValueError(f"it is not a pickle of plain data: {cause}") from error
