"""Functions on the GPU are as accurate as PyTorch's, in our rules and in stock Dlight's."""

import math

import pytest
import torch
import tvm
from emulator import emulated
from support import H100, both_devices, relax_main, relax_module
from torch.nn import functional as F
from tvm import relax, te, tirx
from tvm.s_tir import dlight

from tirsched import schedules
from tirsched._torch.aten.elements import maximum, minimum
from tirsched.schedules.core.accuracy import libm
from tirsched.schedules.core.stock import Stock

COUNT = 64


def spread(low, high):
    return torch.linspace(low, high, COUNT)


def like(x, value):
    return tirx.const(value, tirx.convert(x).ty.dtype)


def power(x, y):
    """`tirx.power` refuses bfloat16, which TVMScript and passes can still write."""
    return tirx.call_intrin(tirx.convert(x).ty.dtype, "tirx.pow", x, y)


def gelu(x):
    wide = x.astype("float32")
    return wide * (tirx.erf(wide * 0.5**0.5) + 1)


def clamp(x):
    wide = x.astype("float32")
    return minimum(maximum(wide, like(wide, -1)), like(wide, 2))


SIGNED, TINY = spread(-7, 8.75), torch.logspace(-12, -1, COUNT)
ANGLES, WHOLE = 131072 - spread(0, 977), torch.arange(1.0, COUNT + 1)
# The function in TensorIR and in PyTorch, and its one or two inputs.
CASES = {
    "square": (lambda x: power(x, like(x, 2)), lambda x: x**2, SIGNED),
    "cube": (lambda x: power(x, like(x, 3)), lambda x: x**3, SIGNED),
    "fifth": (lambda x: power(x, like(x, -5)), lambda x: x**-5, SIGNED),
    "pow": (power, torch.pow, SIGNED, (WHOLE % 9 - 3) / (1 + WHOLE % 2)),
    "zero to zero": (power, torch.pow, WHOLE * 0, WHOLE % 3 - 1),
    "frequencies": (power, torch.pow, WHOLE * 0 + 5e4, spread(0, 1)),
    "sin": (tirx.sin, torch.sin, ANGLES),
    "cos": (tirx.cos, torch.cos, ANGLES),
    "tan": (tirx.tan, torch.tan, ANGLES),
    "small sin": (tirx.sin, torch.sin, TINY),
    "exp": (tirx.exp, torch.exp, spread(-80, 80)),
    "log": (tirx.log, torch.log, 1 + TINY),
    "log2": (tirx.log2, torch.log2, 1 + TINY),
    "log1p": (tirx.log1p, torch.log1p, TINY),
    "expm1": (lambda x: libm("expm1", x.astype("float32")), torch.expm1, TINY),
    "softplus": (lambda x: tirx.log1p(tirx.exp(x)), F.softplus, spread(-30, 10)),
    "sigmoid": (tirx.sigmoid, torch.sigmoid, spread(-80, 20)),
    "softcap": (lambda x: tirx.tanh(x / like(x, 50)), lambda x: (x / 50).tanh(), SIGNED * 20),
    "small tanh": (tirx.tanh, torch.tanh, torch.logspace(-4, 1, COUNT)),
    "gelu": (gelu, lambda x: 2 * F.gelu(x), spread(-2, 8)),
    "clamp": (clamp, lambda x: x.clamp(-1, 2), torch.where(WHOLE % 7 > 0, SIGNED, math.nan)),
    "huge divisor": (tirx.div, torch.div, SIGNED * 1e37, spread(1e38, 3e38)),
    "whole quotient": (
        lambda a, b: tirx.floor(a / b),
        lambda a, b: (a / b).floor(),
        WHOLE * 3,
        WHOLE,
    ),
}


def element_wise(function, inputs, dtype, width):
    tensors = [te.placeholder((2, width), dtype) for _ in range(inputs)]
    out = te.compute((2, width), lambda i, j: function(*(t[i, j] for t in tensors)).astype(dtype))
    return te.create_prim_func([*tensors, out])


def after_a_product(function, inputs, dtype, rows):
    """The sums are 0, so that the function gets its inputs as they are."""
    x, w = (te.placeholder((n, 16), "float16") for n in (rows, COUNT))
    tensors, k = [te.placeholder((COUNT,), dtype) for _ in range(inputs)], te.reduce_axis((0, 16))
    y = te.compute((rows, COUNT), lambda i, j: te.sum(x[i, k] * w[j, k], k))

    def element(i, j):
        first, *others = (tensor[j] for tensor in tensors)
        return function(first + y[i, j].astype(dtype), *others).astype(dtype)

    return te.create_prim_func([x, w, *tensors, te.compute(y.shape, element)])


PATHS = {
    "rowwise": lambda *case: element_wise(*case, COUNT),
    "stock": lambda *case: element_wise(*case, COUNT),
    "gemv": lambda *case: after_a_product(*case, 1),
    "gemm": lambda *case: after_a_product(*case, 16),
}


def run(func, rules, inputs, device):
    with H100:
        mod = dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": func}))
    kernel = emulated(mod["main"], H100) if device == "cpu" else tvm.compile(mod, H100).mod["main"]
    tensors = [
        torch.zeros([*map(int, p.shape)], dtype=getattr(torch, str(p.dtype)), device=device)
        for p in func.params
    ]
    for tensor, values in zip(tensors[-1 - len(inputs) : -1], inputs, strict=True):
        tensor.copy_(values[: tensor.shape[-1]])
    kernel(*tensors)
    return tensors[-1][-1].cpu(), str(mod["main"].attrs.get("tirsched.chosen", "stock"))


def assert_accurate(got, function, inputs):
    """PyTorch's CUDA functions promise up to 4 units in float32's last place."""
    exact = function(*(x[: len(got)].double() for x in inputs)).to(got.dtype)
    kind = torch.finfo(got.dtype)
    error = kind.eps * (4 if got.dtype == torch.float32 else 1.5)
    torch.testing.assert_close(got, exact, rtol=error, atol=kind.tiny, equal_nan=True)


def drawn():
    """Every function in every path on a GPU; in CI, each in float32 and one path besides."""
    for at, name in enumerate(CASES):
        for place, path in enumerate(PATHS):
            for dtype in ("float32", "bfloat16", "float16"):
                if dtype == "float16" and max(x.abs().max() for x in CASES[name][2:]) > 6e4:
                    continue
                quick = place < 2 if dtype == "float32" else place == (at + len(dtype)) % 4
                yield pytest.param(name, path, dtype, "cuda", marks=pytest.mark.gpu)
                yield from [(name, path, dtype, "cpu")] * quick


@pytest.mark.filterwarnings("error:the .* rule failed")
@pytest.mark.parametrize("name, path, dtype, device", list(drawn()))
def test_each_function_in_each_path(name, path, dtype, device):
    ours, theirs, *inputs = CASES[name]
    inputs = [x.to(getattr(torch, dtype)) for x in inputs]
    func = PATHS[path](ours, len(inputs), dtype)
    got, chosen = run(func, [Stock()] if path == "stock" else schedules.rules(), inputs, device)
    assert path in chosen
    assert_accurate(got, theirs, inputs)


@both_devices
@pytest.mark.parametrize("name", ["pow", "sin", "log", "softcap", "huge divisor"])
def test_fast_math_is_wrong_without_us_in_the_emulator_as_on_the_gpu(name, device):
    ours, theirs, *inputs = CASES[name]
    func = PATHS["stock"](ours, len(inputs), "float32")
    got, _ = run(func, [dlight.gpu.Fallback()], inputs, device)
    with pytest.raises(AssertionError, match="not close"):
        assert_accurate(got, theirs, inputs)


@pytest.mark.gpu
def test_the_tanh_instruction_is_good_enough_for_attentions_softcap():
    """NVIDIA promises 11 bits. With 16, a capped score is closer than 16-bit PyTorch's."""
    x = torch.cat([torch.linspace(-12, 12, 2**20), torch.logspace(-30, 0, 2**20)])
    got, _ = run(
        element_wise(tirx.tanh, 1, "float32", len(x)), [dlight.gpu.Fallback()], [x], "cuda"
    )
    assert ((got - x.double().tanh()) / x.double().tanh()).abs().max() < 2**-16


@both_devices
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "ours, theirs, x",
    [
        (relax.op.nn.softplus, F.softplus, spread(-40, 40)),
        (relax.op.tanh, torch.tanh, TINY),
        (relax.op.sinh, torch.sinh, TINY),
        (relax.op.atanh, torch.atanh, TINY),
        (relax.op.asin, torch.asin, spread(-1, 1)),
        (relax.op.tan, torch.tan, spread(-math.pi, math.pi)),
        (lambda x: relax.op.power(x, relax.const(3, x.ty.dtype)), lambda x: x**3, SIGNED),
    ],
    ids=["softplus", "tanh", "sinh", "atanh", "asin", "tan", "pow"],
)
def test_relax_operators_through_the_pipeline(ours, theirs, x, dtype, device):
    x = x.to(getattr(torch, dtype))
    got = relax_main(relax_module(ours, ((COUNT,), dtype)), device)(x.to(device))
    assert_accurate(got.cpu(), theirs, [x])
