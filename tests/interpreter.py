"""Patches that remove redundant work from Triton's interpreter, which is most of its run time."""

import dataclasses

from triton.language import core, semantic
from triton.runtime import interpreter


def speed_up_interpreter(monkeypatch):
    _patch_language_once_per_launch(monkeypatch)
    _cache_type_lookups(monkeypatch)
    _skip_broadcast_of_equal_types(monkeypatch)
    # The interpreter computes overflow checks, but asserts them only in debug mode.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)


def _patch_language_once_per_launch(monkeypatch):
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    def reset_and_launch(*args, **kwargs):
        patched_modules.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", reset_and_launch)


def _cache_type_lookups(monkeypatch):
    get_numpy_dtype, numpy_dtypes = interpreter._get_np_dtype, {}
    initialize_tensor, attributes = core.tensor.__init__, {}

    def get_cached_numpy_dtype(triton_type):
        if triton_type.scalar.name not in numpy_dtypes:
            numpy_dtypes[triton_type.scalar.name] = get_numpy_dtype(triton_type)
        return numpy_dtypes[triton_type.scalar.name]

    def initialize_tensor_from_cache(tensor, handle, triton_type):
        if triton_type.name not in attributes:
            initialize_tensor(tensor, None, triton_type)
            attributes[triton_type.name] = vars(tensor).copy()
        vars(tensor).update(attributes[triton_type.name], handle=handle)

    monkeypatch.setattr(interpreter, "_get_np_dtype", get_cached_numpy_dtype)
    monkeypatch.setattr(core.tensor, "__init__", initialize_tensor_from_cache)


def _skip_broadcast_of_equal_types(monkeypatch):
    broadcast = semantic.TritonSemantic.broadcast_impl_value

    def broadcast_if_needed(self, left, right):
        return (left, right) if left.type.name == right.type.name else broadcast(self, left, right)

    monkeypatch.setattr(semantic.TritonSemantic, "broadcast_impl_value", broadcast_if_needed)
