import pytest

from pmlang.backends.gpu.device import GpuDevice, default_device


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
