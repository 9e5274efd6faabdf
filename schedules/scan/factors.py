"""The fused scan's factors that follow from dt. One warp makes those of a chunk."""

from collections.abc import Iterable

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.storage import SharedStorage
from tirsched.schedules.scan.terms import LOG2_E, decay_in
from tirsched.schedules.tiles import shuffles
from tirsched.tir_kernels._indexing import at, f32

# It leaves 4e-18 of a state. A lower one would only cost the running sums their precision.
_LEAST_G = -40.0


class Factors:
    def __init__(self, shared: SharedStorage) -> None:
        self.shared, self.scan, self.cta = shared, shared.scan, shared.cta
        self.tokens = shared.config.tokens
        self.raw = {
            n: code.registers("raw", 2, str(self.scan[n].dtype))
            for n in ("dt", "g", "decay")
            if n in self.scan
        }
        if "A" in self.scan:
            self.rate = code.variable("rate", f32(at(self.scan["A"], shared.head)) * LOG2_E)

    def _pair(self, chunk: Value) -> list[tuple[Expr, Expr]]:
        """This lane's two tokens, and whether each exists."""
        lane, length = self.cta.lane, self.shared.sequence.length
        tokens = [chunk * self.tokens + 2 * lane + odd for odd in (0, 1)]
        return [(t, tirx.all(lane < self.tokens // 2, t < length)) for t in tokens]

    def load_steps(self, chunk: Value) -> None:
        shared = self.shared
        for odd, (t, exists) in enumerate(self._pair(chunk)):
            with code.when(exists):
                for name, raw in self.raw.items():
                    code.assign(raw[odd], self.scan.of_token(name, shared.sequence, t, shared.head))

    def sum_decays(self, chunk: Expr, slot: Expr) -> None:
        lane, exist = self.cta.lane, [exists for _, exists in self._pair(chunk)]

        def masked(values: Iterable[Expr]) -> list[Expr]:
            pairs = zip(exist, values, strict=True)
            return [code.variable("step", tirx.Select(*pair, f32(0))) for pair in pairs]

        steps = masked(self.scan.step_size(raw, self.shared.head) for raw in self.raw["dt"])
        if self.scan.is_delta:
            given = map(f32, self.raw["g"]) if "g" in self.raw else map(_log, self.raw["decay"])
            logs = masked(tirx.Select(g < _LEAST_G, _LEAST_G, g) for g in given)
            rate = LOG2_E
        else:
            logs, rate = steps, self.rate
        before, upto = shuffles.running_sum((logs[0] + logs[1]) * rate, lane)
        sums = [code.variable("sum", before + logs[0] * rate), upto]
        last, power = shuffles.from_lane(upto, self.tokens // 2 - 1), decay_in(self.scan)
        weights = [power(last - own) * step for own, step in zip(sums, steps, strict=True)]
        with code.when(lane < self.tokens // 2):
            self.shared.sums_and_steps(slot).write(lane, sums, steps)
            self.shared.decays_and_weights(slot).write(lane, [*map(tirx.exp2, sums)], weights)


def _log(decay: Expr) -> Expr:
    return code.kept(tirx.log(f32(decay)))
