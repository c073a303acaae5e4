"""Selection of the device that a model runs on."""

import pytest
import torch

import ppfkit
from ppfkit.utils import devices


def test_fit_falls_back_to_the_cpu_for_a_device_without_float64(reset_warnings):
    events = ppfkit.Poisson(1.0).sample(30, 8)
    with pytest.warns(UserWarning, match="uses the CPU.*float64"):
        model = ppfkit.fit(events, device="mps", epochs=1, progress=False)
    assert model.device.type == "cpu"


def test_gpu_without_pytorch_kernels_falls_back_unless_requested(monkeypatch, reset_warnings):
    def raise_no_kernel_image(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    for name, value in ("is_available", True), ("device_count", 1), ("get_device_name", "GTX 780"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch, "ones", raise_no_kernel_image)
    monkeypatch.setattr(
        devices, "_get_missing_kernels_reason", devices._get_missing_kernels_reason.__wrapped__
    )
    with pytest.warns(UserWarning, match="uses the CPU.*GTX 780"):
        assert devices.resolve_device(None).type == "cpu"
    with pytest.raises(ValueError, match="no kernels for the GTX 780"):
        devices.resolve_device("cuda")
