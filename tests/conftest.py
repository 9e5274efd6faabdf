import os

import pytest
import torch

import tirsched
from tirsched._targets import present_gpu

tirsched.use_pip_cuda()


def pytest_collection_modifyitems(config, items):
    reasons = {} if present_gpu() else {"gpu": "needs a CUDA GPU, and none was found"}
    if reasons and "slow" not in config.option.markexpr:
        reasons["slow"] = "too slow for CI; `pytest -m slow` runs it"
    for item in items:
        for marker, reason in reasons.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True, scope="session")
def own_kernel_cache(tmp_path_factory):
    os.environ["TIRSCHED_CACHE"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Parallel workers share one GPU, and some tests take gigabytes."""
    yield
    torch.cuda.empty_cache()
