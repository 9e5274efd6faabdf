import math

import pytest
import torch
import tvm
from support import (
    A100,
    H100,
    both_devices,
    both_targets,
    builds_for_a_gpu,
    relax_main,
    relax_module,
    require_form,
)
from tvm import relax
from tvm.relax.op import matmul
from tvm.s_tir import dlight
from user_functions import legalized

import tirsched
from tirsched import relax_ops, schedules, tir_kernels
from tirsched._plan import cuda_source
from tirsched._toolchain import compile_source
from tirsched.schedules.core.expr import rewrite


def module(body, *shapes):
    return relax_module(body, *((shape, "float16") for shape in shapes))


def kernels(mod):
    return [
        f
        for f in mod.functions.values()
        if isinstance(f, tvm.tirx.PrimFunc) and "tirx.is_scheduled" in f.attrs
    ]


@both_targets
@pytest.mark.parametrize(
    "rows, kinds", [(1, {"gemv"}), (300, {"gemm"}), ("tokens", {"gemv", "gemm"})]
)
def test_a_linear_layer_is_one_kernel_with_no_transpose(rows, kinds, target):
    rows = tvm.tirx.Var(rows, "int64") if isinstance(rows, str) else rows
    mod = module(
        lambda x, w, b: relax.op.nn.silu(relax.op.linear(x, w, b)),
        (1, rows, 256),
        (512, 256),
        (512,),
    )
    (kernel,) = kernels(tirsched.pipeline(target)(mod))
    chosen = " ".join(kernel.attrs["tirsched.chosen"])
    assert {kind for kind in ("gemv", "gemm") if f"{kind}:" in chosen} == kinds
    assert "layout=kn" not in chosen


def test_a_stock_rule_that_raises_passes_its_function_on():
    def depthwise(x, w):
        return relax.op.nn.conv1d(x, w, padding=(3, 3), groups=64)

    shapes = (1, 64, 4), (64, 1, 4)
    with H100, pytest.raises(AssertionError):
        dlight.gpu.GEMV().apply(legalized(depthwise, *shapes), H100, False)
    mod = module(depthwise, *shapes)
    (kernel,) = kernels(tirsched.pipeline(H100)(mod))
    assert "tirsched.chosen" not in kernel.attrs
    assert tvm.compile(mod, H100, relax_pipeline=tirsched.pipeline(H100))


def test_the_header_of_stock_tensor_core_kernels_is_found():
    assert compile_source("#include <mma.h>\n__global__ void kernel() {}", 80).cubin


def test_other_targets_are_refused():
    with pytest.raises(ValueError, match="target must be cuda or llvm"):
        tirsched.pipeline("vulkan")


T = relax.op.permute_dims


@both_devices
@pytest.mark.parametrize(
    "ours, theirs, shapes",
    [
        (lambda x: matmul(x, T(x)), lambda x: x @ x.T, [(20, 32)]),
        (lambda x, w: shared_transpose(x, w), lambda x, w: x @ w.T + w.T, [(16, 16), (16, 16)]),
        (lambda x, w: matmul(x, T(w)), lambda x, w: x @ w.permute(2, 1, 0), [(3, 4, 8), (5, 8, 3)]),
        (lambda x, w: matmul(x, T(w, [0, -1, -2])), lambda x, w: x @ w.mT, [(8,), (3, 5, 8)]),
        (lambda x, w: matmul(x, T(w, [0, 2, 1])), lambda x, w: x @ w.mT, [(2, 1, 9, 8), (3, 5, 8)]),
        (lambda x, w: matmul(x, T(w)), lambda x, w: x @ w, [(4, 8), (8,)]),
    ],
    ids=["gram", "two users", "default axes", "vector", "broadcast", "one axis"],
)
def test_products_with_any_transpose(ours, theirs, shapes, device):
    tensors = [(torch.arange(math.prod(s)) * 7 % 11 - 5).view(s).half() for s in shapes]
    got = relax_main(module(ours, *shapes), device)(*(t.to(device) for t in tensors))
    assert torch.equal(got.cpu(), theirs(*tensors))
    assert device == "cuda" or builds_for_a_gpu(module(ours, *shapes))


def shared_transpose(x, w):
    columns = relax.BlockBuilder.current().emit(T(w))
    return matmul(x, columns) + columns


TURING = tvm.target.Target({**A100.export(), "arch": "sm_75", "tag": ""})
HEADS = (1, 9, 2, 16)


def test_an_older_gpu_gets_stock_kernels():
    mod = module(lambda q: relax.op.nn.attention(q, q, q), HEADS)
    assert builds_for_a_gpu(mod, TURING)


def test_our_kernel_on_an_older_gpu_is_an_error():
    mod = module(lambda q: relax_ops.attention(q, q, q), HEADS)
    with pytest.raises(ValueError, match=r"attention gets no GPU kernel: .* sm_80 or newer"):
        builds_for_a_gpu(mod, TURING)


@pytest.mark.parametrize("keeps_label", [True, False])
def test_an_edited_kernel_is_an_error(keeps_label):
    mod = module(lambda q: relax_ops.attention(q, q, q), HEADS)
    edited = rewrite(mod["attention"], tvm.tirx.Max, lambda node: tvm.tirx.Min(node.a, node.b))
    mod["attention"] = edited if keeps_label else edited.without_attr("tirsched.kernel")
    with pytest.raises(ValueError, match="attention gets no GPU kernel"):
        builds_for_a_gpu(mod)


@both_devices
def test_compiling_inside_the_scope_of_a_detected_h100(device):
    if device == "cuda":
        require_form(H100)
    target = tvm.target.Target({**H100.export(), "arch": "sm_90", "tag": ""})
    with target:
        mod = tvm.IRModule({"main": tir_kernels.gemm(m=128, n=128, k=128)})
        library = tvm.compile(dlight.ApplyDefaultSchedule(*schedules.rules())(mod), target)
        source = cuda_source(library)
        assert "wgmma" in source and tvm.get_global_func("tvm_callback_cuda_compile")(source)
    if device == "cuda":
        x, out = torch.eye(128, device=device).half(), torch.empty(128, 128, device=device).half()
        library.mod["main"](x, x, out)
        assert torch.equal(out, x)
