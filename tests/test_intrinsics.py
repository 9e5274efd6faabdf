"""The tensor intrinsics, on loops as a user would write and schedule them."""

import re

import pytest
import tvm
from support import A100, H100, ROOT, both_devices
from test_contraction import assert_exact, einsum, function

import tirsched
from tirsched.schedules import intrinsics


def tensorized(tile, text, dtype=None, depth=None, swapped=False, layout=None, swizzled=True):
    """One CTA for each tile of the output, over two steps."""
    sizes = {"i": 2 * tile.rows, "j": tile.columns, "k": 2 * tile.depth}
    case = einsum(text, sizes, "int32" if tile.dtype == "int8" else "float32", swapped)
    sch = tvm.s_tir.Schedule(function(case, dtype or tile.dtype))
    (block,) = sch.get_child_blocks(sch.get_sblock("root"))
    i, j, k = sch.get_loops(block)
    (cta, i), (step, k) = sch.split(i, [None, tile.rows]), sch.split(k, [None, depth or tile.depth])
    sch.reorder(cta, step, i, j, k)
    sch.bind(cta, "blockIdx.x")
    store = sch.cache_write(block, 0, tile.accumulator_scope)
    sch.reverse_compute_at(store, cta)
    for at, index_map in enumerate((tile.a_layout, tile.b_layout)[:: -1 if swapped else 1]):
        copy = sch.cache_read(block, at, "shared.dyn")
        sch.compute_at(copy, step)
        if swizzled:
            sch.transform_layout(
                copy, ("write", 0), layout or index_map, assume_injective_transform=True
            )
        sch.bind(
            sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [None, tile.threads])[1], "threadIdx.x"
        )
    fill = sch.decompose_reduction(block, step)
    sch.tensorize(sch.get_loops(fill)[-2], tile.fill)
    sch.tensorize(i, tile.product)
    sch.tensorize(sch.get_loops(store)[-2], tile.store("global"))
    return sch.mod, case


@both_devices
@pytest.mark.parametrize(
    "tile",
    [
        intrinsics.wgmma(8),
        intrinsics.wgmma(40, "bfloat16", depth=32, b_first=True),
        intrinsics.wgmma(256, depth=64),
        intrinsics.wgmma(32, transpose_a=True),
        intrinsics.wgmma(48, "bfloat16", transpose_b=True),
        intrinsics.wgmma(160, depth=32, transpose_a=True, transpose_b=True),
        intrinsics.wgmma(16, "float32"),
        intrinsics.wgmma(32, "int8"),
        intrinsics.wgmma(24, "float8_e4m3fn", depth=64),
        intrinsics.mma(16, 16),
        intrinsics.mma(32, 48, "bfloat16", depth=32, transpose_a=True, transpose_b=True),
        intrinsics.mma(16, 32, "float32", depth=16),
        intrinsics.mma(32, 16, "int8"),
    ],
    ids=lambda tile: "-".join(map(str, vars(tile).values())),
)
def test_each_product(tile, device):
    text = f"{'ki' if tile.transpose_a else 'ik'},{'kj' if tile.transpose_b else 'jk'}->ij"
    mod, case = tensorized(tile, text, swapped=tile.b_first)
    assert_exact(mod, case, tile.dtype, H100 if tile.instruction == "wgmma" else A100, device)


@pytest.mark.parametrize(
    "text, change",
    [
        ("ik,kj->ij", {}),
        ("ik,jk->ij", {"dtype": "bfloat16"}),
        ("ik,jk->ij", {"depth": 32}),
        ("ik,jk->ij", {"swapped": True}),
        ("ik,jk->ij", {"swizzled": False}),
        ("ik,jk->ij", {"layout": lambda row, k: (k // 64, row, k % 64 // 8, k % 8)}),
    ],
)
def test_a_wrong_loop_nest_is_rejected(text, change):
    tile = intrinsics.wgmma(64, depth=64)
    tensorized(tile, "ik,jk->ij")
    with pytest.raises(tvm.s_tir.ScheduleError, match="tensorize"):
        tensorized(tile, text, **change)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: intrinsics.wgmma(12), "n must be a multiple of 8"),
        (lambda: intrinsics.wgmma(264), "n must be an integer from 1 to 256"),
        (lambda: intrinsics.wgmma(64, depth=48), "depth must be one of"),
        (lambda: intrinsics.wgmma(64, "int8", transpose_b=True), "must be float16 or bfloat16"),
        (lambda: intrinsics.mma(16, 16, "float8_e4m3fn"), "dtype must be one of"),
        (lambda: intrinsics.mma(16, 16).store("local"), "scope must be one of"),
    ],
)
def test_what_no_instruction_does_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@both_devices
def test_each_step_of_the_tutorial(device):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))
    exec(code.replace("4096", "256"), names := {"tirsched": tirsched, "tvm": tvm, "target": H100})
    case, steps = einsum("ik,jk->ij", dict.fromkeys("ijk", 256)), [*names["steps"].values()]
    for mod in steps if device == "cuda" else steps[3:]:  # the emulator is slow on plain loops
        assert_exact(mod, case, "float16", H100, device)
