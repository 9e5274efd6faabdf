"""Each tile part alone, in the smallest kernel that shows what it does."""

import pytest
import torch
import tvm
from emulator import emulated
from support import A100, H100, both_devices, both_targets, require_form
from tvm import tirx

from tirsched import tir_kernels
from tirsched._plan import plan
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.core.driver import with_host_code
from tirsched.schedules.core.targets import gpu_for
from tirsched.schedules.tiles import (
    cp_async,
    epilogue_store,
    launch,
    memory,
    mma,
    pipeline,
    tma,
    wgmma,
)
from tirsched.schedules.tiles.fragment import Fragment, across_row, fold
from tirsched.schedules.tiles.multicast import MulticastLoad
from tirsched.schedules.tiles.roles import WarpRoles
from tirsched.schedules.tiles.scheduler import Tiling
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.schedules.tiles.split_k import reduce_splits

pytestmark = both_devices


def run(body, tensors, device, target=A100, threads=32, ctas=1, cluster=1):
    """`body(cta, arena, *buffers)` on `tensors`. Returns the last, which it writes."""
    buffers = [blocks.buffer("t", t.shape, str(t.dtype).removeprefix("torch.")) for t in tensors]
    with (
        code.recording() as statements,
        launch.kernel(gpu_for(target), ctas, threads, 40 * 1024, 1, cluster) as cta,
    ):
        body(cta, cta.shared(32 * 1024, 1024), *buffers)
    func = tirx.PrimFunc(buffers, tirx.Evaluate(0)).with_attr("global_symbol", "main")
    func = blocks.with_body(func, with_host_code(blocks.sequence(statements))).with_attr(
        "s_tir", True
    )
    tensors = [t.to(device) for t in tensors]
    if device == "cuda":
        require_form(target)
    (emulated(func, target) if device == "cpu" else tvm.compile(func, target).mod["main"])(*tensors)
    return tensors[-1].cpu()


def whole_numbers(*shape):
    """Small, so that every sum is exact."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).half()


def nans(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def window(buffer):
    return cp_async.GlobalTile(lambda i, j: buffer[i, j], *map(int, buffer.shape))


def layout(buffer):
    i, j = map(blocks.index_var, "ij")
    return tma.layout_of(buffer[i, j], Axes({i: buffer.shape[0]}), Axes({j: buffer.shape[1]}))


def staged(cta, base, buffer, shape=None):
    tile = SharedTile.at(base, *(shape or map(int, buffer.shape)))
    cp_async.Pieces(tile, cta.thread, cta.threads).load(window(buffer))
    cp_async.commit()
    cp_async.wait(0)
    if cta.gpu.hopper:
        code.ptx("fence.proxy.async.shared::cta")
    cta.sync()
    return tile


def write(fragment, out):
    for row, column, value in fragment.elements():
        code.assign(out[row, column], value)


@pytest.mark.parametrize("columns", [16, 32, 96, 128])
def test_a_swizzled_tile_is_dense_and_free_of_bank_conflicts(columns, device):
    def body(cta, arena, out):
        tile = SharedTile.at(arena, 32, columns)
        for piece in range(columns // 8):
            code.assign(out[cta.lane, piece], tile.cursor(cta.lane, 8 * piece).address() - arena)

    pieces = run(body, [torch.zeros(32, columns // 8, dtype=torch.int32)], device) // 16
    assert sorted(pieces.flatten().tolist()) == list(range(pieces.numel()))
    banks = (pieces % 8).view(4, 8, -1).sort(dim=1).values
    assert (banks == torch.arange(8)[:, None]).all()


def test_an_asynchronous_copy_fills_the_edges_with_zeros(device):
    def body(cta, arena, x, out):
        cp_async.Pieces(staged(cta, arena, x, (16, 96)), cta.thread, 64).store(window(out))

    x = whole_numbers(11, 72)
    out = run(body, [x, nans(16, 96, dtype=torch.half)], device, threads=64)
    assert torch.equal(out, torch.nn.functional.pad(x, (0, 24, 0, 5)))


def test_a_fragment_knows_its_layout_and_reduces_rows(device):
    def body(cta, arena, x, out):
        tile = Fragment.empty(2, 24, cta.lane, 0)
        tile.update(lambda row, column, _: ex.cast("float32", x[row, column]))
        for line in tile.lines:
            largest = across_row(fold(line.values, tirx.max), tirx.max)
            total = across_row(fold(line.values, tirx.Add))
            for value in line.values:
                code.assign(value, value - largest + 8 * total)
        write(tile, out)

    x = whole_numbers(32, 24).float()
    expected = x - x.amax(1, keepdim=True) + 8 * x.sum(1, keepdim=True)
    assert torch.equal(run(body, [x.half(), nans(32, 24)], device), expected)


@both_targets
@pytest.mark.parametrize("depth", [32, 128])
def test_a_product_goes_into_another_with_a_transposed_right_operand(depth, target, device):
    def body(cta, arena, q, k, v, out):
        q, k, v = (staged(cta, arena + at, t) for at, t in ((0, q), (16384, k), (24576, v)))
        first, second = (wgmma.accumulator(64, t, cta.warp, cta.lane) for t in (k.rows, v.columns))
        if cta.gpu.hopper:
            wgmma.multiply("float16", first, q, k, accumulate=False)
            wgmma.wait(0, first)
            wgmma.multiply("float16", second, first.as_operand("float16"), v, True, False)
            wgmma.wait(0, second)
        else:
            first.fill(0.0), second.fill(0.0)
            left = mma.SliceReader(q, "a", cta.lane, first.first_row, 16)
            right = mma.SliceReader(k, "b", cta.lane, 0, k.rows)
            for step in range(depth // 16):
                mma.multiply("float16", first, left.read(step), right.read(step))
            right = mma.SliceReader(v, "b_transposed", cta.lane, 0, v.columns)
            for step, registers in enumerate(first.as_operand("float16")[0]):
                mma.multiply("float16", second, [registers], right.read(step))
        write(second, out)

    q, k, v = whole_numbers(64, depth), whole_numbers(32, depth), whole_numbers(32, 96)
    out = run(body, [q, k, v, nans(64, 96)], device, target, threads=128)
    assert torch.equal(out, q.float() @ k.float().T @ v.float())


@pytest.mark.parametrize("cluster", [1, 2])
def test_a_pipeline_streams_more_tiles_than_it_has_slots(cluster, device):
    def body(cta, arena, x, out):
        tile = SharedTile.at(arena, 24, 64)
        load = MulticastLoad(cta, layout(x), tile, cluster, clipped=False)
        slots = pipeline.Pipeline(cta, 2, 4, cluster)
        roles = WarpRoles(cta)
        pipeline.publish_barriers(cta)
        at = slots.start()
        with roles.producer(), code.when(roles.warp == 0), launch.one_lane():  # noqa: SIM117
            with code.loop(5, "step") as step:
                full = slots.producer_acquire(at, load.size(step * 24))
                load.start(at.slot * tile.size, step * 24, 0, {}, full, cta.rank, 0b11)
                at.advance()
        with roles.consumer(), code.loop(5, "step") as step:
            slots.wait_full(at)
            piece = (cta.thread - 128) % 24, roles.consumer_warp * 16
            cursor = tile.moved(at.slot * tile.size).cursor(*piece)
            words = memory.load_shared(cursor.address(), 4)
            memory.store_global(out[cta.rank, step * 24 + piece[0], piece[1]], words)
            launch.sync_warp()
            slots.release(at.slot)
            at.advance()
        cta.sync_cluster()

    x, out = whole_numbers(115, 64), nans(cluster, 120, 64, dtype=torch.half)
    out = run(body, [x, out], device, H100, 256, cluster, cluster)
    assert (out[:, :115, ::16] == x[:, ::16]).all() and not out[:, 115:, ::16].any()


@both_targets
def test_the_epilogue_stores_strips_and_clips_them(target, device):
    def body(cta, arena, out):
        tile = Fragment.empty(1, 120, cta.lane, 0)
        tile.update(lambda row, column, _: ex.cast("float32", row * 120 + column))
        way = epilogue_store.EpilogueStore(cta, arena, 2, by_tma=cta.gpu.hopper)
        for first, width in epilogue_store.strips(120):
            way.put(
                tile.rounded("float16", 0, first, width),
                cp_async.GlobalTile(lambda i, j, first=first: out[i, first + j], 13, 104 - first),
                lambda strip, first=first: tma.TensorMap(cta, layout(out), 16, strip.columns).store(
                    strip, 0, first, {}
                ),
            )
        way.drain()

    out = run(body, [nans(13, 104, dtype=torch.half)], device, target)
    assert torch.equal(out, torch.arange(16 * 120).view(16, 120)[:13, :104].half())


@pytest.mark.parametrize("across_cluster", [False, True])
def test_partial_sums_meet(across_cluster, device):
    def body(cta, arena, x, out):
        part = cta.rank if across_cluster else cta.warp
        tile = Fragment.empty(1, 32, cta.lane, 0)
        tile.update(lambda row, column, _: ex.cast("float32", x[part, row, column]))
        write(
            reduce_splits(tile, 4, part, cta.lane, 32, arena, cta.sync_cluster, across_cluster), out
        )
        cta.sync_cluster()

    x, launch_shape = whole_numbers(4, 16, 32), (32, 4, 4) if across_cluster else (128, 1, 1)
    assert torch.equal(run(body, [x, nans(16, 32)], device, H100, *launch_shape), x.float().sum(0))


def test_persistent_ctas_take_each_tile_once_in_bands(device):
    def body(cta, arena, out):
        turn = code.variable("turn", cta.index)
        with Tiling(*map(ex.i64, (2, 70, 50)), 16, 16, 2).each(cta.index, 3) as tile:
            code.assign(out[tile.b, tile.row // 16, tile.column // 16], turn)
            code.assign(turn, turn + 3)

    order = run(body, [torch.full((2, 5, 4), -1, dtype=torch.int32)], device, ctas=3)
    assert sorted(order.flatten().tolist()) == list(range(40))
    assert order[0, :4].tolist() == [[0, 2, 4, 6], [1, 3, 5, 7], [14, 12, 10, 8], [15, 13, 11, 9]]


@pytest.mark.parametrize("causal", [False, True])
def test_attentions_tiles_run_longest_first_or_else_beside_their_keys(causal, device):
    func = tir_kernels.attention(batch=5, q_len=150, kv_len=150, heads=20, dim=32, causal=causal)
    found = plan(func, A100, no_logs).choices[0].branch.case.description

    def body(cta, arena, out):
        with code.loop(300, "turn") as turn:
            tile = TileScheduler(found.operands, found.variant, 64, 1).tile(ex.i32(turn))
            code.assign(out[tile.sequence.b, tile.head_group, (tile.row + 63) // 64], turn)

    order = run(body, [torch.full((5, 20, 3), -1, dtype=torch.int32)], device)
    assert sorted(order.flatten().tolist()) == list(range(300))
    if causal:
        assert order[..., 2].max() < order[..., 1].min()
    else:  # within one wave
        assert (order.amax(-1) - order.amin(-1)).max() < gpu_for(A100).sms
