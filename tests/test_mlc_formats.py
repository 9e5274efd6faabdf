"""Products and the activation quantiser in the forms that MLC-LLM gives them, at any row count."""

import pytest
import torch
import tvm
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
from test_apply_rules import chosen, compiled, fused
from tvm import relax, te, tirx

import tirsched
from tirsched._measure.checker import allowed_error, largest_error

FP8, AWQ_ORDER = "float8_e4m3fn", [0, 4, 1, 5, 2, 6, 3, 7]
# Bits, the group, whether the words lie [k, n], and the type.
GROUPED = {
    "q3f16_1": (3, 40, False, "float16"),
    "q3f16_0": (3, 40, True, "float16"),
    "q4f16_0": (4, 32, True, "float16"),
    "q4bf16_0": (4, 32, True, "bfloat16"),
    "q4bf16_1": (4, 32, False, "bfloat16"),
}
FORMATS = [*GROUPED, "awq", "fp8"]


def field(word, place, bits, dtype):
    return (word >> (place * bits).astype("uint32") & tirx.const(2**bits - 1, "uint32")).astype(
        dtype
    )


def fields(words, bits, order):
    """The same, by PyTorch, along the last axis."""
    shifts = torch.tensor(order, device=words.device) * bits
    return (words.view(torch.int32)[..., None] >> shifts & 2**bits - 1).flatten(-2)


def weights_of(name, n, k):
    """The tensors, a weight in TensorIR, and all weights in PyTorch."""
    if name == "fp8":
        w = te.placeholder((n, k), FP8)
        scales = te.placeholder((-(-n // 128), -(-k // 128)), "float32")
        return (
            [w, scales],
            lambda j, r: w[j, r].astype("bfloat16") * scales[j // 128, r // 128].astype("bfloat16"),
            lambda w, s: (
                w.bfloat16()
                * s.bfloat16().repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)[:, :k]
            ),
        )
    if name == "awq":
        words, zeros = (te.placeholder((rows, n // 8), "uint32") for rows in (k, k // 128))
        scales = te.placeholder((k // 128, n), "float16")

        def element(j, r):
            level, zero = (
                field(word, j % 8 % 2 * 4 + j % 8 // 2, 4, "float16")
                for word in (words[r, j // 8], zeros[r // 128, j // 8])
            )
            return (level - zero) * scales[r // 128, j]

        def every(words, zeros, scales):
            levels = fields(words, 4, AWQ_ORDER) - fields(zeros, 4, AWQ_ORDER).repeat_interleave(
                128, 0
            )
            return (levels * scales.repeat_interleave(128, 0)).T

        return [words, zeros, scales], element, every
    bits, group, turned, dtype = GROUPED[name]
    each, groups, order, zero = 32 // bits, -(-k // group), -1 if turned else 1, 2 ** (bits - 1) - 1
    words = te.placeholder((n, groups * 4)[::order], "uint32")
    scales = te.placeholder((n, groups)[::order], dtype)

    def element(j, r):
        level = field(words[(j, r // each)[::order]], r % each, bits, dtype)
        return (level - tirx.const(zero, dtype)) * scales[(j, r // group)[::order]]

    def every(*tensors):
        words, scales = (t.T.contiguous() if turned else t for t in tensors)
        return ((fields(words, bits, range(each)) - zero) * scales.repeat_interleave(group, 1))[
            :, :k
        ]

    return [words, scales], element, every


def product(name, m, n, k):
    tensors, element, every = weights_of(name, n, k)
    w = te.compute((n, k), element)
    x, r = te.placeholder((m, k), w.dtype), te.reduce_axis((0, k))
    out = te.compute((m, n), lambda i, j: te.sum(x[i, r] * w[j, r], r))
    return te.create_prim_func([*tensors, x, out]), every


def assert_right(func, every, kernel, device, sizes=None):
    *stored, x, out = random_arguments(func, sizes, device)
    guarded(kernel)(*stored, x, out)
    exact = x.double() @ every(*stored).double().T
    assert largest_error(out, exact) <= allowed_error(x @ every(*stored).T, exact)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("m", [1, 20, 130])
def test_in_the_emulator(name, m):
    func, every = product(name, m, 72, 256)
    problem = planned(func).choices[0].branch.case.problem
    assert problem.weights.packed or (problem.tma and m > 96)
    assert_right(func, every, kernel_on("cpu", func), "cpu")


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize("name", FORMATS)
def test_one_build_serves_any_row_count(name, target):
    func, every = product(name, tirx.Var("m", "int64"), 1096, 1152)
    kernel = kernel_on("cuda", func, target)
    for m in (1, 3, 8, 9, 17, 96, 97, 300, 2100):
        assert_right(func, every, kernel, "cuda", {"m": m})


@pytest.mark.slow
@both_targets
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("m", [1, 8, 32, 1024])
def test_nothing_spills(name, m, target):
    assert_builds(planned(product(name, m, 4096, 4096)[0], target))


def quantised(x):
    *rows, width = x.shape
    r = te.reduce_axis((0, 128))

    def size(*at):
        column = at[-1] * 128 + r
        value = tirx.max(te.abs(x(*at[:-1], column).astype("float32")), 1e-10)
        return te.max(tirx.if_then_else(column < width, value, tirx.min_value("float32")), r)

    def level(*at):
        value = x(*at).astype("float32") / scales(*at[:-1], at[-1] // 128)
        return tirx.max(tirx.min(value, 448.0), -448.0).astype(FP8)

    largest = te.compute((*rows, width // 128), size)
    scales = te.compute(largest.shape, lambda *at: largest(*at) / 448.0)
    return [te.compute(x.shape, level), scales]


def quantised_by_pytorch(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / groups.new_tensor(448)
    return (groups / scales).flatten(-2).to(torch.float8_e4m3fn), scales[..., 0]


@both_devices
@both_targets
def test_the_activation_quantiser(target, device):
    x = te.placeholder((tirx.Var("m", "int64"), 1, 384), "bfloat16")
    func = te.create_prim_func([x, *quantised(x)])
    assert planned(func, target).choices[0].branch.case.function.vector == 8
    x = torch.randn(5, 1, 384, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[1] = 0
    wanted = quantised_by_pytorch(x)
    got = [torch.full_like(one, torch.nan, device=device) for one in wanted]
    kernel_on(device, func, target)(x.to(device), *got)
    assert all(torch.equal(a.cpu().float(), b.float()) for a, b in zip(got, wanted, strict=True))


@both_devices
def test_the_call_into_triton_becomes_our_product(device):
    m, n, k = tirx.Var("m", "int64"), 256, 384

    def layer(x, w, w_scales):
        levels, scales = (pair := relax.BlockBuilder.current().emit_te(quantised, x))[0], pair[1]
        numbers = map(relax.prim_value, (n, k, 128, 128, 64, 128, 128, 32, 4, 3))
        arguments = [levels, w, scales, w_scales, *numbers]
        name, result = "mlc.triton.w8a8_block_fp8_matmul", relax.TensorType((m, n), "bfloat16")
        return relax.call_dps_packed(name, arguments, result)

    mod = relax_module(layer, ((m, k), "bfloat16"), ((n, k), FP8), ((2, 3), "float32"))
    mod = tirsched.apply_rules(H100)(fused(mod, H100))
    assert sorted(chosen(mod)) == ["gemm", "rowwise"] and "triton" not in mod["main"].script()
    if device == "cuda":
        x, w = (
            torch.randn(40, k).bfloat16().cuda(),
            torch.randn(n, k).to(torch.float8_e4m3fn).cuda(),
        )
        w_scales, (levels, scales) = torch.rand(2, 3).cuda(), quantised_by_pytorch(x)
        got = relax.VirtualMachine(compiled(mod, H100), tvm.cuda())["main"](x, w, w_scales)
        left = levels.double() * scales.repeat_interleave(128, 1)
        wanted = left @ (w.double() * torch.kron(w_scales, w_scales.new_ones(128, 128))).T
        assert (torch.from_dlpack(got) - wanted).norm() < 2**-8 * wanted.norm()
