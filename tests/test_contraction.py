"""The contraction rule, on TVM's own convolutions and on einsums, against PyTorch in float64."""

import pytest
import torch
import tvm
from emulator import emulated
from support import (
    A100,
    H100,
    both_devices,
    both_targets,
    builds_for_a_gpu,
    cuda_source,
    guarded,
    imported,
    relax_main,
    require_form,
    slow_for_a100,
)
from torch.nn import functional as F
from tvm import te, tirx, topi
from tvm.s_tir import dlight

import tirsched
from tirsched import schedules
from tirsched._measure.checker import allowed_error, largest_error
from tirsched._toolchain import compile_source
from tirsched.schedules.contraction.rule import Contraction
from tirsched.schedules.core.calibration import CONTRACTION
from tirsched.schedules.core.choice import Stored
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.rule import choose
from tirsched.schedules.core.targets import gpu_for
from tirsched.schedules.products.rule import Products

pytestmark = pytest.mark.filterwarnings("error:the .* rule failed")
SIZES = {"n": 70, "k": 136, "h": 7}  # of the symbolic axes


def einsum(text, sizes, wide="float32", swapped=False):
    inputs, output = text.split("->")

    def define(*tensors):
        summed = {
            c: te.reduce_axis((0, sizes[c]), c)
            for c in dict.fromkeys(inputs)
            if c not in f"{output},"
        }

        def element(*index):
            at = dict(zip(output, index, strict=True)) | summed
            pairs = zip(tensors, inputs.split(","), strict=True)
            factors = [t[tuple(at[c] for c in letters)].astype(wide) for t, letters in pairs]
            return te.sum(factors[swapped] * factors[not swapped], list(summed.values()))

        return te.compute([sizes[c] for c in output], element)

    shapes = [[sizes[c] for c in letters] for letters in inputs.split(",")]
    return define, lambda *tensors: torch.einsum(text, *tensors), shapes


def nhwc(x, w, **options):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), **options).permute(0, 2, 3, 1)


def padded_inside(x, w):
    """Its padding is a branch within the product, and its sum has 16 bits."""
    r, c, zero = te.reduce_axis((0, 3)), te.reduce_axis((0, 24)), tirx.const(0, x.dtype)

    def element(i, o):
        inside = tirx.all(i + r >= 1, i + r < 51)
        return te.sum(w[r, c, o] * tirx.if_then_else(inside, x[i + r - 1, c], zero), [c, r])

    return te.compute((50, 40), element)


def silu(y):
    return (y * topi.sigmoid(y)).astype("float16")


n, k, h = (te.var(name, "int64") for name in "nkh")
CASES = {
    "whole tiles": einsum("ik,jk->ij", {"i": 128, "j": 64, "k": 320}),
    "both transposed": einsum("ki,kj->ij", {"i": 64, "j": 128, "k": 192}),
    "transposed and ragged": einsum("ki,jk->ji", {"i": 72, "j": 50, "k": 200}),
    "odd": einsum("ik,kj->ij", {"i": 33, "j": 19, "k": 67}),
    "one step": einsum("bik,bkj->bij", {"b": 3, "i": 64, "j": 16, "k": 64}),
    "two summed axes": einsum("bihd,hdo->bio", {"b": 2, "i": 21, "h": 3, "d": 40, "o": 64}),
    "a batch inside": einsum("ibxy,yjbx->jib", {"b": 2, "i": 20, "j": 24, "x": 5, "y": 16}),
    "symbolic": einsum("ki,kj->ij", {"i": 40, "j": n, "k": k}),
    "conv1d": (
        lambda x, w: topi.nn.conv1d_ncw(x, w, 2, 1, 1, "float32"),
        lambda x, w: F.conv1d(x, w, stride=2, padding=1),
        [(2, 64, 75), (64, 64, 3)],
    ),
    "conv2d nhwc": (
        lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 1, 1, "float32"),
        lambda x, w: nhwc(x, w, padding=1),
        [(2, 6, 7, 64), (3, 3, 64, 64)],
    ),
    "conv2d nchw, dilated, with an epilogue": (
        lambda x, w, bias: silu(
            topi.nn.conv2d_nchw(x, w, (2, 1), 2, 2, "float32") + bias.astype("float32")
        ),
        lambda x, w, bias: F.silu(F.conv2d(x, w, None, (2, 1), 2, 2) + bias),
        [(1, 5, 11, 8), (24, 5, 3, 3), (24, 1, 1)],
    ),
    "groups": (
        lambda x, w: topi.nn.group_conv2d_nchw(x, w, 1, 1, 1, 2, "float16"),
        lambda x, w: F.conv2d(x, w, padding=1, groups=2),
        [(2, 16, 5, 6), (32, 8, 3, 3)],
    ),
    "conv3d": (
        lambda x, w: topi.nn.conv3d_ncdhw(x, w, 1, 1, 1, 1, "float32"),
        lambda x, w: F.conv3d(x, w, padding=1),
        [(1, 4, 3, 4, 5), (16, 4, 3, 3, 3)],
    ),
    "symbolic images": (
        lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 1, 1, "float32"),
        lambda x, w: nhwc(x, w, padding=1),
        [(2, h, 6, 8), (3, 3, 8, 16)],
    ),
    "patches": (
        lambda x, w: topi.transpose(
            topi.reshape(topi.nn.conv2d_nchw(x, w, 8, 0, 1), (2, 32, 12)), (0, 2, 1)
        ),
        lambda x, w: F.conv2d(x, w, stride=8).flatten(2).mT,
        [(2, 3, 24, 32), (32, 3, 8, 8)],
    ),
    "worked-out operands": (
        lambda x, w: topi.nn.conv2d_nhwc(topi.nn.relu(x), w + w, 1, 0, 1, "float32"),
        lambda x, w: nhwc(x.relu(), w + w),
        [(1, 7, 7, 16), (2, 2, 16, 24)],
    ),
    "padded inside": (
        padded_inside,
        lambda x, w: F.conv1d(x.T, w.permute(2, 1, 0), padding=1).T,
        [(50, 24), (3, 24, 40)],
    ),
}


def function(case, dtype="float16"):
    define, _, shapes = case
    inputs = [te.placeholder(shape, dtype, f"in{at}") for at, shape in enumerate(shapes)]
    return te.create_prim_func([*inputs, define(*inputs)], "int64")


def source_for(mod, target):
    with target:
        return cuda_source(tvm.compile(mod, target))


def kernel_of(mod, target, device):
    if device == "cuda":
        require_form(target)
        return tvm.compile(mod, target).mod["main"]
    assert compile_source(source_for(mod, target), gpu_for(target).arch).cubin
    return emulated(mod["main"], target)


def assert_exact(mod, case, dtype, target, device):
    """On small whole numbers, whose sums every type here holds exactly, whatever their order."""
    generator, out = torch.Generator().manual_seed(0), mod["main"].params[-1]
    shapes = [
        [SIZES[size.name] if isinstance(size, tirx.Var) else size for size in s] for s in case[2]
    ]
    inputs = [torch.randint(-2, 3, shape, generator=generator) for shape in shapes]
    exact = case[1](*(t.double() for t in inputs)).to(getattr(torch, str(out.dtype)))
    ours = torch.full_like(exact, 99, device=device, memory_format=torch.contiguous_format)
    guarded(kernel_of(mod, target, device))(
        *(t.to(device, getattr(torch, dtype)) for t in inputs), ours
    )
    torch.testing.assert_close(ours.cpu(), exact, rtol=1e-3 * (len(inputs) > 2), atol=1e-6)


@both_devices
@slow_for_a100
@pytest.mark.parametrize("name", CASES)
def test_each_contraction(name, target, device):
    sch = Contraction().apply(function(CASES[name]), target, False)
    assert_exact(sch.mod, CASES[name], "float16", target, device)


@both_devices
@both_targets
@pytest.mark.parametrize("name", ["odd", "conv1d", "groups", "conv3d"])
def test_packed_operands(name, target, device, monkeypatch):
    monkeypatch.setitem(CONTRACTION.row_cycles, "gather", 10**4)
    sch = Contraction().apply(function(CASES[name]), target, False)
    assert "tirsched_allocate" in sch.mod.script() and sch.trace.insts
    assert_exact(sch.mod, CASES[name], "float16", target, device)


EPILOGUES = {
    "flattened": (lambda y: topi.reshape(y, (798,)), torch.flatten),
    "transposed and flattened": (
        lambda y: topi.reshape(topi.transpose(y, (2, 0, 1)), (19, 42)),
        lambda y: y.permute(2, 0, 1).reshape(19, 42),
    ),
    "sliced": (
        lambda y: topi.reshape(topi.strided_slice(y, [0, 0, 0], [2, 20, 17]), (680,)),
        lambda y: y[:, :20, :17].flatten(),
    ),
    "shifted": (lambda y: topi.strided_slice(y, [0, 3, 2], [2, 21, 19]), lambda y: y[:, 3:, 2:]),
    "strided": (
        lambda y: topi.strided_slice(y, [0, 0, 0], [2, 21, 19], [1, 2, 1]),
        lambda y: y[:, ::2],
    ),
    "flipped": (lambda y: topi.flip(y, 1), lambda y: y.flip(1)),
    "repeated": (lambda y: topi.repeat(y, 2, 1), lambda y: y.repeat_interleave(2, 1)),
    "padded": (lambda y: topi.nn.pad(y, [0, 1, 0], [0, 1, 0]), lambda y: F.pad(y, (0, 0, 1, 1))),
}


@both_devices
@pytest.mark.parametrize("name", EPILOGUES)
def test_a_tiles_padding_never_reaches_the_output(name, device):
    define, plain, shapes = einsum("bixy,bjxy->bij", {"b": 2, "i": 21, "j": 19, "x": 2, "y": 8})
    moved, theirs = EPILOGUES[name]
    case = lambda *t: moved(define(*t)), lambda *t: theirs(plain(*t)), shapes
    sch = Contraction().apply(function(case), A100, False)
    assert_exact(sch.mod, case, "float16", A100, device)
    assert ("tirsched_allocate" not in sch.mod.script()) == name.endswith(("flattened", "flipped"))


@both_devices
@both_targets
@pytest.mark.parametrize(
    "dtype, wide", [("bfloat16", "float32"), ("float32", "float32"), ("int8", "int32")]
)
@pytest.mark.parametrize("text, rows", [("ik,jk->ij", 64), ("ik,kj->ij", 40)])
def test_each_type(text, rows, dtype, wide, target, device):
    case = einsum(text, {"i": rows, "j": 32, "k": 384}, wide)
    sch = schedules.traced(function(case, dtype), target, tf32=True)
    assert_exact(sch.mod, case, dtype, target, device)


def by_the_rules(func, target, **options):
    with target:
        mod = dlight.ApplyDefaultSchedule(*schedules.rules(**options))(tvm.IRModule({"main": func}))
    return source_for(mod, target) if mod["main"].attrs.get("tirx.is_scheduled") else ""


@pytest.mark.parametrize("text", ["ik,kj->ij", "ik,jk->ji", "ki,kj->ij", "ixy,xyj->ij"])
def test_the_order_of_the_factors_changes_no_kernel(text):
    sizes = {"i": 256, "j": 384, "k": 128, "x": 4, "y": 64}
    first, second = (
        by_the_rules(function(einsum(text, sizes, swapped=s)), H100) for s in (False, True)
    )
    assert "wgmma" in first and sorted(first.splitlines()) == sorted(second.splitlines())


@pytest.mark.parametrize("rows", [64, n])
def test_float32_stays_exact_unless_tf32_is_asked_for(rows):
    func = function(einsum("ik,jk->ij", {"i": rows, "j": 64, "k": 64}), "float32")
    assert "tf32" not in by_the_rules(func, H100) and "tf32" in by_the_rules(func, H100, tf32=True)
    with pytest.raises(ValueError, match="tf32 must be True or False"):
        schedules.rules(tf32="yes")


@pytest.mark.parametrize(
    "case, reason",
    [
        (
            (
                lambda x, w: topi.nn.depthwise_conv2d_nchw(x, w, 1, 1, 1),
                None,
                [(1, 32, 9, 9), (32, 1, 3, 3)],
            ),
            "depthwise",
        ),
        (
            (
                lambda x, w: topi.nn.group_conv2d_nchw(x, w, 1, 1, 1, 8),
                None,
                [(1, 32, 9, 9), (32, 4, 3, 3)],
            ),
            "too few rows",
        ),
        (einsum("ki,kj->ij", {"i": 16, "j": 16, "k": 2**16}), "too few outputs"),
        (einsum("ik,jk->ij", {"i": 64, "j": 64, "k": 64}, "float64"), "not of one type|summed in"),
    ],
)
def test_what_tensor_cores_would_slow_down_is_declined(case, reason):
    with pytest.raises(Declined, match=reason):
        next(Contraction().schedules(function(case), H100))


@both_devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_pytorchs_convolutions_reach_it_through_the_pipeline(dtype, device):
    torch.manual_seed(0)
    x, w, bias = (torch.randn(shape).to(dtype) for shape in [(2, 24, 50), (32, 24, 3), (32,)])
    image, kernel = torch.randn(2, 16, 9, 9).to(dtype), torch.randn(32, 8, 3, 3).to(dtype)

    def layers(x, w, bias, image, kernel):
        return F.gelu(F.conv1d(x, w, bias, 2, 1)), F.conv2d(
            image, kernel, bias, padding=1, groups=2
        )

    inputs = x, w, bias, image, kernel
    mod = imported(layers, *inputs)
    assert tirsched.report(mod, H100).count(": tirsched Contraction") == 2
    assert device == "cuda" or builds_for_a_gpu(mod)
    got = relax_main(mod, device)(*(t.to(device) for t in inputs))
    for ours, plain, exact in zip(
        got, layers(*inputs), layers(*(t.double() for t in inputs)), strict=True
    ):
        assert largest_error(ours.cpu(), exact) <= allowed_error(plain, exact)


BIG = {
    "matmul": einsum("ki,kj->ij", dict.fromkeys("ijk", 4096)),
    "conv1d": (CASES["conv1d"][0], None, [(4, 1280, 3000), (1280, 1280, 3)]),
    "conv2d": (CASES["conv2d nhwc"][0], None, [(64, 14, 14, 256), (3, 3, 256, 256)]),
    "nchw": (
        lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1),
        None,
        [(32, 128, 28, 28), (128, 128, 3, 3)],
    ),
}


@both_targets
@pytest.mark.parametrize("name", BIG)
def test_large_defaults_keep_everything_in_registers(name, target):
    source = source_for(schedules.traced(function(BIG[name]), target).mod, target)
    compiled = compile_source(source, gpu_for(target).arch)
    assert compiled.fault is None and " 0 bytes stack frame" in compiled.log


@both_targets
def test_padding_leaves_the_loads_whole(target):
    source = source_for(schedules.traced(function(BIG["conv2d"]), target).mod, target)
    assert "*(uint4*)(in0_ptr" in source and "in0_ptr[" not in source


def test_a_transposed_product_stays_with_gemm_for_a_long_sum_or_a_stored_record():
    wide, long = (function(einsum("ki,kj->ij", {"i": 256, "j": 256, "k": k})) for k in (256, 2**16))
    assert choose([Products()], long, H100) and not choose([Products()], wide, H100)
    config = encode(choose([Products()], long, H100)[0].config)
    (choice,) = choose([Products(lambda *_: [Stored(config, "log")])], wide, H100)
    assert choice.source == "log"
