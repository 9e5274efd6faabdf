"""The fused scan's factors that follow from dt. One warp makes those of a chunk."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules._ssd.layout import FOR_CARRIER, Shared
from tirsched.schedules._ssd.terms import LOG2_E, decay
from tirsched.schedules._tiles import code, launch, memory
from tirsched.schedules._tiles.code import Value
from tirsched.tir_kernels._indexing import at, f32


class Factors:
    def __init__(self, shared: Shared) -> None:
        self.shared, self.scan, self.cta = shared, shared.scan, shared.cta
        self.tokens = shared.config.tokens
        self.rate = code.variable("rate", f32(at(self.scan["A"], shared.head)) * LOG2_E)
        self.raw_steps = code.registers("raw_steps", 2, self.scan.dtype)

    def _pair(self, chunk: Value) -> list[tuple[Expr, Expr]]:
        """This lane's two tokens, and whether each exists."""
        lane, length = self.cta.lane, self.shared.sequence.length
        tokens = [chunk * self.tokens + 2 * lane + odd for odd in (0, 1)]
        return [(t, tirx.all(lane < self.tokens // 2, t < length)) for t in tokens]

    def load_steps(self, chunk: Value) -> None:
        for raw, (t, exists) in zip(self.raw_steps, self._pair(chunk), strict=True):
            with code.when(exists):
                code.assign(
                    raw, self.scan.of_token("dt", self.shared.sequence, t, self.shared.head)
                )

    def sum_decays(self, chunk: Expr, slot: Expr) -> None:
        lane = self.cta.lane
        steps = [
            code.variable(
                "step", tirx.Select(exists, self.scan.step_size(raw, self.shared.head), f32(0))
            )
            for raw, (_, exists) in zip(self.raw_steps, self._pair(chunk), strict=True)
        ]
        upto = code.variable("upto", (steps[0] + steps[1]) * self.rate)
        for distance in (1, 2, 4, 8, 16):
            code.assign(
                upto,
                upto + tirx.Select(lane >= distance, launch.from_before(upto, distance), f32(0)),
            )
        before = tirx.Select(lane > 0, launch.from_before(upto, 1), f32(0))
        sums, last = (
            [code.variable("sum", before + steps[0] * self.rate), upto],
            launch.from_lane(upto, self.tokens // 2 - 1),
        )
        weights = [decay(last - own) * step for own, step in zip(sums, steps, strict=True)]
        with code.when(lane < self.tokens // 2):
            place = self.shared.factors(slot, lane)
            memory.store_shared(place, [*sums, *steps])
            memory.store_shared(place + FOR_CARRIER, [*map(tirx.exp2, sums), *weights])
