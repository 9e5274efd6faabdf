"""The warps that carry Mamba-2's state through a chunk."""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.scan.carried import CarriedState
from tirsched.schedules.scan.storage import SharedStorage
from tirsched.schedules.scan.terms import gate
from tirsched.schedules.tiles.operands import narrowed, widened


class StateWarps(CarriedState):
    def __init__(self, shared: SharedStorage, warp: Expr) -> None:
        super().__init__(shared, warp)
        scan = self.scan
        rows = [tirx.min(shared.column + line.row, scan.dim - 1) for line in self.y.lines]
        self.skips = [code.variable("skip", scan.skip(shared.head, p)) for p in rows if "D" in scan]

    def update(
        self, slot: Expr, chunk: Expr, wait_for_scores: Callable[[], None] = lambda: None
    ) -> None:
        scan, shared, product, y = self.scan, self.shared, self.product, self.y
        # Loads from shared memory are slow under a product, so all come first.
        x = self.read("x", slot)
        table = shared.decays_and_weights(slot)
        since_start, weights = map(y.spread, table.of_columns(y))
        kept = table.first(y.columns - 1)

        self.make_room()
        self.recall(slot, C=y)
        held = zip(widened(scan.dtype, x), weights, y.by_line(self.scales(-1)), strict=True)
        self.take_in(slot, narrowed(scan.dtype, (v * w * scale for v, w, scale in held)), kept)

        product.wait(1, y)
        scales = y.by_line(self.scales(1))
        for index, (value, own) in enumerate(zip(y.registers, widened(scan.dtype, x), strict=True)):
            decayed = value * since_start[index] * scales[index]
            code.assign(
                value, decayed + self.skips[index // 2 % 2] * own if self.skips else decayed
            )
        wait_for_scores()
        product.start(y, [x], shared.scores(chunk))
        product.wait(0, y, self.state)
        if "z" in scan:
            gate(scan.dtype, y, self.read("z", slot))
        self.write_output(slot, chunk)
