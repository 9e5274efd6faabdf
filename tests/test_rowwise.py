"""The row-wise rule: norms, element-wise work, and the paged cache's rotation and append."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    A100,
    H100,
    assert_builds,
    both_devices,
    both_targets,
    guarded,
    kernel_on,
    planned,
    random_arguments,
)
from tvm import relax, te, tirx, topi
from tvm.relax.frontend.nn.llm import _page_kernels, position_embedding
from user_functions import legalized

from tirsched._measure.checker import allowed_error, largest_error
from tirsched.schedules.core.rule import choose
from tirsched.schedules.rowwise.rule import RowWise

nn, ROWS = relax.op.nn, tirx.Var("rows", "int64")


def computed(element, shape, *shapes, dtype="float16"):
    inputs = [te.placeholder(one, dtype) for one in shapes]
    return te.create_prim_func([*inputs, te.compute(shape, lambda i, j: element(i, j, *inputs))])


def rms_norm(width, dtype):
    func = legalized(lambda x, w: nn.rms_norm(x, w, -1), (ROWS, width), (width,), dtype=dtype)
    return func, lambda x, w: F.rms_norm(x, [width], w, 1e-5)


def layer_norm(width, dtype):
    dtype = dtype.removeprefix("b")  # TVM has none in bfloat16
    shapes = (2, ROWS, width), (width,), (width,)
    func = legalized(lambda x, w, b: nn.layer_norm(x, w, b, -1), *shapes, dtype=dtype)
    return func, lambda x, w, b: F.layer_norm(x, [width], w, b)


def softmax(width, dtype):
    return legalized(nn.softmax, (ROWS, width), dtype=dtype), lambda x: x.softmax(-1)


def broadcast(width, dtype):
    func = legalized(relax.op.multiply, (ROWS, 1, width), (3, 1), dtype=dtype)
    return func, torch.mul


def shifted(width, dtype):
    """Loads that only their conditions keep in bounds, and a choice that depends on a value."""

    def element(i, j, x, y):
        before = tirx.if_then_else(tirx.all(i > 0, j >= 8), x[i - 1, j - 8], tirx.const(0, dtype))
        return tirx.if_then_else(x[i, j] > 0, y[i, j], before)

    def meaning(x, y):
        return torch.where(x > 0, y, F.pad(x, (8, 0, 1, 0))[:-1, :-8])

    return computed(element, *[(ROWS, width + 8)] * 3, dtype=dtype), meaning


def transposed(width, dtype):
    def element(i, j, x, y):
        return tirx.if_then_else(j > 0, x[j - 1, i], y[i, j]) * y[i, j]

    def meaning(x, y):
        return torch.cat([y[:, :1], x.T], 1) * y

    return computed(element, (ROWS, width), (width - 1, ROWS), (ROWS, width), dtype=dtype), meaning


def open_width(rows, dtype):
    return legalized(nn.softmax, (rows, ROWS), dtype=dtype), lambda x: x.softmax(-1)


FUNCTIONS = [rms_norm, layer_norm, softmax, broadcast, shifted]


def assert_right(device, make, width, dtype, counts, target=H100):
    func, meaning = make(width, dtype)
    kernel = guarded(kernel_on(device, func, target))
    for rows in counts:
        *inputs, out = random_arguments(func, {"rows": rows}, device)
        kernel(*inputs, out)
        exact = meaning(*(tensor.double() for tensor in inputs))
        allowed = allowed_error(meaning(*inputs), exact)
        if dtype == "float32":  # TVM's fast exp and division are right to a few last places
            allowed = 4e-6 * float(exact.abs().max())
        assert largest_error(out, exact) <= allowed


@pytest.mark.parametrize(
    "make, width, dtype",
    [
        (rms_norm, 1064, "float16"),
        (layer_norm, 24, "float32"),
        (softmax, 328, "bfloat16"),
        (broadcast, 40, "bfloat16"),
        (shifted, 24, "float16"),
        (rms_norm, 100, "bfloat16"),
        (layer_norm, 197, "float16"),
        (shifted, 22, "float32"),
        (broadcast, 3, "float16"),
    ],
)
def test_emulated(make, width, dtype):
    assert_right("cpu", make, width, dtype, [1, 7])


@both_devices
@pytest.mark.parametrize(
    "make, width, dtype, counts",
    [
        (transposed, 70, "bfloat16", [1, 67]),
        (transposed, 5, "float32", [9]),
        (open_width, 2, "float16", [1, 257, 8200]),
        (softmax, 16392, "float32", [1]),
    ],
)
def test_transposes_and_rows_of_any_length(make, width, dtype, counts, device):
    assert_right(device, make, width, dtype, counts)


@both_devices
@pytest.mark.parametrize("dtype", ["int8", "int64", "float64"])
def test_other_types(dtype, device):
    func = legalized(relax.op.subtract, (5, 24), (24,), dtype=dtype)
    x, y, out = (
        torch.randint(50, shape, device=device).to(getattr(torch, dtype))
        for shape in ((5, 24), (24,), (5, 24))
    )
    guarded(kernel_on(device, func))(x, y, out)
    assert torch.equal(out, x - y)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "width, dtype, target",
    [
        (8, "float16", H100),
        (328, "float32", A100),
        (5120, "bfloat16", H100),
        (16384, "float16", H100),
        (1500, "bfloat16", A100),
        (50257, "float16", H100),
    ],
    ids=lambda value: None if isinstance(value, int | str) else value.attrs["arch"],
)
@pytest.mark.parametrize("make", FUNCTIONS)
def test_on_the_gpu(make, width, dtype, target):
    assert_right("cuda", make, width, dtype, [1, 6, 1001], target)


@both_targets
def test_a_norm_builds(target):
    assert_builds(planned(rms_norm(4096, "bfloat16")[0], target))


@both_devices
@pytest.mark.parametrize("spreads", [True, False])
def test_the_caches_rotary_embedding(device, spreads, monkeypatch):
    func = position_embedding.llama_rope_with_position_map(1e4, 1.0, 32, 3, 1, "float16", {}, 16)
    qkv = torch.randn(9, 5, 32, generator=torch.Generator().manual_seed(0)).half().to(device)
    positions = torch.arange(9, dtype=torch.int32, device=device) * 7
    outputs = [qkv.new_full((9, heads, 32), torch.nan) for heads in (3, 1, 1)]
    few, many = (chosen := planned(func.with_attr("global_symbol", "main"))).choices
    assert (few.branch.case.function.vector, many.branch.case.function.vector) == (1, 8)
    assert [chosen.kernel_for([[tokens, 5, 32]])[0] for tokens in (9, 2000)] == [0, 1]
    monkeypatch.setattr("tirsched.schedules.rowwise.rule._rotates", lambda _: spreads)
    kernel = kernel_on(device, chosen.func)
    kernel(qkv, positions, *outputs, 0)
    assert torch.equal(torch.cat(outputs, 1), qkv)
    kernel(qkv, positions, *outputs, 1)
    exact = qkv.double()
    angles = positions[:, None, None] * 1e4 ** -(torch.arange(8, device=device).double() / 8)
    turned = torch.complex(exact[:, :4, :8], exact[:, :4, 8:16]) * torch.exp(1j * angles)
    exact[:, :4, :16] = torch.cat([turned.real, turned.imag], -1)
    assert ((torch.cat(outputs, 1) - exact).abs() <= 2**-11 * exact.abs() + 1e-4).all()


@pytest.mark.gpu
def test_the_caches_append_skips_tokens_without_a_place():
    func = _page_kernels._kv_cache_transpose_append(2, 32, "float16")
    k, v = torch.randn(2, 3, 2, 32, device="cuda").half()
    pages = k.new_zeros(3, 2, 2, 16, 32)
    expected = pages.clone()
    expected[2, :, :, 1], expected[0, :, :, 5] = (torch.stack([k[t], v[t]]) for t in (0, 2))
    places = torch.tensor([33, -1, 5], dtype=torch.int32, device="cuda")
    kernel_on("cuda", func.with_attr("global_symbol", "main"))(pages, k, v, places)
    assert torch.equal(pages, expected)


SHAPE = (16, 16)
DECLINED = {
    "along each row": lambda: legalized(lambda x: nn.softmax(x, 0), SHAPE),
    "rows are short": lambda: legalized(lambda x: relax.op.sum(x, 1), SHAPE, dtype="float32"),
    "has effects": lambda: computed(
        lambda i, j, x: tirx.call_extern("float16", "f", x[i, j]), SHAPE, SHAPE
    ),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_other_functions_are_declined_with_a_reason(reason):
    reasons = []
    assert not choose([RowWise()], DECLINED[reason](), H100, reasons)
    assert reason in reasons[0]


def test_a_chain_that_doubles_with_each_stage_is_declined():
    x = y = te.placeholder(SHAPE, "float32")
    for _ in range(40):
        y = topi.multiply(y, y)
    assert not choose([RowWise()], te.create_prim_func([x, y]), H100)


@both_devices
@pytest.mark.parametrize("shape", [(5, 3, 200), (1, 33), (20000,)])
def test_a_reduction_alone(shape, device):
    x = torch.randn(shape, device=device)
    for reduce, meaning in ((relax.op.max, torch.amax), (relax.op.mean, torch.mean)):
        func = legalized(partial(reduce, axis=-1), shape, dtype="float32")
        guarded(kernel_on(device, func))(x, out := x.new_full(shape[:-1], torch.nan))
        torch.testing.assert_close(out, meaning(x.double(), -1).float())


@both_devices
@pytest.mark.parametrize("heads, dim, vector", [(4, 32, 8), (3, 48, 8), (5, 12, 2)])
def test_a_norm_across_heads_with_their_rotation(heads, dim, vector, device):
    rows, width, half = 3, heads * dim, dim // 2
    x, weight, sines = (
        te.placeholder(s, "float32") for s in ((rows, width), (width,), (rows, dim))
    )
    r = te.reduce_axis((0, width))
    squares = te.compute((rows,), lambda i: te.sum(x[i, r] * x[i, r], r))

    def rotated(h, i, d):
        def normed(at):
            return x[i, h * dim + at] * te.rsqrt(squares[i]) * weight[h * dim + at]

        return normed(d) + sines[i, d] * tirx.if_then_else(
            d < half, -normed(d + half), normed(d - half)
        )

    func = te.create_prim_func([x, weight, sines, te.compute((heads, rows, dim), rotated)])
    assert planned(func).choices[0].branch.case.function.vector == vector
    x, weight, sines, out = random_arguments(func, device=device)
    guarded(kernel_on(device, func))(x, weight, sines, out)
    y = (F.normalize(x.double()) * weight).view(rows, heads, dim).transpose(0, 1)
    exact = y + sines * torch.cat([-y[..., half:], y[..., :half]], -1)
    torch.testing.assert_close(out.double(), exact, rtol=1e-5, atol=1e-7)
