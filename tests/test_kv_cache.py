"""Our functions inside TVM's own cache object, beside the stock ones."""

import functools

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from support import (
    A100,
    H100,
    assert_builds,
    both_targets,
    builds_for_a_gpu,
    cpu_kernel,
    kernel_on,
    nvcc_ptx,
    planned,
    slow_for_a100,
)
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache

import tirsched
from tirsched._report import kernels_of
from tirsched.tir_kernels._attention.cache import CACHE_ATTENTION

HEADS, KV_HEADS, DIM = 4, 2, 32
LLVM = tvm.target.Target("llvm")


class OneLayer(nn.Module):
    def __init__(self, target, rope, dtype):
        self.target, self.rope, self.dtype = target, rope, dtype

    def create(self, slides: tvm.tirx.Var):
        layers = relax.ShapeExpr([0, 1]), 1
        sizes = HEADS, KV_HEADS, DIM, DIM, 0, 0
        rotation = self.rope, 1, 10000, {}, relax.prim_value(0), DIM
        limits = 8, 2048, 1024, 16, slides
        return TIRPagedKVCache(
            "mha", *limits, *layers, *sizes, *rotation, False, self.dtype, self.target
        )

    def attend(self, qkv: nn.Tensor, cache: PagedKVCache):
        return cache.attention_with_fused_qkv(0, qkv, HEADS, 0.3)


@functools.cache
def module(target, rope=RopeMode.NORMAL, dtype="float16"):
    qkv = nn.spec.Tensor([1, "tokens", HEADS + 2 * KV_HEADS, DIM], dtype)
    bare = {"$": {"param_mode": "none", "effect_mode": "none"}}
    spec = {
        "create": {"slides": int, **bare},
        "attend": {"qkv": qkv, "cache": nn.spec.Object(PagedKVCache), **bare},
    }
    return OneLayer(target, rope, dtype).export_tvm(spec)[0]


def conversation(executable, device, longest=45, slides=0):
    """Add, prefill, decode, fork and remove. Returns every attention output."""
    model, random, outputs = relax.VirtualMachine(executable, device), np.random.default_rng(0), []
    cache = model["create"](tvm_ffi.Shape([slides]))

    def state(verb, *arguments):
        tvm.get_global_func(f"vm.builtin.kv_state_{verb}")(cache, *arguments)

    def forward(lengths):
        state("begin_forward", tvm_ffi.Shape(list(lengths)), tvm_ffi.Shape(list(lengths.values())))
        shape = (1, sum(lengths.values()), HEADS + 2 * KV_HEADS, DIM)
        qkv = tvm.runtime.tensor(random.normal(size=shape).astype("float16"), device)
        outputs.append(model["attend"](qkv, cache).numpy())
        state("end_forward")

    state("add_sequence", 0), state("add_sequence", 1)
    if slides:
        tvm.get_global_func("vm.builtin.attention_kv_cache_enable_sliding_window_for_seq")(
            cache, 1, 20, 2
        )
        for lengths in ({0: longest, 1: 16}, {0: 1, 1: 1}, {1: 9}, {0: 3, 1: 1}):
            forward(lengths)
        return np.concatenate(outputs, axis=1).astype("float32")
    forward({0: longest, 1: 16})
    forward({0: 1, 1: 1})
    state("add_sequence", 2)
    forward({2: 3, 0: 2})  # one has nothing cached, so its row of the paged part is empty
    state("fork_sequence", 0, 3, -1), state("fork_sequence", 0, 4, 20)
    forward({0: 1, 3: 1, 4: 1})
    state("remove_sequence", 1), state("popn", 3, 1)
    forward({3: longest + 25, 2: 1})
    forward({2: 1, 3: 1})
    return np.concatenate(outputs, axis=1).astype("float32")


@functools.cache
def stock(rope, longest=45, slides=0):
    return conversation(tvm.compile(module(LLVM, rope), LLVM), tvm.cpu(), longest, slides)


def assert_like_stock(got, rope=RopeMode.NORMAL, longest=45, slides=0):
    # Both sides round each part's output, and the merged one, to float16.
    np.testing.assert_allclose(got, stock(rope, longest, slides), atol=2**-9, rtol=2**-9)


def replaced(mod, target):
    kernels = kernels_of(mod, target)
    return {name: func for name, func in kernels.items() if "tirsched.kernel" in func.attrs}


@pytest.mark.parametrize("rope", list(RopeMode))
def test_plain_functions(rope):
    mod = module(LLVM, rope)
    assert len(replaced(mod, LLVM)) == (0 if rope == RopeMode.INLINE else 3)
    executable = tvm.compile(mod, LLVM, relax_pipeline=tirsched.pipeline(LLVM))
    assert_like_stock(conversation(executable, tvm.cpu()), rope)
    assert_like_stock(conversation(executable, tvm.cpu(), slides=1), rope, slides=1)


@slow_for_a100
def test_emulated_schedules(target):
    """The cache lives on the CPU, and calls back into the emulator."""
    mod, called = module(LLVM).clone(), set()
    callbacks = {}
    for name, func in replaced(mod, LLVM).items():
        kernel = kernel_on("cpu", func.with_attr("global_symbol", "main"), target)

        def call(*arguments, name=name, kernel=kernel):
            called.add(name)
            kernel(*(a if isinstance(a, int | float) else torch.from_dlpack(a) for a in arguments))

        callbacks[name] = call
    create = tvm.get_global_func("vm.builtin.paged_attention_kv_cache_create")

    def create_emulated(*arguments):
        ragged, decode, prefill = (["tirx", callbacks[n]] for n in sorted(callbacks, key=len))
        return create(*arguments[:15], ragged, prefill, decode, *arguments[18:])

    tvm.register_global_func("test.create_emulated", create_emulated, override=True)
    mod["create"] = tvm_ffi.structural_map(
        mod["create"], (relax.ExternFunc, lambda _: relax.ExternFunc("test.create_emulated"))
    )
    assert_like_stock(conversation(tvm.compile(mod, LLVM), tvm.cpu()))
    assert called == callbacks.keys()


@pytest.mark.gpu
@both_targets
def test_on_the_gpu(target):
    executable = tvm.compile(module(target), target, relax_pipeline=tirsched.pipeline(target))
    assert_like_stock(conversation(executable, tvm.cuda(), 700), longest=700)
    assert_like_stock(conversation(executable, tvm.cuda(), slides=1), slides=1)


def test_the_whole_cache_builds_for_a_gpu():
    assert builds_for_a_gpu(module(A100), A100)


def decode_arguments(lengths, device, dim=DIM):
    pages = [-(-length // 16) for length in lengths]
    generator, batch = torch.Generator().manual_seed(0), len(lengths)
    offsets = torch.tensor([0, *pages]).cumsum(0)
    lists = [offsets, torch.randperm(sum(pages), generator=generator)]
    lists += [(torch.tensor(lengths) - 1) % 16 + 1, torch.zeros(batch), torch.zeros(batch)]
    q, pool = (
        torch.randn(shape, generator=generator).half()
        for shape in ((batch, HEADS, dim), (sum(pages), 2, KV_HEADS, 16, dim))
    )
    outputs = torch.full_like(q, torch.nan), torch.full((batch, HEADS), torch.nan)
    tensors = [t.to(device) for t in (q, pool, *(one.int() for one in lists), *outputs)]
    return [*tensors, 0, 1.0, 1e4, 0.3]


DECODE = CACHE_ATTENTION.make(
    role="decode", heads=HEADS, kv_heads=KV_HEADS, dim=DIM, dtype="float16"
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("lengths", [[530], [0, 17]])
def test_the_log_sum_exp_is_base_2_with_or_without_splits(lengths, device):
    ours, theirs = decode_arguments(lengths, device), decode_arguments(lengths, "cpu")
    kernel = planned(DECODE).build().mod["main"] if device == "cuda" else None
    (kernel or kernel_on("cpu", DECODE))(*ours)
    stock_decode = module(LLVM)["batch_decode_paged_kv_cpu"].with_attr("global_symbol", "main")
    cpu_kernel(stock_decode)(*theirs)
    for got, wanted in zip(ours[7:9], theirs[7:9], strict=True):
        torch.testing.assert_close(got.cpu(), wanted, atol=2**-10, rtol=2**-10)


def test_inline_rotation_is_refused_if_it_is_asked_for_anyway():
    with pytest.raises(ValueError, match="rotary_mode must be 0"):
        cpu_kernel(DECODE)(*decode_arguments([5], "cpu")[:9], 1, 1.0, 1e4, 0.3)


@pytest.mark.gpu
def test_two_streams_do_not_share_scratch_memory():
    kernel = planned(DECODE).build().mod["main"]
    calls = [decode_arguments(lengths, "cuda") for lengths in ([30000], [9000, 12000])]
    wanted = [kernel(*call) or call[7].clone() for call in calls]
    streams, outs = [torch.cuda.Stream(), torch.cuda.Stream()], [[], []]
    torch.cuda.synchronize()
    for stream in streams:  # both queues fill up, and then run side by side
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
    for _ in range(100):
        for call, stream, seen in zip(calls, streams, outs, strict=True):
            with torch.cuda.stream(stream):
                seen.append(kernel(*call) or call[7].clone())
    torch.cuda.synchronize()
    assert all(torch.equal(o, w) for seen, w in zip(outs, wanted, strict=True) for o in seen)


@pytest.mark.gpu
def test_a_graph_is_right_after_a_call_that_needs_more_scratch_memory():
    kernel, call = planned(DECODE).build().mod["main"], decode_arguments([9000], "cuda")
    wanted, graph = kernel(*call) or call[7].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(*call)
    wide = CACHE_ATTENTION.make(
        role="decode", heads=HEADS, kv_heads=KV_HEADS, dim=256, dtype="float16"
    )
    planned(wide).build().mod["main"](*decode_arguments([9000], "cuda", 256))
    bystanders = [torch.ones(2**19, device="cuda") for _ in range(64)]
    for _ in range(2):
        call[7].fill_(torch.nan), graph.replay()
        assert torch.equal(call[7], wanted) and all(one.eq(1).all() for one in bystanders)


@pytest.mark.parametrize("role", ["decode", pytest.param("prefill", marks=pytest.mark.slow)])
def test_no_load_may_pass_the_wait_for_the_previous_kernel(role):
    chosen = planned(CACHE_ATTENTION.make(role=role, heads=8, kv_heads=2, dim=64, dtype="float16"))
    assert "ld.global.nc" not in nvcc_ptx(chosen)
    assert "TVMBackendAllocWorkspace(" not in chosen.build().mod.inspect_source("ll")


def test_llama_decoding_builds():
    func = CACHE_ATTENTION.make(role="decode", heads=32, kv_heads=8, dim=128, dtype="float16")
    for target in (H100, A100):
        assert_builds(planned(func, target))


@pytest.mark.parametrize(
    "rope, dtype, reason",
    [
        (RopeMode.INLINE, "float16", "the cache rotates its keys inside attention"),
        (RopeMode.NORMAL, "float32", "dtype must be one of float16, bfloat16"),
    ],
)
def test_the_report_says_why_a_function_stays_stock(rope, dtype, reason):
    text = tirsched.report(module(H100, rope, dtype), H100)
    assert f"batch_decode_paged_kv: kept as it is\n  {reason}" in text
