import pytest

from pmlang.backends.gpu import backend
from pmlang.backends.gpu.device import GpuDevice, default_device
from pmlang.backends.loops.verify import verify_nest


@pytest.fixture(autouse=True)
def verified_nests(monkeypatch):
    render = backend.render

    def verify_and_render(nest, kernel, **options):
        verify_nest(nest, kernel.tensors)
        return render(nest, kernel, **options)

    monkeypatch.setattr(backend, "render", verify_and_render)


@pytest.fixture(scope="session")
def gpu():
    return default_device()


@pytest.fixture(scope="session")
def minimal_gpu():
    """WebGPU's default limits, and no optional feature."""
    return GpuDevice(minimal=True)


@pytest.fixture(params=["gpu", "minimal_gpu"])
def device(request):
    return request.getfixturevalue(request.param)
