"""PyTorch's private names, which pyproject.toml's upper bound is for. No public one will do."""

import functools
import importlib
import re

import pytest
import torch
from support import ROOT
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

TESTED = {
    "torch._C.DispatchKey.Python",
    "torch._C._cuda_getCurrentRawStream",
    "torch._C._dispatch_keys",
    "torch._C._dynamo.guards",
    "torch._C._is_tracing",
    "torch._C._len_torch_dispatch_stack",
    "torch._convert_weight_to_int4pack",
    "torch._decomp.get_decompositions",
    "torch._dynamo.backends.common",  # tests/test_backend.py
    "torch._prims_common.is_non_overlapping_and_dense_or_false",
    "torch._scaled_mm",
    "torch._subclasses.fake_tensor",  # tests/test_mixture_models.py
    "torch._weight_int4pack_mm",
    "torch.utils._python_dispatch",
    "torch.utils._sympy.numbers",
}


def test_the_package_uses_these_and_no_others():
    source = "".join(path.read_text() for path in (ROOT / "tirsched").rglob("*.py"))
    assert set(re.findall(r"(?<![\w.])torch(?:\.utils)?\._[\w.]+", source)) == TESTED
    importlib.import_module("torch._dynamo.backends.common")
    for name in TESTED:
        if "cuda" not in name:  # a build without CUDA lacks those
            assert functools.reduce(getattr, name.split(".")[1:], torch) is not None


def test_tracing_shows():
    def signs():
        return is_in_torch_dispatch_mode(), torch._C._len_torch_dispatch_stack()

    assert signs() == (False, 0) and not torch._C._is_tracing()
    with FakeTensorMode():
        assert signs() == (True, 1)
        fake = torch.empty(1)
    for tensor in (fake, torch.empty(1)):
        assert torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) == (tensor is fake)


def test_the_quick_allocation_is_an_ordinary_tensor():
    made = torch._C._dynamo.guards._empty_strided_cpu((2, 3), (3, 1), torch.half)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (3, 1), torch.half)


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert torch._C._cuda_getCurrentRawStream(0) == side.cuda_stream
