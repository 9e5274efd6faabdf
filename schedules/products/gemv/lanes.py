"""The `rfactor` schedule: lanes of threads share each output's sum."""

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.sampling import Sampler
from tirsched.schedules.products.gemv.prefetch import prefetch_weights
from tirsched.schedules.products.gemv.problem import Lanes, Problem
from tirsched.schedules.products.gemv.staging import PlainForm, plain_form
from tirsched.schedules.tiles.launch import await_previous_kernel
from tirsched.tir_kernels._integers import ceil_div

_TILE_LOOPS = 3  # batch, column tile and row tile


def team_size(config: Lanes) -> int:
    """Threads that add up one output's lanes: near the square root, for the shortest chain."""
    return 16 if config.lanes > 64 else 8


def schedule(plain: PlainForm, problem: Problem, config: Lanes) -> s_tir.Schedule:
    sch = s_tir.Schedule(plain.func)
    tile, step, over_registers = _sum_within_threads(sch, plain, problem, config)
    partial = sch.get_sblock("sum_rf")
    _sum_across_lanes(sch, tile[-1], problem, config)
    sch.bind(sch.fuse(*tile), "blockIdx.x")
    clear = sch.decompose_reduction(partial, step)
    for loop in (*over_registers, *sch.get_loops(clear)[2:]):
        sch.unroll(loop)
    sch.annotate(step, "disable_unroll", True)
    return sch


def emit(product: Product, problem: Problem, config: Lanes, gpu: Gpu) -> None:
    plain = plain_form(product, problem, config)
    root = schedule(plain, problem, config).mod["main"].body.block
    grid = (
        _with_prologue(root.body, plain, product, problem, config, gpu) if gpu.hopper else root.body
    )
    code.emit(blocks.scope("gemv", grid, root.alloc_buffers))


def _sum_within_threads(
    sch: s_tir.Schedule, plain: PlainForm, problem: Problem, config: Lanes
) -> tuple[list[LoopRV], LoopRV, list[LoopRV]]:
    """Leaves one partial sum for each lane in shared memory.

    Returns the loops over CTAs, the loop over steps, and the loops that index registers.
    """
    along_k = problem.layout == "nk"
    b, i, j, *rest = sch.get_loops("sum")
    rounds, lane, v = rest if along_k else (*rest[1:], rest[0])
    repeat, unroll = (Sampler(sch).divisor(most) for most in (config.repeat, config.unroll))
    row_tile, i = sch.split(i, [None, problem.m])
    column_tile, row, j = sch.split(j, [None, config.rows, repeat])
    step, load = sch.split(rounds, [None, unroll])
    # Neighbouring threads take neighbouring vectors, and neighbouring CTAs the same weights.
    threads = (row, lane) if along_k else (lane, row)
    sch.reorder(b, column_tile, row_tile, *threads, step, load, i, j, v)

    partial = sch.rfactor(lane, -1)
    sch.set_scope(partial, 0, "shared")
    *tile, outer, inner, step, load, i, j, v = sch.get_loops(partial)
    publish = sch.cache_write(partial, 0, "local")
    sch.reverse_compute_at(publish, inner, preserve_unit_loops=True)
    over_registers = [load, i, j, v, *sch.get_loops(publish)[_TILE_LOOPS + 2 :]]
    for name in plain.load_blocks:
        sch.compute_at(name, step, preserve_unit_loops=True)
        over_registers += sch.get_loops(name)[_TILE_LOOPS + 3 :]
    sch.bind(sch.fuse(outer, inner), "threadIdx.x")
    return tile, step, over_registers


def _sum_across_lanes(sch: s_tir.Schedule, tile: LoopRV, problem: Problem, config: Lanes) -> None:
    """A team sums each output's lanes, then one thread sums the team and applies the epilogue.

    Both go through shared memory, which needs no shuffle mask however many warps the lanes span.
    """
    lane = sch.get_loops("sum")[_TILE_LOOPS + (problem.layout == "nk")]
    member = sch.split(lane, [None, team_size(config)])[1]
    teams = sch.rfactor(member, -1)
    sch.set_scope(teams, 0, "shared")
    sch.reverse_compute_at(teams, tile, preserve_unit_loops=True)
    sch.reverse_compute_at("sum", tile, preserve_unit_loops=True)
    member, *outputs = sch.get_loops("sum")[_TILE_LOOPS:]
    sch.reorder(*outputs, member)
    sch.reverse_compute_at("out", outputs[-1])
    _spread(sch, outputs, config.threads)

    loops = sch.get_loops(teams)[_TILE_LOOPS:]
    kinds = [iterator.iter_type for iterator in sch.get(teams).iter_vars]
    serial = loops.pop(kinds.index(tirx.IterVar.CommReduce))
    member, *outputs = loops
    sch.reorder(*outputs, member, serial)
    _spread(sch, [*outputs, member], config.threads)


def _spread(sch: s_tir.Schedule, loops: list[LoopRV], threads: int) -> None:
    turn, thread = sch.split(sch.fuse(*loops), [None, threads])
    sch.reorder(thread, turn)
    sch.bind(thread, "threadIdx.x")


def _with_prologue(
    grid: tirx.For,
    plain: PlainForm,
    product: Product,
    problem: Problem,
    config: Lanes,
    gpu: Gpu,
) -> tirx.For:
    """Adds what no primitive expresses: the prefetch, and the wait for the previous kernel."""
    thread = blocks.index_var("thread")
    columns = config.rows * config.repeat
    tile = grid.loop_var // ceil_div(product.rows.size, problem.m)
    tiles = ceil_div(product.columns.size, columns)
    with code.recording() as prologue:
        depth = config.prefetch * config.lanes * config.unroll * problem.vector
        b, first_column = tile // tiles, tile % tiles * columns
        prefetch_weights(product, grid.loop_var, b, first_column, columns, depth, thread)
        await_previous_kernel(gpu, plain.plainly_read, grid.loop_var + thread)
    first = _bound_loop(thread, config.threads, "threadIdx.x", blocks.sequence(prologue))
    return _bound_loop(
        grid.loop_var, grid.extent, "blockIdx.x", blocks.sequence([first, grid.body])
    )


def _bound_loop(counter: tirx.Var, extent: tirx.Expr | int, tag: str, body: tirx.Stmt) -> tirx.For:
    axis = tirx.IterVar(None, blocks.index_var(tag), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(counter, ex.i64(0), ex.i64(extent), tirx.ForKind.THREAD_BINDING, body, axis)
