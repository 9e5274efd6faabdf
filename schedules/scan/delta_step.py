"""`gated_delta_step`: one pass over the state, whose columns stay in registers between two sums."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.scan.problem import DeltaStep
from tirsched.schedules.tiles import halves, launch, memory, shuffles
from tirsched.schedules.tiles.operands import widened
from tirsched.tir_kernels._indexing import at, f32
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._scan.meaning import Scan, inverse_norm

STATES = "initial_states", "final_states"


def takes_one_token_of(scan: Scan) -> bool:
    """Whether it can stand in for the whole rule."""
    wide = all(name in scan and scan[name].dtype == "float32" for name in STATES)
    ragged = "lengths" in scan or "offsets" in scan
    return scan.is_delta and wide and scan.state_layout == "np" and not ragged


def lanes_across(state: int, config: DeltaStep) -> int:
    return WARP * config.rows // state


def ctas_per_head(dim: int, state: int, config: DeltaStep) -> int:
    return ceil_div(dim, 4 * lanes_across(state, config) * config.warps)


def ctas(scan: Scan, config: DeltaStep) -> Expr:
    return ex.simplify(scan.batch * (scan.heads * ctas_per_head(scan.dim, scan.state, config)))


def emit(scan: Scan, config: DeltaStep, gpu: Gpu) -> None:
    across, dtype = lanes_across(scan.state, config), scan.dtype

    def down_column(left: list[Expr], right: list[Expr]) -> Expr:
        total = code.variable(
            "total", sum((a * b for a, b in zip(left, right, strict=True)), f32(0))
        )
        for power in range(across.bit_length() - 1, WARP.bit_length() - 1):
            code.assign(total, total + shuffles.exchange(total, 1 << power))
        return total

    with launch.kernel(gpu, ctas(scan, config), config.threads, 0) as cta:
        cta.await_previous_kernel(scan.tensors.values())
        rest, piece = code.divide(cta.index, ctas_per_head(scan.dim, scan.state, config))
        b, head = code.divide(rest, scan.heads)
        sequence, first = scan.sequence(b), cta.lane // across * config.rows
        p = code.kept(((piece * config.warps + cta.warp) * across + cta.lane % across) * 4)
        slot, nearest = code.kept(scan.slot(b)), code.kept(tirx.min(p, scan.dim - 4))
        before, after = (scan.tensors.get("state", scan.tensors.get(name)) for name in STATES)
        out = code.registers("out", 4, "float32", 0.0)

        def loaded(name: str, count: int, *index: Expr) -> list[Expr]:
            runs = [code.registers(name, min(count, 8) // 2) for _ in range(0, count, 8)]
            for number, words in enumerate(runs):
                place = scan.of_token(name, sequence, 0, index[0], index[1] + 8 * number)
                memory.load_global(words, place)
            return [*map(code.kept, widened(dtype, runs))]

        with code.when(scan.has_state(b)):
            rows = [code.registers("state", 4, "float32") for _ in range(config.rows)]
            for n, row in enumerate(rows):
                memory.load_global(row, at(before, slot, head, first + n, nearest))
            k, q = (loaded(name, config.rows, scan.group_of(head), first) for name in "BC")
            gate = "g" if "g" in scan else "decay"
            g, beta = (code.kept(f32(scan.of_token(n, sequence, 0, head))) for n in (gate, "dt"))
            v, kept = (
                loaded("x", 4, head, nearest),
                code.kept(accurate(tirx.exp(g)) if gate == "g" else g),
            )
            k_scale, q_scale = (
                code.kept(inverse_norm(down_column(one, one))) if scan.l2norm else f32(1)
                for one in (k, q)
            )
            for result, own, *column in zip(out, v, *rows, strict=True):
                error = code.kept((own - down_column(k, column) * kept * k_scale) * beta * k_scale)
                for value, key in zip(column, k, strict=True):
                    code.assign(value, value * kept + key * error)
                code.assign(result, down_column(q, column) * q_scale * scan.scale)
            for n, row in enumerate(rows):
                memory.store_global(at(after, slot, head, first + n, nearest), row, p < scan.dim)
        if scan["out"].dtype != "float32":
            out = [halves.pack(dtype, *out[:2]), halves.pack(dtype, *out[2:])]
        with code.when(tirx.all(p < scan.dim, first < 1)):
            memory.store_global(scan.of_token("out", sequence, 0, head, p), out)
