"""A replayed step against plain calls of the same function."""

import functools

import numpy as np
import pytest
import torch
import tvm
from support import H100, both_devices, imported
from test_kv_cache import DIM, HEADS, KV_HEADS, LLVM, Driver, module
from tvm import relax

import tirsched


def built(mod, device):
    target = H100 if device == "cuda" else LLVM
    return tvm.compile(mod, target, relax_pipeline=tirsched.pipeline(target))


@functools.cache
def with_a_cache(device, kind):
    return built(module(H100 if device == "cuda" else LLVM, kind=kind).clone(), device)


@both_devices
def test_it_follows_its_inputs_and_keeps_its_memory(device):
    def function(x, w):
        return ((x @ w).relu() @ w).softmax(-1)

    x, w = torch.randn(4, 64).half(), torch.randn(64, 64).half() / 8
    executable, place = built(imported(function, x, w), device), tvm.device(device)
    tensors = [tvm.runtime.tensor(t.numpy(), place) for t in (x, w)]
    step = tirsched.StepGraph(executable, place, "main", *tensors)
    plain, results = relax.VirtualMachine(executable, place)["main"], []
    for _ in range(4):
        tensors[0].copyfrom(torch.randn(4, 64).half().numpy())
        results.append((step().numpy(), plain(*tensors)))  # from the pool that the step drew on
    assert all(np.array_equal(got, wanted.numpy()) for got, wanted in results)
    assert not np.array_equal(results[0][0], results[1][0])
    assert step.replays == (3 if device == "cuda" else 0)


def forked(cache):
    cache.do("kv_state_remove_sequence", 1), cache.do("kv_state_fork_sequence", 0, 1, -1)


def shortened(cache):
    cache.do("kv_state_popn", 0, 40)


@both_devices
@pytest.mark.parametrize(
    "kind, start, event",
    [
        ("mha", 100, forked),
        ("mha", 100, shortened),
        pytest.param("mha", 3040, None, marks=pytest.mark.slow),  # outgrows the short kernel
        pytest.param("mha_sliding", 30, None, marks=pytest.mark.slow),
    ],
)
def test_it_follows_the_cache_across_pages_and_edits(kind, start, event, device):
    executable, place, steps = with_a_cache(device, kind), tvm.device(device), 70
    shape = 1, 2, HEADS + 2 * KV_HEADS, DIM
    inputs = (
        torch.randn(steps, *shape, generator=torch.Generator().manual_seed(0)).half().to(device)
    )

    def outputs(replayed):
        cache, qkv = Driver(executable, place, 0), tvm.runtime.empty(shape, "float16", place)
        cache.do("kv_state_add_sequence", 0), cache.do("kv_state_add_sequence", 1)
        for first in range(0, start, 500):
            cache.forward({0: min(start - first, 500), 1: min(start - first, 500) - 5})
        step = functools.partial(cache.model["attend"], qkv, cache.cache)
        if replayed:
            step = tirsched.StepGraph(executable, place, "attend", qkv, cache.cache)
        results = []
        for at, values in enumerate(inputs):
            if not replayed or at == 30:  # otherwise the host runs ahead
                place.sync()
            if event and at == 30:
                event(cache)
            torch.from_dlpack(qkv).copy_(values)
            cache.do("kv_state_begin_forward", [0, 1], [1, 1])
            results.append(torch.from_dlpack(step()).clone())
            cache.do("kv_state_end_forward")
        return torch.stack(results).cpu(), step

    (got, step), (wanted, _) = outputs(True), outputs(False)
    assert torch.equal(got, wanted) and wanted.isfinite().all()
    assert device == "cpu" or steps // 4 < step.replays < steps - 4


def test_what_cannot_be_replayed_is_refused():
    mod = imported(lambda x: x[x > 0] + 1, x := torch.randn(8))
    executable, tensor = built(mod, "cpu"), tvm.runtime.tensor(x.numpy())
    with pytest.raises(ValueError, match="main cannot be replayed, since it calls"):
        tirsched.StepGraph(executable, tvm.cpu(), "main", tensor)()
    with pytest.raises(ValueError, match="name must be a function of the executable, got 'step'"):
        tirsched.StepGraph(executable, tvm.cpu(), "step")
