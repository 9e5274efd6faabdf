"""What stock Dlight schedules for us keeps its meaning."""

import pytest
import torch
from support import H100, both_devices, cpu_kernel, imported, relax_main
from tvm import te, tirx, topi

from tirsched.schedules.core.expr import rewrite
from tirsched.schedules.core.stock import stock_schedule


def without_threads(func):
    def serial(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return func.with_body(rewrite(func.body, tirx.For, serial))


ONE_TERM = {
    "sum": (lambda x: topi.sum(x, 1) * 2 + 1, lambda x: x.sum(1) * 2 + 1),
    "max": (lambda x: -topi.max(x, 1), lambda x: -x.amax(1)),
    "argmax": (lambda x: topi.argmax(x, 1).astype("float32") + 1, lambda x: x.argmax(1) + 1.0),
    "layer_norm": (
        lambda x: topi.nn.layer_norm(x, topi.full((1,), "float32", 2), None, [1]) + x,
        lambda x: x,
    ),
    "softmax": (lambda x: topi.nn.softmax(x, 1), lambda x: x.softmax(1)),
}


@pytest.mark.parametrize("name", ONE_TERM)
def test_an_epilogue_stays_out_of_a_reduction_of_one_term(name):
    define, plain = ONE_TERM[name]
    given, x = te.placeholder((6, 1, 5)), torch.randn(6, 1, 5)
    _, sch = stock_schedule(te.create_prim_func([given, define(given)], "int64"), H100)
    cpu_kernel(without_threads(sch.mod["main"]))(x, out := torch.empty_like(plain(x)))
    assert torch.equal(out, plain(x))


@both_devices
def test_reductions_of_one_term_through_the_pipeline(device):
    def body(x):
        return x.sum(1) * 2 + 1, x.amax(1), x.mean(1).exp2().floor()

    x = torch.arange(30.0).view(6, 1, 5) / 7.3
    got = relax_main(imported(body, x), device)(x.to(device))
    assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(got, body(x), strict=True))
