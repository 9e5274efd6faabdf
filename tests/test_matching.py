"""What the rules take and decline, and that a description means what its function does."""

import pytest
import torch
import tvm
from support import H100, both_targets, cpu_kernel, planned, random_arguments, source_of
from tvm import relax, s_tir, te, tirx, topi
from tvm.s_tir import dlight
from user_functions import PRODUCTS, dequantised, half_accumulator, legalized

from tirsched import schedules, tir_kernels
from tirsched._measure.peers.dlight import expert_bound_gemv
from tirsched.schedules.analysis.product.match import match_product
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex


def described(func):
    """`func` rebuilt from its description alone: each output element from its own float32 sum."""
    product, total = match_product(func), blocks.buffer("total", [1], "float32", "local")
    b, i, j, k = map(blocks.index_var, "bijk")
    x, w = (ex.cast("float32", product.at(side, b, i, j, k)) for side in (product.x, product.w))
    update = tirx.BufferStore(total, total[0] + x * w, [0])
    body = blocks.sequence(
        [
            tirx.BufferStore(total, ex.cast("float32", 0), [0]),
            tirx.For(k, ex.i64(0), product.depth.size, tirx.ForKind.SERIAL, update),
            product.store(b, i, j, total[0]),
        ]
    )
    for axis, axes in ((j, product.columns), (i, product.rows), (b, product.batch)):
        body = tirx.For(axis, ex.i64(0), axes.size, tirx.ForKind.SERIAL, body)
    return blocks.with_body(func, body, [total])


def problem_of(func):
    return planned(func).choices[0].branch.case.problem


@pytest.mark.parametrize("m", [1, 3, None])
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_description_means_what_the_function_does(product, m):
    func, meaning = product(m, 24, 64)
    *inputs, out = random_arguments(func, {"m": 5}, "cpu")
    cpu_kernel(described(func))(*inputs, out)
    exact = meaning(*(t.double() if t.is_floating_point() else t for t in inputs))
    assert (out - exact).abs().max() <= 4 * torch.finfo(out.dtype).eps * exact.abs().max()


@both_targets
@pytest.mark.parametrize("product", PRODUCTS)
def test_users_functions_reach_cuda(product, target):
    assert "__global__" in source_of(planned(product(1, 328, 256)[0], target))


def test_fused_work_leaves_the_problem_as_it_is():
    assert problem_of(half_accumulator(1, 64, 128)[0]) == problem_of(tir_kernels.gemv(n=64, k=128))
    assert problem_of(dequantised(1, 64, 128)[0]) == problem_of(tir_kernels.gemv_q4(n=64, k=128))
    assert str(problem_of(tir_kernels.gemv_q4(n=64, k=128)).weights) == "q4g32"


@pytest.mark.parametrize("kernel, extra", [("moe_gemv", {}), ("moe_gemv_q4", {"group": 32})])
def test_mlc_expert_form_is_our_problem_and_guards_its_ids(kernel, extra):
    arguments = {"experts": 3, "top_k": 3, "n": 16, "k": 64, "dtype": "float16", **extra}
    theirs, ours = expert_bound_gemv(arguments), getattr(tir_kernels, kernel)(**arguments)
    assert problem_of(theirs) == problem_of(ours)
    *inputs, out = random_arguments(ours, device="cpu")
    inputs[-1][0] = torch.tensor([-(2**31), 2, 2**31 - 1])
    expected = out.clone()
    cpu_kernel(described(theirs))(*inputs, out)
    cpu_kernel(ours)(*inputs, expected)
    assert torch.equal(out, expected) and out[1].any() and not out[[0, 2]].any()


def _reduction(element, dtype="float16", k=64, finish=None):
    x, w = te.placeholder((k,), dtype), te.placeholder((32, k), dtype)
    r = te.reduce_axis((0, k))
    y = te.compute((32,), lambda j: element(x[r], w[j, r], r))
    return te.create_prim_func([x, w, *(finish(y) if finish else [y])])


def _dot(a, b, r):
    return te.sum(a * b, r)


def _already_split():
    sch = s_tir.Schedule(tir_kernels.gemv(n=64, k=64))
    sch.split(sch.get_loops("sum")[-1], [None, 8])
    return sch.mod["main"]


nn = relax.op.nn
DECLINED = {
    "conv2d": lambda: legalized(nn.conv2d, (1, 8, 9, 9), (4, 8, 3, 3)),
    "pointwise conv2d": lambda: legalized(nn.conv2d, (1, 64, 1, 1), (32, 64, 1, 1)),
    "depthwise conv1d": lambda: legalized(
        lambda x, w: nn.conv1d(x, w, groups=64), (1, 64, 4), (64, 1, 4)
    ),
    "softmax down columns": lambda: legalized(lambda x: nn.softmax(x, 0), (4, 63)),
    "sums of short rows": lambda: legalized(lambda x: relax.op.sum(x, 1), (4, 16)),
    "max of products": lambda: _reduction(lambda a, b, r: te.max(a * b, r)),
    "sum of sums": lambda: _reduction(lambda a, b, r: te.sum(a + b, r)),
    "integers": lambda: _reduction(_dot, "int32"),
    "float64": lambda: _reduction(_dot, "float64"),
    "symbolic k": lambda: _reduction(_dot, k=tirx.Var("k", "int64")),
    "two outputs": lambda: _reduction(_dot, finish=lambda y: [y, topi.exp(y)]),
    "gated halves": lambda: _reduction(
        _dot, finish=lambda y: [te.compute((16,), lambda j: y[j] * y[j + 16])]
    ),
    "sliced": lambda: _reduction(_dot, finish=lambda y: [te.compute((16,), lambda j: y[j])]),
    "broadcast": lambda: _reduction(
        _dot, finish=lambda y: [te.compute((2, 32), lambda i, j: y[j])]
    ),
    "already split": _already_split,
    "no blocks": lambda: tirx.PrimFunc([], tirx.Evaluate(0)),
}


@pytest.mark.parametrize("name", DECLINED)
def test_other_functions_are_declined(name):
    assert [rule.apply(DECLINED[name](), H100, False) for rule in schedules.rules()] == [
        None
    ] * len(schedules.rules())


@pytest.mark.parametrize("target", ["llvm", {"kind": "cuda", "arch": "sm_75"}])
def test_other_targets_are_declined(target):
    mod = tvm.IRModule({"main": tir_kernels.gemv(n=64, k=64)})
    with tvm.target.Target(target):
        assert (
            "tirx.is_scheduled"
            not in dlight.ApplyDefaultSchedule(*schedules.rules())(mod)["main"].attrs
        )


def test_the_product_on_which_stock_gemv_raises_is_taken():
    assert "__global__" in source_of(planned(legalized(relax.op.matmul, (9, 1, 1), (9, 1, 64))))
