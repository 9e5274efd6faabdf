import pytest
import tvm
from support import H100, both_targets, relax_module
from tvm import relax
from tvm.s_tir import dlight
from user_functions import legalized

import tirsched
from tirsched._toolchain import compile_source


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
    assert {kind for kind in ("gemv", "gemm") if f'"kind":"{kind}"' in chosen} == kinds
    assert '"layout":"kn"' not in chosen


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
