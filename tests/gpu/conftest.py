import pytest


@pytest.fixture(scope="package", autouse=True)
def _on_a_gpu_if_there_is_one():
    from helpers.through_triton import prefer_a_real_gpu

    with pytest.MonkeyPatch.context() as patch:
        prefer_a_real_gpu(patch)
        yield


@pytest.fixture
def gpu():
    from tilery.runtime.gpu import interpreted

    return interpreted.gpu_for_host_arrays()


@pytest.fixture
def device(gpu, monkeypatch):
    """The name of a GPU. With none it is "cpu", and torch's tensors there pass for the interpreter's own."""
    import torch

    from tilery.tile.launching import arguments, kernel

    if gpu.name == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(arguments, "gpu_named", lambda _: gpu)
        monkeypatch.setattr(kernel, "as_device", lambda _: gpu)
    return gpu.name
