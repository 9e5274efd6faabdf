"""What a decoding step fuses into its GEMVs."""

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
    relax_module,
)
from test_graphs import assert_fuses, fused_main, launches, normal, packed_gate, rms
from test_mlc_formats import weights_of
from tvm import relax, te, tirx

import tirsched
from tirsched._measure.checker import allowed_error, largest_error
from tirsched.schedules.core.choice import pinned
from tirsched.schedules.core.rule import choose
from tirsched.schedules.products.gemv.problem import Diagonal, Mma, Stationary
from tirsched.schedules.products.rule import Products

K = 328


def gate(x, norm, a, b):
    return F.silu(F.linear(y := rms(x, norm), a)) * F.linear(y, b)


def layer_norm(x, scale, shift, w, bias):
    return F.linear(F.layer_norm(x, [K], scale, shift), w, bias)


STEPS = {
    "gate": (gate, [(K,), (37, K), (37, K)]),
    "packed gate": (lambda x, norm, w: packed_gate(rms(x, norm), w), [(K,), (74, K)]),
    "layer norm": (layer_norm, [(K,), (K,), (37, K), (37,)]),
}


@both_devices
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("rows, families", [(1, "GEMV"), (4, "RowWise GEMV")])
def test_one_row_is_normed_in_its_gemv(name, rows, families, device):
    function, shapes = STEPS[name]
    assert_fuses(function, [t / 4 for t in normal((1, rows, K), *shapes)], families, device)


def test_a_norm_that_is_also_returned_stays_apart():
    def both(x, norm, w):
        return (y := rms(x, norm)), F.linear(y, w)

    assert_fuses(both, normal((1, K), (K,), (37, K)), "RowWise GEMV", "cpu")


def test_q_k_and_v_of_one_row_are_one_launch_with_their_norm():
    def parts(x, norm, *weights):
        y = rms(x, norm)
        return torch.cat([F.linear(y, w).view(-1, 32).flip(0) for w in weights])

    tensors = normal((1, K), (K,), (128, K), (64, K), (64, K))
    mod = assert_fuses(parts, tensors, "GEMV RowWise", "cpu")
    assert "folds=1,joined=1" in tirsched.report(mod, H100)


def dense(n, k):
    w = te.placeholder((n, k), "float16")
    return [w], lambda j, r: w[j, r], lambda w: w


def normed_gate(name, rows, n, k, residual="float16", normed=True):
    """A LayerNorm, and then a gated product in one of MLC-LLM's formats or in float16."""
    formats = [weights_of(name, n, k) if name else dense(n, k) for _ in range(2)]
    dtype = str(formats[0][0][-1].dtype)
    x, row = te.placeholder((rows, k), residual if normed else dtype), None

    def total(term, n=None):
        r = te.reduce_axis((0, k))
        if n is None:
            return te.compute((rows,), lambda i: te.sum(term(i, r), r))
        return te.compute((rows, n), lambda i, j: te.sum(term(i, j, r), r))

    if normed:
        mean = total(lambda i, r: x[i, r].astype("float32") / k)
        square = total(lambda i, r: (x[i, r] - mean[i]) * (x[i, r] - mean[i]) / k)
        row = te.compute(
            x.shape, lambda i, r: ((x[i, r] - mean[i]) / te.sqrt(square[i])).astype(dtype)
        )
    row = x if row is None else row
    a, b = (
        total(lambda i, j, r, w=w: row[i, r].astype("float32") * w(j, r).astype("float32"), n)
        for _, w, _ in formats
    )
    out = te.compute(a.shape, lambda i, j: (tirx.tanh(a[i, j] / 64) * b[i, j]).astype(dtype))

    def meaning(x, *rest, exact):
        half = len(rest) // 2
        ws = [formats[0][2](*rest[:half]), formats[1][2](*rest[half:])]
        wide = torch.float64 if exact else ws[0].dtype
        x = F.layer_norm(x.double(), [k], eps=0) if normed else x
        a, b = (x.to(wide) @ w.to(wide).T for w in ws)
        return (a / 64).tanh() * b

    return te.create_prim_func([x, *formats[0][0], *formats[1][0], out]), meaning


def assert_right(device, made, config=None, target=H100, size=1.0):
    func, meaning = made
    x, *weights, out = random_arguments(func, device=device)
    guarded(kernel_on(device, func, target, config))(x := x * size, *weights, out)
    exact, plain = (meaning(x, *weights, exact=one) for one in (True, False))
    assert largest_error(out, exact) <= allowed_error(plain, exact)


@both_devices
@both_targets
@pytest.mark.parametrize(
    "name, k, residual, size",
    [
        (None, 1096, "float16", 1e-3),
        (None, 264, "float32", 1e6),
        ("q4bf16_1", 1056, "bfloat16", 1.0),
        ("q3f16_1", 1320, "float16", 1e4),
    ],
)
def test_the_prologue_at_any_size_of_the_activations(name, k, residual, size, target, device):
    assert_right(device, normed_gate(name, 1, 21, k, residual), None, target, size)


@both_devices
@pytest.mark.parametrize(
    "rows, config",
    [(1, Diagonal(3, 2, 1, 64)), (3, Mma(2, 2, 1, 1, 128)), (8, Stationary(4, 3, 2, 1))],
)
def test_a_gate_on_packed_weights(rows, config, device):
    assert_right(device, normed_gate("q4bf16_1", rows, 45, 672, normed=False), config)


@both_targets
@pytest.mark.parametrize("name", [None, "q4bf16_1"])
def test_a_layers_own_sizes_do_not_spill(name, target):
    assert_builds(planned(normed_gate(name, 1, 14336, 4096, "float32")[0], target))


def test_the_record_of_one_sum_still_applies():
    problem = "gemv:dtype=bfloat16,k=512,m=4,n=64,vector=32,weights=q4g32"
    lookup = pinned({problem: "mma:prefetch=0,registers=72,tiles=2,unroll=1,warps=4"})
    func = normed_gate("q4bf16_1", 4, 64, 512, normed=False)[0]
    assert choose([Products(lookup)], func, H100)[0].config == Mma(4, 2, 1, 0, 72)


def test_a_long_normed_int4_gate_fills_one_wave():
    (choice,) = planned(normed_gate("q4bf16_1", 1, 14336, 4096, "float32")[0]).choices
    assert choice.branch.case.explain(choice.config)["waves"].startswith("1, the last 9")


@both_devices
@pytest.mark.parametrize(
    "name, length, dtype", [("argmax", 4096, "float32"), ("argmin", 4099, "float16")]
)
def test_greedy_sampling_takes_the_first_extreme(name, length, dtype, device):
    sign, draws = 1 if name == "argmax" else -1, torch.Generator().manual_seed(0)
    logits = torch.randn(4, length, generator=draws).to(getattr(torch, dtype))
    logits[0, [77, 90, 3000]], logits[1, -1], logits[2] = 9 * sign, 9 * sign, -sign * torch.inf
    mod = relax_module(
        lambda x: getattr(relax.op, name)(x, -1, keepdims=True), ((4, length), dtype)
    )
    assert [family for _, family in launches(mod)] == ["RowWise"] * (2 + (length % 128 > 0))
    got = fused_main(mod, device)(logits.to(device))
    assert got.cpu().tolist() == getattr(logits, name)(-1, keepdim=True).tolist()
