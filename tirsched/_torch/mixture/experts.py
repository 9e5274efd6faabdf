"""The experts, read back from their sum. Each row belongs to a pair of a token and an expert.

The rows are sorted by expert for a grouped product, or each has its own copy of the weights.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from tirsched._torch.mixture.activation import Gated, gated
from tirsched._torch.mixture.nodes import (
    Mismatch,
    choices,
    count,
    descends,
    name_of,
    operands,
    plain,
    require,
    shape,
    sort_of,
)


class Product(NamedTuple):
    x: fx.Node
    weights: fx.Node
    transposed: bool  # they are [expert, k, n]
    bias: fx.Node | None

    @property
    def sizes(self) -> list[int]:
        """The experts, n and k."""
        experts, *rest = shape(self.weights)
        return [experts, *(rest[::-1] if self.transposed else rest)]


class Experts(NamedTuple):
    x: fx.Node
    ids: fx.Node
    gates: fx.Node
    top_k: int
    up: Product
    gated: Gated
    down: Product


def experts_summed_by(total: fx.Node) -> Experts:
    """Raises `Mismatch`."""
    match operands(total, "sum.dim_IntList"):
        case (rows, [1 | -2]) | (rows, [1 | -2], False) if len(shape(rows)) == 3:
            require(all(isinstance(size, int) for size in shape(rows)[1:]))
            return _Reader(*shape(rows)).read(rows)
    raise Mismatch


@dataclass
class _Reader:
    tokens: Any
    top_k: int
    hidden: int
    sort: fx.Node | None = None  # that gave the rows their present order
    ids: fx.Node | None = None

    def read(self, rows: fx.Node) -> Experts:
        rows = self._sorted(rows)
        rows, gates = self._ungated(rows)
        down = self._product(self._sorted(rows))
        experts, hidden, inner = down.sizes
        both = gated(down.x, inner)
        up = self._product(both.both)
        require(hidden == self.hidden and up.sizes == [experts, 2 * inner, hidden])
        require((up.bias is None) == (down.bias is None))
        x = self._tokens(up.x)
        require(count(x) == self.tokens * hidden and count(gates) == self.tokens * self.top_k)
        assert self.ids is not None
        return Experts(x, self.ids, gates, self.top_k, up, both, down)

    def _is_by_pair(self, node: fx.Node) -> bool:
        return shape(node)[:1] == [self.tokens * self.top_k]

    def _sorted(self, rows: fx.Node) -> fx.Node:
        """The rows before they were put back in order, if that is the last step."""
        node = plain(rows)
        match operands(node, "index.Tensor"):
            case (source, [places]):
                match operands(plain(places), "index_put.default"):
                    case (_, [order], numbers) if _counts_up(numbers) and shape(numbers) == shape(
                        order
                    ):
                        return self._in_order(order, source)
                if (again := sort_of(plain(places), 1)) and not descends(again):
                    return self._in_order(again.args[0], source)
        match operands(node, "index_put.default"):
            case (_, [order], source) if shape(source) == shape(node):
                require(self._is_by_pair(node))
                return self._in_order(order, source)
        return rows

    def _in_order(self, order: fx.Node, rows: fx.Node) -> fx.Node:
        sort = sort_of(plain(order), 1)
        require(sort and not descends(sort) and not self.sort)
        require(len(shape(sort.args[0])) == 1 and self._is_by_pair(rows))
        self._note_ids(sort.args[0])
        self.sort = sort
        return rows

    def _note_ids(self, ids: fx.Node) -> None:
        self.ids = self.ids or plain(ids)
        require(self.ids is plain(ids) and count(ids) == self.tokens * self.top_k)

    def _unsorted(self, node: fx.Node) -> fx.Node:
        """What `node` holds in the rows' present order, in the pairs' own."""
        if self.sort is None:
            return node
        if sort_of(plain(node), 0) is self.sort:
            return self.sort.all_input_nodes[0]
        match operands(plain(node), "index.Tensor"):
            case (source, [order]) if sort_of(plain(order), 1) is self.sort:
                require(self._is_by_pair(source))
                return source
        raise Mismatch

    def _ungated(self, rows: fx.Node) -> tuple[fx.Node, fx.Node]:
        leading = shape(node := plain(rows))[:-1]
        factors = operands(node, "mul.Tensor")
        for results, gates in zip(factors, factors[::-1], strict=True):
            if shape(results) == [*leading, self.hidden] and shape(gates) == [*leading, 1]:
                return results, self._unsorted(gates)
        raise Mismatch

    def _of_expert(self, node: fx.Node, axes: int) -> fx.Node:
        """The table from which each row takes its expert's entry."""
        match operands(plain(node), "index.Tensor"):
            case (table, [ids]) if len(shape(table)) == axes:
                # PyTorch counts a negative id from the end, where `moe` leaves it out.
                require(choices(ids) <= shape(table)[0])
                self._note_ids(self._unsorted(ids))
                return table
        raise Mismatch

    def _product(self, rows: fx.Node) -> Product:
        match operands(node := plain(rows), "add.Tensor"):
            case (sums, biases) if shape(sums) == shape(biases) and not node.kwargs:
                product, bias = self._product(sums), self._of_expert(biases, 2)
                require(product.bias is None and shape(bias) == product.sizes[:2])
                return product._replace(bias=bias)
        match operands(node, "bmm.default"):
            case (x, weights) if shape(x)[1] == 1:
                return self._oriented(x, self._matrices(weights), True)
            case (weights, x) if shape(x)[2] == 1:
                return self._oriented(x, self._matrices(weights), False)
        match operands(node, "_grouped_mm.default", "grouped_mm_fallback.default"):
            case (x, weights, ends) if len(shape(x)) == 2 and len(shape(weights)) == 3:
                require(self.sort and not node.kwargs and self._is_by_pair(x))
                self._require_ends(ends, shape(weights)[0])
                return self._oriented(x, weights, True)
        raise Mismatch

    def _matrices(self, each: fx.Node) -> fx.Node:
        table = self._of_expert(each, 3)
        require(shape(table)[1:] == shape(each)[1:])
        return table

    def _oriented(self, x: fx.Node, weights: fx.Node, transposed: bool) -> Product:
        match operands(weights, "permute.default"):
            case (stored, [0, 2, 1]):
                return self._oriented(x, stored, not transposed)
        require(all(isinstance(size, int) for size in shape(weights)))
        return Product(x, weights, transposed, None)

    def _require_ends(self, ends: fx.Node, experts: int) -> None:
        match operands(plain(ends), "cumsum.default"):
            case (counts, 0 | -1):
                match operands(plain(counts), "histc.default"):
                    case (ids, bins, 0, last) if bins == experts == last + 1:
                        sorted_ids = sort_of(plain(ids), 0) is self.sort
                        return self._note_ids(self._unsorted(ids) if sorted_ids else ids)
        raise Mismatch

    def _tokens(self, rows: fx.Node) -> fx.Node:
        """The input, of which each pair has its token's row."""
        match operands(plain(rows), "index.Tensor"):
            case (x, [places]) if shape(x) == [self.tokens, self.hidden]:
                division = plain(places)
                match operands(division, "div.Tensor_mode"):
                    case (order, self.top_k) if division.kwargs.get("rounding_mode"):
                        require(self.sort and sort_of(plain(order), 1) is self.sort)
                        return x
                require(_counts_up(self._repeated(self._unsorted(places), [])))
                return x
        return self._repeated(self._unsorted(rows), [self.hidden])

    def _repeated(self, node: fx.Node, row: list[int]) -> fx.Node:
        """What it repeats for each of a token's experts."""
        if self.top_k == 1:
            return node
        require(name_of(node := plain(node)) == "expand.default")
        (source, *_) = node.all_input_nodes
        require(shape(node) == [self.tokens, self.top_k, *row])
        require(shape(source) == [self.tokens, 1, *row])
        return source


def _counts_up(node: fx.Node) -> bool:
    match operands(plain(node), "arange.start_step"):
        case (0, _) | (0, _, 1):
            return True
    return False
