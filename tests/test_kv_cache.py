"""Our functions inside TVM's own cache object, beside the stock ones."""

import functools
import math
import re

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from support import (
    A100,
    H100,
    assert_builds,
    both_devices,
    both_targets,
    builds_for_a_gpu,
    cpu_kernel,
    kernel_on,
    nvcc_ptx,
    one_in,
    planned,
    slow_for_a100,
)
from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache

import tirsched
from tirsched._relax.cache import replace_cache_attention
from tirsched._relax.calls import LEFT
from tirsched._relax.stock_attention import buildable, merge_arguments, stock_arguments
from tirsched._report import kernels_of
from tirsched.schedules.attention.rule import Flash
from tirsched.schedules.core.labels import label_of, verified_label
from tirsched.schedules.core.rule import choose
from tirsched.tir_kernels._attention.cache import CACHE_ATTENTION
from tirsched.tir_kernels._attention.merge import MERGE_STATES

HEADS, KV_HEADS, DIM = 4, 2, 32
LLVM = tvm.target.Target("llvm")


WINDOW = 40


class OneLayer(nn.Module):
    """The second of two, since TVM's cache wants the first to be without a window."""

    def __init__(self, target, rope, dtype, kind, scaling, rotary_dim):
        self.target, self.rope, self.dtype, self.rotary_dim = target, rope, dtype, rotary_dim
        self.kind, self.scaling = kind, dict(scaling)

    def create(self, slides: tirx.Var):
        layers = relax.ShapeExpr([0, 2]), 2
        sizes = HEADS, KV_HEADS, DIM, DIM, 0, 0
        rotation = self.rope, 1, 10000, self.scaling, relax.prim_value(0), self.rotary_dim
        limits = 8, 8192, 1024, 16, slides
        return TIRPagedKVCache(
            ["mha", self.kind], *limits, *layers, *sizes, *rotation, False, self.dtype, self.target,
            layer_sliding_window_size=WINDOW,
        )  # fmt: skip

    def attend(self, qkv: nn.Tensor, cache: PagedKVCache):
        return cache.attention_with_fused_qkv(1, qkv, HEADS, 0.3)


@functools.cache
def module(target, rope=RopeMode.NORMAL, dtype="float16", kind="mha", scaling=(), rotary_dim=DIM):
    qkv = nn.spec.Tensor([1, "tokens", HEADS + 2 * KV_HEADS, DIM], dtype)
    bare = {"$": {"param_mode": "none", "effect_mode": "none"}}
    spec = {
        "create": {"slides": int, **bare},
        "attend": {"qkv": qkv, "cache": nn.spec.Object(PagedKVCache), **bare},
    }
    mod = OneLayer(target, rope, dtype, kind, scaling, rotary_dim).export_tvm(spec)[0]
    if target is LLVM:  # there, TVM hands the cache each tree function in the other's place
        mod["create"] = tvm_ffi.structural_map(mod["create"], (relax.Call, with_trees_swapped))
    return mod


def with_trees_swapped(call):
    given = list(call.args)
    if len(given) > 22:
        given[21], given[22] = given[22], given[21]
        return relax.Call(call.op, given, call.attrs, call.ty_args, ret_ty=call.ty)
    return call


class Driver:
    """Runs a cache, and keeps every attention output."""

    def __init__(self, executable, device, slides):
        self.model, self.device = relax.VirtualMachine(executable, device), device
        self.cache = self.model["create"](tvm_ffi.Shape([slides]))
        self.random, self.outputs = np.random.default_rng(0), []

    def do(self, verb, *arguments):
        shapes = (tvm_ffi.Shape(a) if isinstance(a, list) else a for a in arguments)
        tvm.get_global_func(f"vm.builtin.{verb}")(self.cache, *shapes)

    def forward(self, lengths, *parents):
        self.do("kv_state_begin_forward", list(lengths), list(lengths.values()), *parents)
        shape = (1, sum(lengths.values()), HEADS + 2 * KV_HEADS, DIM)
        qkv = tvm.runtime.tensor(self.random.normal(size=shape).astype("float16"), self.device)
        self.outputs.append(self.model["attend"](qkv, self.cache).numpy())
        self.do("kv_state_end_forward")


def forking(cache, longest):
    cache.forward({0: 1, 1: 1})
    cache.do("kv_state_add_sequence", 2)
    cache.forward({2: 3, 0: 2})  # one has nothing cached, so its row of the paged part is empty
    cache.do("kv_state_fork_sequence", 0, 3, -1), cache.do("kv_state_fork_sequence", 0, 4, 20)
    cache.forward({0: 1, 3: 1, 4: 1})
    cache.do("kv_state_remove_sequence", 1), cache.do("kv_state_popn", 3, 1)
    cache.forward({3: longest + 25, 2: 1})
    cache.forward({2: 1, 3: 1})


def growing(cache, longest):
    for lengths in ({0: 1, 1: 1}, {1: 9}, {0: 3, 1: 1}, {1: longest}, {0: 1, 1: 1}, {1: 5, 0: 50}):
        cache.forward(lengths)


def sliding(cache, longest):
    for sequence, window, sinks in ((0, longest + 3, 18), (1, 20, 2)):
        cache.do("attention_kv_cache_enable_sliding_window_for_seq", sequence, window, sinks)
    growing(cache, longest)


def speculating(cache, longest):
    """A tree that comes whole, and then one that grows over several calls."""
    wide = [(node - 1) // 3 for node in range(min(longest, 250))]
    cache.forward({0: 7, 1: len(wide)}, [-1, 0, 0, 1, 1, 2, 2, *wide])
    cache.do("attention_kv_cache_commit_accepted_token_tree_nodes", [0, 1], [5, 7])
    cache.forward({0: 1, 1: 1})
    cache.forward({0: 3, 1: 3}, [-1, 0, 0, -1, -1, 1])
    cache.forward({0: 1, 1: 1}, [2, 0])
    cache.forward({0: 1, 1: 1}, [1, 2])


SCALINGS = {
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "llama4": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"factor": 4.0, "beta_fast": 32, "beta_slow": 1},
    "gptj": {},
}
INLINE = {"rope": RopeMode.INLINE}


def scaled(kind):
    return (
        *{"rope_type": kind, "original_max_position_embeddings": 128, **SCALINGS[kind]}.items(),
    )


# How the cache is made, what it goes through, and the functions that it must then call.
USES = {
    "forks": ({}, forking, "ragged prefill decode"),
    "sinks": ({"rope": RopeMode.NONE}, sliding, "ragged sliding_prefill sliding_decode"),
    "layers": ({"kind": "mha_sliding"}, growing, "ragged sliding_prefill sliding_decode"),
    "sinks, rotated inside": ({}, sliding, "ragged sliding_prefill sliding_decode"),
    "forks, rotated inside": (INLINE | {"scaling": scaled("llama3")}, forking, "prefill decode"),
    "trees": ({}, speculating, "ragged decode tree_ragged tree_prefill"),
}
each_use = pytest.mark.parametrize("use", USES)


def conversation(executable, device, steps=forking, longest=45):
    cache = Driver(executable, device, slides=int(steps is sliding))
    cache.do("kv_state_add_sequence", 0), cache.do("kv_state_add_sequence", 1)
    cache.forward({0: longest, 1: 16})
    steps(cache, longest)
    return np.concatenate(cache.outputs, axis=1).astype("float32")


@functools.cache
def built(ours, **options):
    mod = module(LLVM, **options).clone()
    if ours:
        return tvm.compile(mod, LLVM, relax_pipeline=tirsched.pipeline(LLVM))

    def mended(branch):
        """TVM's CPU loops leave the running maximum unset while the first keys are hidden."""
        if branch.else_case is None:
            return branch
        hidden = tirx.SeqStmt([branch.else_case, branch.then_case])
        return tirx.IfThenElse(branch.condition, branch.then_case, hidden)

    def within(load):
        """They also read in front of the tree, for the keys that precede it."""
        return tirx.BufferLoad(load.source, [tirx.max(at, 0) for at in load.indices])

    for name, repair in {
        "batch_prefill_paged_kv_cpu_sliding_window": (tirx.IfThenElse, mended),
        "tree_attn_paged_kv_cpu": (tvm.ir.TensorLoad, within),
    }.items():
        mod[name] = tvm_ffi.structural_map(mod[name], repair)
    return tvm.compile(mod, LLVM)


def assert_like_stock(executable, device, options, steps, longest=45):
    wanted = conversation(built(False, **options), tvm.cpu(), steps, longest)
    got = conversation(executable, device, steps, longest)
    # Both sides round each part's output, and the merged one, to float16.
    np.testing.assert_allclose(got, wanted, atol=2**-9, rtol=2**-9, equal_nan=False)


ROLES = [
    "ragged",
    "prefill",
    "decode",
    "sliding_prefill",
    "sliding_decode",
    "tree_prefill",
    "tree_ragged",
]


def replaced(mod, target):
    """By role."""
    labels = {f: verified_label(f, CACHE_ATTENTION) for f in kernels_of(mod, target).values()}
    return {label.arguments["role"]: func for func, label in labels.items() if label}


@pytest.mark.parametrize("use", one_in(3, USES))
def test_plain_functions(use):
    options, steps, _ = USES[use]
    assert replaced(module(LLVM, **options), LLVM).keys() == {*ROLES}
    assert_like_stock(built(True, **options), tvm.cpu(), options, steps)


@pytest.mark.parametrize("use", one_in(6, USES))
@slow_for_a100
def test_emulated_schedules(use, target):
    """The cache lives on the CPU, and calls back into the emulator."""
    (options, steps, roles), called = USES[use], set()
    mod = module(LLVM, **options).clone()
    ours = replaced(mod, LLVM)

    @functools.cache
    def kernel(role):
        called.add(role)
        return kernel_on("cpu", ours[role].with_attr("global_symbol", "main"), target)

    def call(role, *arguments):
        kernel(role)(
            *(a if isinstance(a, int | float) else torch.from_dlpack(a) for a in arguments)
        )

    def create_emulated(*arguments):
        backends = (["tirx", functools.partial(call, role)] for role in ROLES)
        create = tvm.get_global_func("vm.builtin.paged_attention_kv_cache_create")
        return create(*arguments[:15], *backends, *arguments[22:])

    tvm.register_global_func("test.create_emulated", create_emulated, override=True)
    mod["create"] = tvm_ffi.structural_map(
        mod["create"], (relax.ExternFunc, lambda _: relax.ExternFunc("test.create_emulated"))
    )
    assert_like_stock(tvm.compile(mod, LLVM), tvm.cpu(), options, steps)
    assert called >= {*roles.split()}


@pytest.mark.gpu
@both_targets
@each_use
def test_on_the_gpu(use, target):
    options, steps, _ = USES[use]
    passes = tirsched.pipeline(target)
    executable = tvm.compile(module(target, **options), target, relax_pipeline=passes)
    assert_like_stock(executable, tvm.cuda(), options, steps, longest=400)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCALINGS)
def test_each_rotary_scaling_inside_attention(kind):
    options = INLINE | {"scaling": scaled(kind)}
    assert replaced(module(LLVM, **options), LLVM).keys() == {*ROLES}
    assert_like_stock(built(True, **options), tvm.cpu(), options, growing)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("rotary_dim", [DIM, DIM // 2])
def test_only_copies_stay_stock_with_any_rotary_scaling(kind, rotary_dim):
    assert left_to_stock(module(H100, scaling=scaled(kind), rotary_dim=rotary_dim)) == []


@both_devices
@pytest.mark.parametrize("kind", one_in(2, [*SCALINGS, "longrope"]))
@pytest.mark.parametrize("rotary_mode", one_in(2, [1, 0]))
def test_decoding_rotates_as_stock_does(kind, rotary_mode, device):
    """TVM can make no whole cache with longrope. The pages are a view, as with disaggregation."""
    scaling = {"rope_type": kind, "original_max_position_embeddings": 128}
    scaling |= SCALINGS.get(kind, {"max_position_embeddings": 2048})
    sizes = (
        KV_HEADS,
        HEADS,
        DIM,
        "float16",
        False,
        kv_cache._prepare_yarn_rope_scaling(scaling, 1e4),
    )
    with H100:
        given = stock_arguments(kv_cache._attention_decode(*sizes, H100), None)
    func = CACHE_ATTENTION.make(**given, pooled=True)
    ours, theirs = (decode_arguments([40, 17], place) for place in (device, "cpu"))
    for arguments in (ours, theirs):
        arguments[5] += 3
        arguments[6] += 50
        arguments[9] = rotary_mode
    if device == "cuda":
        pool = torch.cat([ours[1][:1], ours[1]])
        ours[1] = tvm.runtime.from_dlpack(pool)._create_view(ours[1].shape, None, pool[0].nbytes)
    kernel_on(device, func)(*ours)
    stock = buildable(kv_cache._attention_decode_cpu(*sizes))
    cpu_kernel(stock.with_attr("global_symbol", "main"))(*theirs)
    torch.testing.assert_close(ours[7].cpu(), theirs[7], atol=2**-9, rtol=2**-9)


@both_devices
@pytest.mark.parametrize("heads, dim", [(3, 40), (16, 512)])
def test_the_merge_of_partial_results(heads, dim, device):
    with H100:
        given = merge_arguments(kv_cache._merge_state_inplace(heads, dim, "float16", H100))
    func, generator = MERGE_STATES.make(**given), torch.Generator().manual_seed(0)
    outs = torch.randn(2, 5, heads, dim, generator=generator).half()
    lses = torch.randn(2, 5, heads, generator=generator) * 4
    lses[1, 0] = -5e4  # a part without keys
    parts = (lses.double() * math.log(2)).softmax(0)
    for kernel, place in ((cpu_kernel(func), "cpu"), (kernel_on(device, func), device)):
        tensors = [t[side].clone().to(place) for side in (0, 1) for t in (outs, lses)]
        kernel(*tensors)
        torch.testing.assert_close(tensors[0].cpu(), (outs * parts[..., None]).sum(0).half())
        torch.testing.assert_close(tensors[1].cpu(), lses.double().exp2().sum(0).log2().float())


class LatentLayer(nn.Module):
    """As DeepSeek's: new tokens attend to each other as they are, and to the cache absorbed."""

    HEADS, LATENT, ROPE, KEY, VALUE = 16, 512, 64, 192, 128

    def __init__(self, target):
        self.target = target

    def create(self, slides: tirx.Var):
        sizes = self.HEADS, 1, self.LATENT + self.ROPE, self.LATENT, self.KEY, self.VALUE
        rotation = RopeMode.NONE, 1, 10000, {}, relax.prim_value(0), self.ROPE
        limits = 8, 2048, 1024, 16, slides, relax.ShapeExpr([0, 1]), 1
        return TIRPagedKVCache("mla", *limits, *sizes, *rotation, False, "float16", self.target)

    def attend(self, q: nn.Tensor, new: nn.Tensor, cache: PagedKVCache):
        cache = cache.append_mla_kv(0, new)
        return *cache.cross_attention(0, q, self.LATENT, 0.07), cache


@functools.cache
def latent_module(target):
    width, bare = 576, {"$": {"param_mode": "none", "effect_mode": "none"}}
    q, new = (nn.spec.Tensor([1, "tokens", n, width], "float16") for n in (LatentLayer.HEADS, 1))
    attend = {"q": q, "new": new, "cache": nn.spec.Object(PagedKVCache), **bare}
    return LatentLayer(target).export_tvm({"create": {"slides": int, **bare}, "attend": attend})[0]


def test_only_copies_stay_stock_in_a_latent_cache():
    assert replaced(latent_module(H100), H100).keys() == {"ragged", "latent_prefill"}
    assert left_to_stock(latent_module(H100)) == []


@pytest.mark.gpu
@both_targets
def test_a_latent_cache_beside_the_stock_one(target):
    def outputs(executable):
        cache = Driver(executable, tvm.cuda(), slides=0)
        cache.do("kv_state_add_sequence", 0), cache.do("kv_state_add_sequence", 1)
        for step, lengths in enumerate([{0: 700, 1: 5}, {0: 1, 1: 1}, {1: 40, 0: 3}, {0: 1, 2: 1}]):
            if step == 3:
                cache.do("kv_state_fork_sequence", 0, 2, -1)
            cache.do("kv_state_begin_forward", list(lengths), list(lengths.values()))
            shapes = ((1, sum(lengths.values()), n, 576) for n in (LatentLayer.HEADS, 1))
            arrays = (cache.random.normal(size=shape).astype("float16") for shape in shapes)
            tensors = (tvm.runtime.tensor(array, tvm.cuda()) for array in arrays)
            out, lse, _ = cache.model["attend"](*tensors, cache.cache)
            cache.do("kv_state_end_forward")
            yield from (out.numpy(), lse.numpy()) if step else ()  # at first nothing is cached

    mod = latent_module(target)
    ours = tvm.compile(mod, target, relax_pipeline=tirsched.pipeline(target))
    stock = tvm.compile(mod, target, relax_pipeline=relax.get_default_pipeline(target))
    for got, wanted in zip(outputs(ours), outputs(stock), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2**-9, rtol=2**-9, equal_nan=False)


def left_to_stock(mod):
    verdicts = re.findall(r"^(\w+): (?:stock|kept).*", tirsched.report(mod, H100), re.M)
    return [name for name in verdicts if not re.search("copy|debug", name)]


def test_an_edited_function_stays_as_it_is():
    mod, name = module(H100).clone(), "batch_decode_paged_kv"

    def doubled(store):
        value = store.value * 2 if store.buffer.name == "lse" else store.value
        return tirx.BufferStore(store.buffer, value, store.indices)

    mod[name] = mod[name].with_body(
        tvm_ffi.structural_map(mod[name].body, (tirx.BufferStore, doubled))
    )
    with H100:
        swapped = replace_cache_attention()(mod)
    assert tvm_ffi.structural_equal(swapped[name].body, mod[name].body)
    assert label_of(swapped["batch_prefill_paged_kv"]) and not label_of(swapped[name])
    assert "it is not the function that TVM's cache makes" in swapped[name].attrs[LEFT]


@both_devices
def test_ragged_prefill_with_a_value_head_of_its_own(device):
    """As MLA has it for new tokens."""
    stock = kv_cache._attention_prefill_ragged(2, 2, 48, 32, "float16", {}, H100)
    with H100:
        func = CACHE_ATTENTION.make(**stock_arguments(stock, None))
    q, k, v = (torch.randn(90, 2, dim).half() for dim in (48, 48, 32))
    offsets, zeros = torch.tensor([0, 70, 90]).int(), torch.zeros(90).int()
    outputs = torch.full_like(v, torch.nan), torch.empty(90, 2)
    tensors = [t.to(device) for t in (q, offsets, k, v, offsets, zeros, zeros[:2], *outputs)]
    kernel = planned(func).build().mod["main"] if device == "cuda" else kernel_on("cpu", func)
    kernel(*tensors, 1, 0, 1.0, 1e4, 0.3)
    for rows in (slice(70), slice(70, 90)):
        parts = (t[rows].transpose(0, 1).double() for t in (q, k, v))
        wanted = torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True, scale=0.3)
        got = tensors[7][rows].transpose(0, 1).cpu().double()
        torch.testing.assert_close(got, wanted, atol=2**-9, rtol=2**-9)


@pytest.mark.slow
@both_targets
@pytest.mark.parametrize("role", ROLES[3:])
def test_windows_and_trees_build_without_spills(role, target):
    window = {"window": 1024} if role == "sliding_prefill" else {}
    sizes = {"heads": 32, "kv_heads": 8, "dim": 128, "dtype": "float16"}
    assert_builds(planned(CACHE_ATTENTION.make(role=role, **sizes, **window), target))


@both_targets
@pytest.mark.parametrize("role", ROLES)
def test_the_widest_heads_get_a_kernel(role, target):
    """As Gemma-3 has them."""
    window = {"window": 512} if role == "sliding_prefill" else {}
    func = CACHE_ATTENTION.make(role=role, heads=4, kv_heads=1, dim=256, dtype="float16", **window)
    assert choose([Flash()], func, target)


@pytest.mark.slow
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


def test_the_report_says_why_a_function_stays_stock():
    text = tirsched.report(module(H100, dtype="float32"), H100)
    assert "batch_decode_paged_kv: kept as it is\n  dtype must be one of float16, bfloat16" in text
