"""The fused scan's factors that follow from dt. One warp makes those of a chunk."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.storage import SharedStorage
from tirsched.schedules.scan.terms import LOG2_E, decay
from tirsched.schedules.tiles import shuffles
from tirsched.tir_kernels._indexing import at, f32


class Factors:
    def __init__(self, shared: SharedStorage) -> None:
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
        before, upto = shuffles.running_sum((steps[0] + steps[1]) * self.rate, lane)
        sums = [code.variable("sum", before + steps[0] * self.rate), upto]
        last = shuffles.from_lane(upto, self.tokens // 2 - 1)
        weights = [decay(last - own) * step for own, step in zip(sums, steps, strict=True)]
        with code.when(lane < self.tokens // 2):
            self.shared.sums_and_steps(slot).write(lane, sums, steps)
            self.shared.decays_and_weights(slot).write(lane, [*map(tirx.exp2, sums)], weights)
