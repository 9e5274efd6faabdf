"""A norm in a GEMV's prologue. Each CTA works it out again, while its first weights arrive."""

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.products.gemv.weights import row_loads
from tirsched.schedules.tiles import halves, launch, memory
from tirsched.schedules.tiles.fragment import fold as fold_lane
from tirsched.schedules.tiles.reduction import across_threads


def shared_bytes(folds: int, threads: int) -> int:
    return folds * threads // WARP * 4


def normed(product: Product, cta: launch.Cta, depths: list[Expr]) -> list[list[Expr]]:
    """Four pairs of activations for each depth. The CTA's depths must cover the row once."""
    (loads, _), results = row_loads(product), dict[Var, Expr]()
    vectors = [_Vector(product, loads, depth) for depth in depths]
    for fold in product.folds:
        term = _hoisted(product, ex.substitute(fold.term, results))
        parts = (
            code.select(vector.exists, fold_lane(vector.each(term), fold.combine), fold.start)
            for vector in vectors
        )
        own = code.variable("own", fold_lane([*parts], fold.combine, 1))
        results[fold.result] = across_threads(cta, own, cta.threads, fold.combine, fold.start)
    x, words = _hoisted(product, ex.substitute(product.x, results)), []
    for vector in vectors:
        values = vector.each(x)
        pairs = map(halves.join, values[::2], values[1::2])
        words.append([code.kept(code.select(vector.exists, pair, ex.u32(0))) for pair in pairs])
    return words


def _hoisted(product: Product, value: Expr) -> Expr:
    """With what is the same all along the row in registers."""
    kinds = ir.Call, tirx.Div, tirx.Cast

    def is_constant(node: Expr) -> bool:
        return ex.dtype_of(node) == "float32" and not ex.used(node, product.depth.extents)

    nodes = ex.outermost(value, kinds, is_constant)
    return ex.replace(value, kinds, {node: code.kept(node) for node in nodes})


class _Vector:
    """Eight neighbours of every tensor that the row reads."""

    def __init__(self, product: Product, loads: list[ir.TensorLoad], depth: Expr) -> None:
        self._product, self._depth, self.exists = product, depth, code.kept(depth < product.k)
        self._values: dict[Expr, list[Expr]] = {}
        for load in loads:
            wide = (dtype := ex.dtype_of(load)) == "float32"
            words = code.registers("row", 8 if wide else 4, dtype if wide else "uint32", 0)
            with code.when(self.exists):
                for at in range(0, len(words), 4):
                    memory.load_global(words[at : at + 4], product.at(load, k=depth + at))
            halved = (halves.unpack(dtype, word, odd) for word in words for odd in (0, 1))
            self._values[load] = words if wide else [*halved]

    def each(self, value: Expr) -> list[Expr]:
        places = ({load: own[at] for load, own in self._values.items()} for at in range(8))
        values = (ex.replace_equal(value, known) for known in places)
        return [
            halves.with_quick_rounding(self._product.at(one, k=self._depth + at))
            for at, one in enumerate(values)
        ]
