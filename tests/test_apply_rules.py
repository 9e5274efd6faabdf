"""The one pass, inside a pipeline of the shape that MLC-LLM's has."""

import threading

import pytest
import torch
import tvm
import tvm_ffi
from support import H100, both_devices, cuda_sources, relax_module
from test_kv_cache import LLVM, assert_like_stock, forking, module, sliding
from tvm import relax, te, tirx
from tvm.relax.backend.cuda import pipeline as cuda
from tvm.runtime.disco import ThreadedSession
from tvm.s_tir import dlight

import tirsched
from tirsched.schedules.core.rule import CHOSEN

FUSION = ("LegalizeOps", "AnnotateTIROpPattern", "FoldConstant", "FuseOps", "FuseTIR")


def fused(mod, target):
    passes = [getattr(relax.transform, name)() for name in FUSION]
    with target:
        return tvm.transform.Sequential([tirx.transform.BindTarget(target), *passes])(mod)


def compiled(mod, target):
    """`mod` has been through `apply_rules`."""
    stock = dlight.gpu.Matmul(), dlight.gpu.Reduction(), dlight.gpu.Fallback()
    passes = [dlight.ApplyDefaultSchedule(*stock)] if target.kind.name == "cuda" else []
    passes += [*cuda.dataflow_lower_passes(target), *cuda.finalize_passes(target)]
    with target:
        return tvm.compile(mod, target, relax_pipeline=tvm.transform.Sequential(passes))


def chosen(mod):
    functions = mod.functions.values()
    return [str(f.attrs[CHOSEN][0]).partition(":")[0] for f in functions if CHOSEN in f.attrs]


def feed_forward(x, up, down):
    return relax.op.linear(relax.op.nn.silu(relax.op.linear(x, up)), down)


SHAPES = [(40, 256), (512, 256), (256, 512)]


def layer(function=feed_forward):
    return relax_module(function, *((shape, "float16") for shape in SHAPES))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_layer(device):
    mod = tirsched.apply_rules(H100)(fused(layer(), H100))
    assert chosen(mod).count("gemm") == 2
    executable = compiled(mod, H100)
    assert "wgmma" in "".join(cuda_sources(executable))
    if device == "cuda":
        x, up, down = (torch.randn(shape, device=device).div(4).half() for shape in SHAPES)
        got = relax.VirtualMachine(executable, tvm.cuda())["main"](x, up, down)
        wanted = torch.nn.functional.silu(x.double() @ up.double().T) @ down.double().T
        assert (torch.from_dlpack(got) - wanted).norm() < 2**-9 * wanted.norm()


def test_a_shard_keeps_our_kernels_around_its_collective():
    def shard(*tensors):
        return relax.op.nn.relu(relax.op.ccl.allreduce(feed_forward(*tensors)))

    mod = tirsched.apply_rules(H100)(fused(layer(shard), H100))
    assert chosen(mod).count("gemm") == 2
    assert "runtime.disco.allreduce" in compiled(mod, H100).as_text()


@both_devices
def test_two_shards_on_disco_workers(device, tmp_path):
    """TVM's wheel has no collectives for threads, so the workers meet in Python."""

    def shard(*tensors):
        return relax.op.nn.relu(relax.op.ccl.allreduce(feed_forward(*tensors)))

    # TVM looks for Disco's functions before it has loaded them.
    tvm_ffi.init_ffi_api("runtime.disco", "tvm.runtime.disco._ffi_api")
    parts, barrier = {}, threading.Barrier(2, timeout=60)

    @tvm.register_global_func("runtime.disco..allreduce", override=True)
    def allreduce(send, kind, in_group, receive):
        parts[threading.get_ident()] = send.numpy()
        barrier.wait()
        receive.copyfrom(sum(parts.values()))

    target, place = H100 if device == "cuda" else LLVM, tvm.device(device)
    mod = tirsched.apply_rules(target)(fused(layer(shard), target))
    compiled(mod, target).export_library(library := str(tmp_path / "shard.so"))
    torch.manual_seed(0)
    (x, _), ups, downs = (torch.randn(2, *shape).div(4).half() for shape in SHAPES)
    session, tensors = ThreadedSession(2), []
    for shards in ([x, x], ups, downs):
        tensors.append(session.empty(tuple(shards[0].shape), "float16", place))
        for worker, own in enumerate(shards):
            tensors[-1].debug_copy_from(worker, own.numpy())
    result = session.load_vm_module(library, place)["main"](*tensors)
    wanted = (
        (torch.nn.functional.silu(x.double() @ ups.double().mT) @ downs.double().mT).sum(0).relu()
    )
    for worker in (0, 1):
        got = torch.from_numpy(result.debug_get_from_remote(worker).numpy())
        # On a CPU, stock TVM's products sum in float16.
        assert (got - wanted).norm() < (2**-9 if device == "cuda" else 2**-6) * wanted.norm()


def test_reshapes_and_what_the_rules_decline_stay_as_they_are():
    x = te.placeholder((64, 32), "float16")
    k = te.reduce_axis((0, 64))
    outputs = {
        "view": te.compute((2048,), lambda i: x[i // 32, i % 32]),
        "columns": te.compute((32,), lambda j: te.max(x[k, j], k)),
    }
    functions = {n: te.create_prim_func([x, y]) for n, y in outputs.items()}
    mod = tvm.IRModule({n: f.without_attr("global_symbol") for n, f in functions.items()})
    tvm.ir.assert_structural_equal(tirsched.apply_rules(H100)(mod), mod)


@pytest.mark.slow
def test_the_cache_on_a_cpu():
    mod = tirsched.apply_rules(LLVM)(fused(module(LLVM), LLVM))
    assert sum("tirsched.kernel" in f.attrs for f in mod.functions.values()) == 7
    executable = compiled(mod, LLVM)
    for steps in (forking, sliding):
        assert_like_stock(executable, tvm.cpu(), {}, steps)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_cache_for_a_gpu(device):
    apply = tirsched.apply_rules(H100)
    mod = apply(fused(module(H100), H100))
    assert sum(kernel.endswith("attention") for kernel in chosen(mod)) == 7
    tvm.ir.assert_structural_equal(apply(mod), mod)
    if device == "cuda":
        assert_like_stock(compiled(mod, H100), tvm.cuda(), {}, forking)


@pytest.mark.parametrize(
    "options, message",
    [({"target": "metal"}, "target must be cuda or llvm"), ({"tf32": 1}, "tf32 must be")],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        tirsched.apply_rules(**{"target": H100} | options)
