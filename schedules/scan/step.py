"""`ssd_step`: one pass over the state, with eight elements of a few rows in each thread."""

from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.scan.problem import Step
from tirsched.schedules.tiles import halves, launch, memory, shuffles
from tirsched.schedules.tiles.operands import widened
from tirsched.tir_kernels._indexing import at, f32
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._scan.meaning import Scan, Sequence


def ctas_per_head(dim: int, state: int, config: Step) -> int:
    return ceil_div(dim, config.threads * 8 // state * config.repeat)


def ctas(scan: Scan, config: Step) -> Expr:
    return ex.simplify(scan.batch * (scan.heads * ctas_per_head(scan.dim, scan.state, config)))


def emit(scan: Scan, config: Step, gpu: Gpu) -> None:
    lanes = scan.state // 8
    rows = config.threads // lanes
    with launch.kernel(gpu, ctas(scan, config), config.threads, 0) as cta:
        cta.await_previous_kernel(scan.tensors.values())
        rest, piece = code.divide(cta.index, ctas_per_head(scan.dim, scan.state, config))
        b, head = code.divide(rest, scan.heads)
        sequence, n = scan.sequence(b), cta.thread % lanes * 8
        dims = [
            (piece * config.repeat + turn) * rows + cta.thread // lanes
            for turn in range(config.repeat)
        ]
        nearest = [code.kept(tirx.min(p, scan.dim - 1)) for p in dims]
        outs = [scan.of_token("out", sequence, 0, head, p) for p in dims]
        with code.when(scan.has_state(b)):
            _update(scan, sequence, head, dims, nearest, n)
        for p, out in zip(dims, outs, strict=True):
            with code.when(ex.simplify(tirx.all(~scan.has_state(b), p < scan.dim, n < 1))):
                code.assign(out, 0.0)


def _update(
    scan: Scan, sequence: Sequence, head: Expr, dims: list[Expr], nearest: list[Expr], n: Expr
) -> None:
    slot = code.kept(scan.slot(sequence.b))
    states = [_load(at(scan["state"], slot, head, p, n)) for p in nearest]
    b_n, c_n = (_load(scan.of_token(name, sequence, 0, scan.group_of(head), n)) for name in "BC")
    dt = code.variable("dt", scan.step_size(scan.of_token("dt", sequence, 0, head), head))
    kept = code.variable("kept", tirx.exp(dt * f32(at(scan["A"], head))))
    inputs = [
        code.variable("x", dt * f32(scan.of_token("x", sequence, 0, head, p))) for p in nearest
    ]
    for p, state, x in zip(dims, states, inputs, strict=True):
        new = [
            code.variable("new", old * kept + x * one) for old, one in zip(state, b_n, strict=True)
        ]
        y = code.variable("y", sum((v * c for v, c in zip(new, c_n, strict=True)), f32(0)))
        y = shuffles.across_lanes(y, scan.state // 8)
        with code.when(p < scan.dim):
            _store(at(scan["state"], slot, head, p, n), new)
            with code.when(n < 1):
                out = scan.of_token("out", sequence, 0, head, p)
                code.assign(out, scan.finished(y, sequence, 0, head, p))


def _halves_of(first: ir.TensorLoad) -> list[ir.TensorLoad]:
    """Where each 16 bytes of eight float32 values start."""
    *leading, last = first.indices
    return [at(first.source, *leading, last + skipped) for skipped in (0, 4)]


def _load(first: ir.TensorLoad) -> list[Expr]:
    if ex.dtype_of(first) != "float32":
        memory.load_global(words := code.registers("words", 4), first)
        return list(widened(ex.dtype_of(first), [words]))
    values = code.registers("values", 8, "float32")
    for index, place in enumerate(_halves_of(first)):
        memory.load_global(values[4 * index : 4 * index + 4], place)
    return values


def _store(first: ir.TensorLoad, values: list[Expr]) -> None:
    dtype = ex.dtype_of(first)
    if dtype != "float32":
        return memory.store_global(
            first, [halves.pack(dtype, *values[i : i + 2]) for i in (0, 2, 4, 6)]
        )
    for index, place in enumerate(_halves_of(first)):
        memory.store_global(place, values[4 * index : 4 * index + 4])
