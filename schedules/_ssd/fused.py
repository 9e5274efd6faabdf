"""The whole scan in one kernel. The state never leaves the registers of the warps that carry it.

They hold it as [dim, state] and compute the output transposed, so that the state and x are both
left operands in registers. Meanwhile `prepare`'s warps get the next chunk ready.
"""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._hardware import Gpu, ceil_div
from tirsched.schedules._ssd.layout import COLUMNS, FOR_CARRIER, Shared, shared_bytes
from tirsched.schedules._ssd.prepare import LEAD, prepare
from tirsched.schedules._ssd.problem import Fused, Problem
from tirsched.schedules._ssd.terms import gate, plainly_read, widened
from tirsched.schedules._tiles import code, halves, launch, memory, mma
from tirsched.schedules._tiles.fragment import BAND, Fragment
from tirsched.schedules._tiles.product import TileProduct
from tirsched.tir_kernels._indexing import at, f32
from tirsched.tir_kernels._ssd_meaning import Scan

_CARRIER_REGISTERS, _OTHER_REGISTERS = 248, 128  # where three warpgroups share an SM's
_STATE_PIECE = 128  # columns of the state that are rounded at a time


def ctas(scan: Scan) -> Expr:
    return ex.simplify(scan.batch * (scan.heads * ceil_div(scan.dim, COLUMNS)))


def emit(scan: Scan, problem: Problem, config: Fused, gpu: Gpu) -> None:
    with launch.kernel(gpu, ctas(scan), config.threads, shared_bytes(problem, config)) as cta:
        warp = cta.uniform_warp()
        cta.await_previous_kernel(plainly_read(scan))
        shared = Shared(scan, problem, config, cta)

        def trade_registers(change: str, count: int) -> None:
            if config.own_loaders:
                code.ptx(f"setmaxnreg.{change}.sync.aligned.u32", count)

        with code.when(warp < 4):
            trade_registers("inc", _CARRIER_REGISTERS)
            _Carrier(shared, warp).run()
        with code.otherwise():
            trade_registers("dec", _OTHER_REGISTERS)
            with code.when(warp < 8):
                prepare(shared, warp - 4, loads=not config.own_loaders, mixes=True)
            if config.own_loaders:
                with code.otherwise():
                    prepare(shared, warp - 8, loads=True, mixes=False)


class _Carrier:
    def __init__(self, shared: Shared, warp: Expr) -> None:
        self.shared, self.scan, self.lane = shared, shared.scan, shared.cta.lane
        self.product = TileProduct(self.scan.dtype, shared.cta.gpu.hopper)
        self.state = Fragment.empty(1, self.scan.state, self.lane, warp * BAND)
        self.y = Fragment.empty(1, shared.config.tokens, self.lane, warp * BAND)

    def run(self) -> None:
        scan, shared = self.scan, self.shared
        self.state.fill(0.0)
        if "initial_states" in scan:
            self._move_state("initial_states")
        rows = [tirx.min(shared.column + line.row, scan.dim - 1) for line in self.y.lines]
        self.skips = [code.variable("skip", scan.skip(shared.head, p)) for p in rows if "D" in scan]
        slot = code.variable("slot", 0)
        for _ in range(LEAD):
            shared.meet()
        with code.loop(shared.chunks, "chunk", unroll=False) as chunk:
            self._carry(slot, chunk)
            shared.meet()
            code.assign(slot, shared.after(slot))
        if "final_states" in scan:
            self._move_state("final_states")

    def _carry(self, slot: Expr, chunk: Expr) -> None:
        scan, shared, product, state, y = self.scan, self.shared, self.product, self.state, self.y
        for first in range(0, scan.state, _STATE_PIECE):
            width = min(scan.state, _STATE_PIECE)
            if first:
                product.wait(0, y)
            rounded = state.column_range(first, width).as_operand(scan.dtype)
            product.start(
                y, rounded, shared.tile("C", slot).column_range(first, width), False, first > 0
            )

        x_place = self._transposed("x", slot)
        x = [x_place.read(step)[0] for step in range(y.columns // 16)]
        factors = [
            memory.load_shared(
                shared.factors(slot, self.lane % 4 + 4 * block) + FOR_CARRIER, 4, "float32"
            )
            for block in range(y.columns // 8)
        ]
        # For each of a fragment's registers: its token's decay since the chunk's start, and weight.
        since_start, weights = (
            [four[first + at % 2] for four in factors for at in range(4)] for first in (0, 2)
        )
        kept = memory.load_shared(
            shared.factors(slot, y.columns // 2 - 1) + FOR_CARRIER + 4, 1, "float32"
        )
        for value in state.registers:
            code.assign(value, value * kept[0])
        values = [v * weight for v, weight in zip(widened(scan.dtype, x), weights, strict=True)]
        words = [halves.pack(scan.dtype, *values[at : at + 2]) for at in range(0, len(values), 2)]
        weighted = [words[at : at + 4] for at in range(0, len(words), 4)]
        product.start(state, [weighted], shared.tile("B", slot), b_transposed=True)

        product.wait(1, y)
        for index, (value, own) in enumerate(zip(y.registers, widened(scan.dtype, x), strict=True)):
            decayed = value * since_start[index]
            code.assign(
                value, decayed + self.skips[index // 2 % 2] * own if self.skips else decayed
            )
        product.start(y, [x], shared.mixture(chunk))
        product.wait(0, y)
        state.pin()
        if "z" in scan:
            z = self._transposed("z", slot)
            gate(scan.dtype, y, [z.read(step)[0] for step in range(len(x))])
        for step, four in enumerate(y.as_operand(scan.dtype)[0]):  # over x, for `prepare` to store
            x_place.write(step, four, shared.cta.gpu.hopper)

    def _transposed(self, name: str, slot: Expr) -> mma.SliceReader:
        tile = self.shared.tile(name, slot)
        return mma.SliceReader(tile, "a_transposed", self.lane, self.y.first_row, BAND)

    def _move_state(self, name: str) -> None:
        scan, shared, state = self.scan, self.shared, self.state
        wide, storing = str(scan[name].dtype) == "float32", name == "final_states"
        for line in state.lines:
            p = shared.column + line.row
            with code.when(p < scan.dim):
                for index in range(0, len(line.values), 2):
                    n, pair = (
                        state.lane_column + state.column_steps[index],
                        line.values[index : index + 2],
                    )
                    place = at(scan[name], shared.sequence.b, shared.head, p, n)
                    if storing:
                        memory.store_global(
                            place, pair if wide else [halves.pack(scan.dtype, *pair)]
                        )
                    elif wide:
                        memory.load_global(pair, place)
                    else:
                        memory.load_global(word := code.registers("pair", 1), place)
                        for half, value in enumerate(pair):
                            code.assign(value, f32(halves.unpack(scan.dtype, word[0], half)))
