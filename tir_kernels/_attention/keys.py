"""Key sources: where attention's keys and values lie.

The plain loops and both hardware forms find them only through these classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.tir_kernels._indexing import Index, Keep, at, clamp, i32, i64, span
from tirsched.tir_kernels._loops import when

Row: TypeAlias = Callable[[Index], ir.TensorLoad]  # from a column to its element


class Sequence(NamedTuple):
    b: Expr
    first_query: Expr
    queries: Expr
    first_key: Expr
    keys: Expr


@dataclass(frozen=True, eq=False)
class KeySource(ABC):
    """Keys and values as stacks of matrices, one for each `outer` index and head."""

    tensors: Mapping[str, Buffer]
    row_axis: ClassVar[int] = -3

    @abstractmethod
    def element(self, name: str, outer: Index, head: Index, row: Index, column: Index) -> Expr:
        """Of "k" or "v"."""

    @property
    def heads(self) -> int:
        return int(self.tensors["k"].shape[-2])

    @property
    def capacity(self) -> Expr:
        """The most keys that a sequence can have."""
        return self.tensors["k"].shape[-3]

    @property
    def page(self) -> int:
        """The rows of a matrix, if a sequence's keys lie in several; else 0."""
        return 0

    @property
    def is_ragged(self) -> bool:
        """Whether other data may follow a sequence's last key."""
        return "lengths" in self.tensors

    @property
    def has_memory(self) -> Expr:
        """Whether there is a place to read, which even a wrong index can be clamped to."""
        return tirx.const(True, "bool")

    def keys_of(self, b: Expr, capacity: Expr, keep: Keep) -> tuple[Expr, Expr]:
        """Sequence `b`'s `first_key` and `keys`, clamped so that they never lead outside."""
        if "lengths" in self.tensors:
            return i32(0), keep(clamp(at(self.tensors["lengths"], b), 0, capacity))
        return i32(0), i32(capacity)

    def outer_of(self, sequence: Sequence, j: Index) -> Expr:
        """The matrix that holds key `j`, which is below the capacity."""
        return sequence.b

    def row_of(self, sequence: Sequence, j: Index) -> Expr:
        """Its row there."""
        return sequence.first_key + j

    def lookup(self, sequence: Sequence, j: Index) -> ir.TensorLoad | None:
        """What `outer_of` loads, if anything."""
        return None

    def if_writable(self, sequence: Sequence, j: Index, store: tirx.Stmt) -> tirx.Stmt:
        return store

    def row(
        self, name: str, sequence: Sequence, j: Expr, head: Index, keep: Keep = lambda value: value
    ) -> Row:
        outer = self.outer_of(sequence, j)
        outer = keep(outer) if self.page else outer
        return lambda column: self.element(name, outer, head, self.row_of(sequence, j), column)


class DenseKeys(KeySource):
    """`k[batch, kv_len, head, dim]` and `v`, of which `lengths` count if there are any."""

    def element(self, name: str, outer: Index, head: Index, row: Index, column: Index) -> Expr:
        return at(self.tensors[name], outer, row, head, column)


class PackedKeys(KeySource):
    """`k[token, head, dim]` and `v`, which `kv_offsets` cut into sequences."""

    is_ragged = True

    def element(self, name: str, outer: Index, head: Index, row: Index, column: Index) -> Expr:
        return at(self.tensors[name], row, head, column)

    def keys_of(self, b: Expr, capacity: Expr, keep: Keep) -> tuple[Expr, Expr]:
        return span(self.tensors["kv_offsets"], b, capacity, keep)


class PagedKeys(KeySource):
    """`pages[id, 2, head, page, dim]`, and a row of `table` with each sequence's ids."""

    row_axis, is_ragged = -2, True

    def element(self, name: str, outer: Index, head: Index, row: Index, column: Index) -> Expr:
        return at(self.tensors["pages"], outer, "kv".index(name), head, row, column)

    @property
    def heads(self) -> int:
        return int(self.tensors["pages"].shape[2])

    @property
    def capacity(self) -> Expr:
        return self.tensors["table"].shape[-1] * self.page

    @property
    def page(self) -> int:
        return int(self.tensors["pages"].shape[3])

    @property
    def has_memory(self) -> Expr:
        return self.tensors["pages"].shape[0] > 0

    def lookup(self, sequence: Sequence, j: Index) -> ir.TensorLoad:
        return at(self.tensors["table"], sequence.b, j // self.page)

    def outer_of(self, sequence: Sequence, j: Index) -> Expr:
        return clamp(self.lookup(sequence, j), 0, self.tensors["pages"].shape[0] - 1)

    def row_of(self, sequence: Sequence, j: Index) -> Expr:
        return j % self.page

    def if_writable(self, sequence: Sequence, j: Index, store: tirx.Stmt) -> tirx.Stmt:
        page = self.lookup(sequence, j)
        return when(tirx.all(page >= 0, i64(page) < self.tensors["pages"].shape[0]), store)


class CachePages(PagedKeys):
    """TVM's cache has all ids in one list, in which a sequence's `first_key` is its first entry."""

    def keys_of(self, b: Expr, capacity: Expr, keep: Keep) -> tuple[Expr, Expr]:
        tensors = self.tensors
        first, pages = span(tensors["table_offsets"], b, tensors["table"].shape[0], keep)
        last = clamp(at(tensors["last_lengths"], b), 0, self.page)
        return first, keep(tirx.max((pages - 1) * self.page + last, 0))

    def lookup(self, sequence: Sequence, j: Index) -> ir.TensorLoad:
        table = self.tensors["table"]
        return at(table, tirx.min(sequence.first_key + j // self.page, i32(table.shape[0]) - 1))


class SlidingPages(CachePages):
    """A sequence's pages hold its sinks, then a gap, and then its window.

    The gap may never have been written, and it ends anywhere, so each key is looked up alone.
    `length_info` has the last page's length, where the window starts, and the number of sinks.
    """

    page = 1

    @property
    def _slots(self) -> int:
        return int(self.tensors["pages"].shape[3])

    @property
    def capacity(self) -> Expr:
        return self.tensors["table"].shape[0] * self._slots

    def _gap(self, b: Expr) -> Expr:
        info = self.tensors["length_info"]
        return clamp(at(info, 1, b) - at(info, 2, b), 0, self.capacity)

    def _slot(self, sequence: Sequence, j: Index) -> Expr:
        sinks = at(self.tensors["length_info"], 2, sequence.b)
        return j + tirx.Select(j < sinks, 0, self._gap(sequence.b))

    def keys_of(self, b: Expr, capacity: Expr, keep: Keep) -> tuple[Expr, Expr]:
        tensors = self.tensors
        first, pages = span(tensors["table_offsets"], b, tensors["table"].shape[0], keep)
        last = clamp(at(tensors["length_info"], 0, b), 0, self._slots)
        return first, keep(tirx.max((pages - 1) * self._slots + last - self._gap(b), 0))

    def lookup(self, sequence: Sequence, j: Index) -> ir.TensorLoad:
        return super().lookup(sequence, self._slot(sequence, j) // self._slots)

    def row_of(self, sequence: Sequence, j: Index) -> Expr:
        return self._slot(sequence, j) % self._slots


def key_source(tensors: Mapping[str, Buffer]) -> KeySource:
    if "length_info" in tensors:
        return SlidingPages(tensors)
    if "pages" in tensors:
        return (CachePages if "table_offsets" in tensors else PagedKeys)(tensors)
    return (PackedKeys if "kv_offsets" in tensors else DenseKeys)(tensors)
