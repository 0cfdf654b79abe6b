import kernel_times


def test_every_case_still_fits_its_op(device, monkeypatch):
    for name, value in {"DEVICE": device, "TOKENS": 16, "WIDTH": 32, "HIDDEN": 128}.items():
        monkeypatch.setattr(kernel_times, name, value)
    results = {name: work() for name, _, work in kernel_times.casts()}
    assert results["SwiGLU backward + cast"].matrix.data_t.shape == (256, 16)
    assert results["RMSNorm backward"][0].shape == (16, 32)
