"""Like work on one input becomes one kernel, whose output holds the results side by side.

That serves the products that make Q, K and V, and the rotary embedding of Q and K. Each part still
reads its own weights, so none is copied.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched._graph.attention import is_attention
from tirsched._graph.graph import Graph, Node, Tensor
from tirsched._graph.indices import ranges_of, tidied
from tirsched._graph.kernel import Kernel, Step, axes_over, elements
from tirsched._graph.products import is_product, is_read_in_place
from tirsched._graph.rows import is_rowwise
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import require

_GRAIN = 64  # columns; a tile must lie within one part, and a narrower one would be slow
_MOST_PARTS = 4

Joined = tuple[Kernel, list[Kernel]]  # and for each part, the view that takes it out again


def join_products(graph: Graph) -> None:
    def can_join(node: Node) -> bool:
        read_in_place = all(is_attention(user) or not user.kernel.is_product for user in node.users)
        width = ex.static([*node.kernel.out.buffer.shape, 1][-1 - bool(node.kernel.out.axes)]) or 1
        return is_product(node) and read_in_place and width % _GRAIN == 0

    _join(graph, _by_input(filter(can_join, graph.nodes)), _by_columns)


def join_heads(graph: Graph) -> None:
    def can_join(node: Node) -> bool:
        kernel = node.kernel
        is_work = not kernel.is_product and not kernel.is_view and len(kernel.outputs) == 1
        return is_work and len(kernel.out.axes) == 4 and all(map(is_attention, node.users))

    _join(graph, _by_input(filter(can_join, graph.nodes)), _by_heads)
    # Q and K may also come from norms of their own, which are then ready at the same time.
    for attention in filter(is_attention, graph.nodes):
        own = [node for node in attention.producers if can_join(node) and node.users == [attention]]
        if not any(node.escapes or set(node.producers) & set(own) for node in own):
            _join(graph, [own], _by_heads)


def join_norms(graph: Graph) -> None:
    """Norms over whole parts of one product, as OLMo-2 has for Q and K, share a kernel."""
    for product in filter(is_product, graph.nodes):
        norms = [n for n in product.users if n.kernel.reductions and not n.kernel.is_product]
        others = {t for n in norms for t in n.inputs if t.node is not product and not t.is_early}
        alone = all(others <= {*norm.inputs} for norm in norms)  # such as the angles' sines
        fused = graph.fused(norms, []) if len(norms) > 1 and alone else None
        if fused and graph.once(is_rowwise, fused.kernel):
            graph.replace(fused)


def _by_input(nodes: Iterable[Node]) -> list[list[Node]]:
    families: dict[tuple[frozenset[Tensor], frozenset[Var]], list[Node]] = {}
    for node in nodes:
        late = frozenset(tensor for tensor in node.inputs if not _is_early(tensor))
        if not node.escapes:
            shared = frozenset(tensor for tensor in node.inputs if len(tensor.users) > 1)
            families.setdefault((late or shared, frozenset(node.kernel.variables)), []).append(node)
    return [nodes for (inputs, _), nodes in families.items() if inputs]


def _join(graph: Graph, families: list[list[Node]], join: Callable[[Kernel], Joined]) -> None:
    for family in families:
        for at in range(0, len(family) - 1, _MOST_PARTS):
            parts = family[at : at + _MOST_PARTS]
            both = graph.fused(parts, []) if len(parts) > 1 else None
            if both and (joined := graph.once(join, both.kernel)):
                whole = graph.add(Node(joined[0], both.inputs, [Tensor()]))
                for view, tensor in zip(joined[1], both.outputs, strict=True):
                    graph.replace(Node(view, whole.outputs, [tensor]))


def _is_early(tensor: Tensor) -> bool:
    """Whether it is a weight, or is made of weights alone."""
    node = tensor.node
    return (
        tensor.is_early
        if node is None
        else node.kernel.is_map and all(t.is_early for t in node.inputs)
    )


def _by_columns(kernel: Kernel) -> Joined:
    rank = len(kernel.out.axes)
    joined = _side_by_side(kernel, [*range(rank)], rank - 1)
    require(is_read_in_place(joined[0]), "the parts are quicker alone")
    return joined


def _by_heads(kernel: Kernel) -> Joined:
    """In the order of its largest input, which it then reads straight through."""
    out = kernel.out
    load = max(
        ex.loads(out.value), key=lambda one: (len(ex.used(one, out.axes)), elements(one.source))
    )
    shape = list(load.source.shape)
    offset = sum(at * math.prod(shape[n + 1 :]) for n, at in enumerate(load.indices))

    def stride(place: int) -> int:
        step = ex.substitute(offset, {out.axes[place]: out.axes[place] + 1}) - offset
        return (
            elements(blocks.buffer("step", [ex.simplify(step)], "int8"))
            if ex.used(load, [out.axes[place]])
            else 2**62
        )

    order = [*sorted(range(3), key=stride, reverse=True), 3]
    joined = _side_by_side(kernel, order, 2)
    require(is_rowwise(joined[0]), "the parts are quicker alone")
    return joined


def _side_by_side(kernel: Kernel, order: list[int], place: int) -> Joined:
    """The joined output has the parts' axes in `order`, and the parts follow along axis `place`."""
    require(all(len(step.axes) == len(order) for step in kernel.outputs), "their ranks differ")
    steps = [
        Step.over("part", {step.axes[at]: step.buffer.shape[at] for at in order}, step.value)
        for step in kernel.outputs
    ]
    joiner = _Joiner(kernel, [ex.static(step.buffer.shape[place]) or 0 for step in steps])
    out = joiner.joined(steps, place)
    whole = replace(kernel, reductions=(*joiner.reductions.values(),), outputs=(out,))
    views = []
    for step, first in zip(kernel.outputs, joiner.firsts, strict=False):
        source = blocks.buffer("whole", out.buffer.shape, str(out.buffer.dtype))
        index = [step.axes[at] + first * (n == place) for n, at in enumerate(order)]
        views.append(Kernel("", (source,), (), (tidied(replace(step, value=source[(*index,)])),)))
    return whole, views


class _Joiner:
    def __init__(self, kernel: Kernel, widths: list[int]) -> None:
        require(all(widths), "a part's width is symbolic")
        self.widths, self.firsts = widths, [0, *itertools.accumulate(widths)]
        self._steps = {step.buffer: step for step in kernel.reductions}
        self.reductions: dict[tuple[int, ...], Step] = {}

    def joined(self, steps: Sequence[Step], place: int) -> Step:
        """The parts must differ in nothing but what they load."""
        first, shapes = steps[0], [list(step.buffer.shape) for step in steps]
        require([ex.static(shape.pop(place)) for shape in shapes] == self.widths, "a part is cut")
        forms = [
            [shape, [*s.reduce.values()], s.start, str(s.buffer.dtype)]
            for s, shape in zip(steps, shapes, strict=True)
        ]
        require(all(ex.same(form, forms[0]) for form in forms), "their shapes differ")
        axes = axes_over([*shapes[0][:place], self.firsts[-1], *shapes[0][place:]])
        axis, values = [*axes][place], list[Expr]()
        for step, start in zip(steps, self.firsts, strict=False):
            value = step.at([one - start * one.same_as(axis) for one in axes])
            names = zip((*step.reduce, step.total), (*first.reduce, first.total), strict=True)
            values.append(ex.substitute(value, dict(names)))
        buffer = blocks.buffer(first.buffer.name, [*axes.values()], str(first.buffer.dtype))
        step = replace(first, buffer=buffer, axes=(*axes,), value=values[0])
        ranges = ranges_of(step)
        forms, loads = zip(*(_form(ranges.tidy(value)) for value in values), strict=True)
        form, example = max(zip(forms, loads, strict=True), key=lambda pair: len(pair[1]))
        columns = zip(
            *(_filled_up(*pair, form, example) for pair in zip(forms, loads, strict=True)),
            strict=True,
        )
        leaves = {_hole(at, parts[0]): self._leaf(parts, axis) for at, parts in enumerate(columns)}
        return replace(step, value=ex.substitute(form, leaves))

    def _leaf(self, parts: Sequence[Expr], axis: Var) -> Expr:
        steps = [self._steps.get(getattr(part, "source", None)) for part in parts]
        if not any(steps):
            value = parts[-1]
            for part, end in zip(parts[-2::-1], self.firsts[-2:0:-1], strict=True):
                value = tirx.if_then_else(axis < end, part, value)
            return parts[0] if all(ex.same(part, parts[0]) for part in parts) else value
        require(all(steps), "only some parts have a reduction")
        index = list(parts[0].indices)
        places = [at for at, one in enumerate(index) if one.same_as(axis)]
        require(len(places) == 1, "a reduction does not follow the joined axis")
        for part, start in zip(parts, self.firsts, strict=False):
            wanted = [ex.simplify(one - start * one.same_as(axis)) for one in index]
            require(
                ex.same(wanted, [*map(ex.simplify, part.indices)]),
                "the parts read their reductions otherwise",
            )
        if (key := (*map(id, steps),)) not in self.reductions:
            self.reductions[key] = self.joined([*filter(None, steps)], places[0])
        return self.reductions[key].buffer[(*index,)]


_HOLES: dict[tuple[int, str], Var] = {}


def _hole(place: int, like: Expr) -> Var:
    return _HOLES.setdefault((place, ex.dtype_of(like)), Var("hole", ex.dtype_of(like)))


def _form(value: Expr) -> tuple[Expr, list[Expr]]:
    """`value` with a hole for each of its loads, and those."""
    loads: list[Expr] = []

    def hole(load: ir.TensorLoad) -> Var:
        loads.append(load)
        return _hole(len(loads) - 1, load)

    return ex.rewrite(value, ir.TensorLoad, hole, order="pre"), loads


def _filled_up(own: Expr, loads: list[Expr], form: Expr, example: list[Expr]) -> list[Expr]:
    """A part without a bias has one of zero."""
    zeros = {
        _hole(at, like): ex.cast(ex.dtype_of(like), 0)
        for at, like in enumerate(example)
        if at >= len(loads)
    }
    if zeros:
        own, form = ex.simplify(own), ex.simplify(ex.substitute(form, zeros))
    require(ex.same(own, form) and len(zeros) <= 1, "the parts differ in their arithmetic")
    return [*loads, *zeros.values()]
