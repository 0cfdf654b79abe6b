"""Makes torch describe GPUs that are not there."""

from types import SimpleNamespace

import torch

from fp8autocast.kernels import extension


def pretend_gpus(monkeypatch, capabilities, name="a GPU"):
    def capability(device=0):
        return capabilities[device if isinstance(device, int) else device.index or 0]

    def properties(device=0):
        return SimpleNamespace(
            name=name, major=capability(device)[0], minor=capability(device)[1], total_memory=1 << 30
        )

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=0: name)
    monkeypatch.setattr(extension, "backend", extension.backend.__wrapped__)  # without its cache
