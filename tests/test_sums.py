"""Every reduction that passes through the pipeline accumulates in float32."""

import pytest
import torch
import tvm
from support import H100, both_devices, builds_for_a_gpu, relax_main, relax_module
from torch.nn import functional as F
from tvm import relax, te
from tvm.relax import op

import tirsched

HALF, BRAIN = "float16", "bfloat16"


def own_sum(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute((x.shape[0],), lambda i: te.sum(x[i, k], k))


def in_te(x):
    return relax.BlockBuilder.current().emit_te(own_sum, x)


def ones_like_a_row(x):
    return op.ones(x.ty.shape.values[-1:], x.ty.dtype)


def scattered(x):
    ids, base = op.zeros(x.ty.shape, "int64"), op.zeros((1,), x.ty.dtype)
    return op.scatter_elements(base, ids, x, 0, "add")


# The operator in Relax and in PyTorch, its type, and its inputs' shapes.
CASES = {
    "sum": (op.sum, torch.sum, HALF, (4096,)),
    "column sums": (lambda x: op.sum(x, 0), lambda x: x.sum(0), BRAIN, (3000, 24)),
    "mean over tokens": (lambda x: op.mean(x, 1), lambda x: x.mean(1), BRAIN, (2, 1500, 40)),
    "mean over pixels": (
        lambda x: op.mean(x, [2, 3]),
        lambda x: x.mean((2, 3)),
        HALF,
        (1, 3, 112, 112),
    ),
    "mean of all": (op.mean, torch.mean, HALF, (64, 4096)),
    "variance": (lambda x: op.variance(x, 1), lambda x: x.var(1, correction=0), HALF, (2, 70000)),
    "prod": (lambda x: op.prod(x, 1), lambda x: x.prod(1), BRAIN, (3, 100)),
    "softmax": (op.nn.softmax, lambda x: x.softmax(-1), BRAIN, (2, 100000)),
    "log_softmax": (op.nn.log_softmax, lambda x: x.log_softmax(-1), HALF, (2, 100000)),
    "cumsum": (lambda x: op.cumsum(x, 1), lambda x: x.cumsum(1), HALF, (2, 4096)),
    "scatter": (scattered, lambda x: x.sum(0, True), HALF, (4096,)),
    "pool": (
        lambda x: op.nn.adaptive_avg_pool2d(x, 1),
        lambda x: x.mean((2, 3), True),
        HALF,
        (1, 2, 224, 224),
    ),
    "layer_norm": (
        lambda x: op.nn.layer_norm(x, ones_like_a_row(x), ones_like_a_row(x), -1),
        lambda x: F.layer_norm(x, x.shape[-1:]) + 1,
        BRAIN,
        (3, 5001),
    ),
    "group_norm": (
        lambda x, w: op.nn.group_norm(x, w, w, 2, 1, [2]),
        lambda x, w: F.group_norm(x, 2, w, w),
        HALF,
        (1, 4, 50000),
        (4,),
    ),
    "instance_norm": (
        lambda x, w: op.nn.instance_norm(x, w, w, 1, [2]),
        lambda x, w: F.instance_norm(x, weight=w, bias=w),
        HALF,
        (2, 3, 50000),
        (3,),
    ),
    "matmul": (op.matmul, torch.matmul, HALF, (20, 4096), (4096, 24)),
    "dot": (op.matmul, torch.matmul, BRAIN, (4096,), (4096,)),
    "conv": (op.nn.conv2d, F.conv2d, HALF, (1, 256, 5, 5), (4, 256, 3, 3)),
    "einsum": (
        lambda a, b: op.einsum([a, b], "ijk,ljk->il"),
        lambda a, b: torch.einsum("ijk,ljk->il", a, b),
        BRAIN,
        (3, 50, 50),
        (4, 50, 50),
    ),
    "own function": (in_te, lambda x: x.sum(1), HALF, (3, 4096)),
}


def inputs_of(dtype, shapes):
    generator = torch.Generator().manual_seed(0)
    values = (1.5 + torch.randn(shape, generator=generator) / 8 for shape in shapes)
    return [x.to(getattr(torch, dtype)) for x in values]


def assert_rounded_once(got, exact):
    """The slack is float32's own error, summed in order."""
    error = torch.finfo(got.dtype).eps / 2 + 3e-4
    torch.testing.assert_close(got.double(), exact, rtol=error, atol=1e-4 * exact.abs().max())


@both_devices
@pytest.mark.parametrize("name", CASES)
def test_each_reduction(name, device):
    ours, theirs, dtype, *shapes = CASES[name]
    mod, inputs = (
        relax_module(ours, *((shape, dtype) for shape in shapes)),
        inputs_of(dtype, shapes),
    )
    got = relax_main(mod, device)(*(x.to(device) for x in inputs))
    assert_rounded_once(got.cpu(), theirs(*(x.double() for x in inputs)))
    assert device == "cuda" or builds_for_a_gpu(mod)


@both_devices
def test_a_symbolic_count(device):
    mod = relax_module(lambda x: op.mean(x, 1), ((2, tvm.tirx.Var("n", "int64")), HALF))
    (x,) = inputs_of(HALF, [(2, 70000)])
    assert_rounded_once(relax_main(mod, device)(x.to(device)).cpu(), x.double().mean(1))


def test_constants_are_folded_in_float32_too():
    (x,) = inputs_of(HALF, [(3, 4096)])
    mod = relax_module(lambda y: y + in_te(relax.const(x.numpy())), ((3,), HALF))
    assert_rounded_once(relax_main(mod, "cpu")(torch.zeros(3).half()), x.double().sum(1))


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_a_short_row_is_still_one_kernel_of_ours(name):
    report = tirsched.report(relax_module(CASES[name][0], ((100, 768), BRAIN)), H100)
    assert report.count(": tirsched RowWise") == 1 and "stock" not in report
