"""One product over several weight tensors: side by side, or as a gate and its value."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    H100,
    assert_builds,
    both_devices,
    both_targets,
    guarded,
    kernel_on,
    planned,
    random_arguments,
)
from tvm import te, tirx, topi

from tirsched._measure.checker import allowed_error, largest_error
from tirsched.schedules.core.choice import pinned
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.rule import choose
from tirsched.schedules.products.gemm.problem import Mma, Wgmma
from tirsched.schedules.products.gemv import problem as gemv
from tirsched.schedules.products.rule import Products

DTYPE, ROWS = "float16", tirx.Var("rows", "int64")


def weights(widths, k, layout):
    return [te.placeholder((n, k) if layout == "nk" else (k, n), DTYPE) for n in widths]


def product(x, w, layout):
    return topi.nn.matmul(x, w, out_dtype="float32", transpose_b=layout == "nk")


def plain(x, w, layout):
    return x @ (w.T if layout == "nk" else w)


def side_by_side(m, widths, k, layout):
    """The second part has no bias, as Whisper's keys have none."""
    x, ws = te.placeholder((m, k), DTYPE), weights(widths, k, layout)
    biases = [te.placeholder((n,), DTYPE) for n in (widths[0], *widths[2:])]
    zeros = te.compute((widths[1],), lambda j: tirx.const(0, DTYPE))
    bias = topi.concatenate([biases[0], zeros, *biases[1:]], 0)
    sums = product(x, topi.concatenate(ws, int(layout == "kn")), layout)
    out = te.compute(
        sums.shape, lambda i, j: (sums[i, j] + bias[j].astype("float32")).astype(DTYPE)
    )

    def meaning(x, *rest):
        ws, (first, *others) = rest[: len(widths)], rest[len(widths) :]
        parts = zip(ws, [first, first.new_zeros(()), *others], strict=True)
        return torch.cat([plain(x, w, layout) + bias for w, bias in parts], 1)

    return te.create_prim_func([x, *ws, *biases, out]), meaning


def gated(m, widths, k, layout, rounded=True):
    x, ws = te.placeholder((m, k), DTYPE), weights(widths[-1:] * 2, k, layout)
    bias = te.placeholder(widths[-1:], DTYPE)
    gate, up = (product(x, w, layout) for w in ws)

    def element(i, j):
        a, b = gate[i, j] + bias[j].astype("float32"), up[i, j]
        a, b = (one.astype(DTYPE).astype("float32") if rounded else one for one in (a, b))
        return (a * tirx.sigmoid(a) * b).astype(DTYPE)

    def meaning(x, gate, up, bias):
        return F.silu(plain(x, gate, layout) + bias) * plain(x, up, layout)

    return te.create_prim_func([x, *ws, bias, te.compute(gate.shape, element)]), meaning


def unrounded_gate(*sizes):
    return gated(*sizes, rounded=False)


def assert_right(device, made, counts, target=H100, config=None):
    func, meaning = made
    kernel = guarded(kernel_on(device, func, target, config))
    for rows in counts:
        *inputs, out = random_arguments(func, {"rows": rows}, device)
        kernel(*inputs, out)
        exact = meaning(*(tensor.double() for tensor in inputs))
        assert largest_error(out, exact) <= allowed_error(meaning(*inputs), exact)


TILES = {
    "deferred": Wgmma(128, 128, 2, 2, cluster_rows=2, defer=1),
    "beside": Wgmma(64, 128, 1, 2, cluster_columns=2, prefetch=1),
    "mma": Mma(64, 128, 32, 2, 2, 3),
}


@both_devices
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(
    "make, layout",
    [
        (side_by_side, "nk"),
        (side_by_side, "kn"),
        (gated, "nk"),
        (gated, "kn"),
        (unrounded_gate, "nk"),
    ],
)
def test_each_tile_with_ragged_edges(make, layout, tile, device):
    assert_right(device, make(140, (128, 128, 72), 72, layout), [140], config=TILES[tile])


@both_devices
@pytest.mark.parametrize("make", [side_by_side, gated])
@pytest.mark.parametrize(
    "rows, config", [(1, gemv.Diagonal(2, 2, 2, 64)), (5, gemv.Mma(2, 2, 1, 1, 128))]
)
def test_a_few_rows_get_a_gemv(make, rows, config, device):
    assert_right(device, make(rows, (64, 64, 21), 328, "nk"), [rows], config=config)


@both_devices
def test_a_gate_of_an_odd_width(device):
    assert_right(device, gated(20, (21,), 64, "nk"), [20])


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize("layout", ["nk", "kn"])
@pytest.mark.parametrize("make", [side_by_side, gated])
def test_any_number_of_rows(make, layout, target):
    assert_right("cuda", make(ROWS, (896, 128, 1096), 520, layout), [1, 9, 100, 700, 5000], target)


@both_targets
@pytest.mark.parametrize("make", [side_by_side, gated])
def test_a_layers_own_sizes_copy_each_weight_and_do_not_spill(make, target):
    chosen = planned(make(4096, (4096, 1024, 1024), 4096, "nk")[0], target)
    assert chosen.choices[0].branch.case.problem.tma
    assert_builds(chosen)


def test_no_tile_lies_across_two_weights():
    (choice,) = planned(side_by_side(512, (192, 64, 64), 64, "nk")[0]).choices
    assert {config.columns for config in choice.branch.case.candidates()} == {16, 32, 64}


def test_two_sums_of_different_inputs_are_declined():
    x, y, *ws = weights([64] * 4, 64, "nk")
    out, reasons = topi.multiply(product(x, ws[0], "nk"), product(y, ws[1], "nk")), []
    assert not choose([Products()], te.create_prim_func([x, y, *ws, out]), H100, reasons)
    assert reasons == ["its two sums are not products of one input"]


@pytest.mark.parametrize("make, width", [(side_by_side, 256), (gated, 128)])
def test_the_record_of_its_widest_part_still_applies(make, width):
    lookup = pinned({f"gemm:dtype=float16,k=64,m=512,n={width}": encode(TILES["deferred"])})
    (choice,) = choose([Products(lookup)], make(512, (256, 128, 128), 64, "nk")[0], H100)
    assert choice.config == TILES["deferred"]
