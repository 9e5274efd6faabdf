"""Key sources: where attention's keys and values lie.

The plain loops and both hardware forms find them only through these classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.tir_kernels import _e4m3
from tirsched.tir_kernels._indexing import Index, Keep, at, clamp, f32, i32, i64, span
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
    names: ClassVar[str] = "kv"  # of what lies apart

    @abstractmethod
    def element(self, name: str, outer: Index, head: Index, row: Index, column: Index) -> Expr:
        """Of "k" or "v"."""

    def value(self, element: Expr) -> Expr:
        """An element in float32, before its `scale`."""
        return f32(element)

    def scale(self, name: str, head: Index) -> Expr | None:
        return None

    def stored(self, name: str, head: Index, value: Expr) -> Expr:
        """The element for a new value."""
        return value

    @property
    def item_bytes(self) -> int:
        return 2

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

    def outer_of(self, name: str, sequence: Sequence, j: Index) -> Expr:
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
        outer = self.outer_of(name, sequence, j)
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
        return self.slots

    @property
    def slots(self) -> int:
        return int(self.tensors["pages"].shape[-2])

    @property
    def has_memory(self) -> Expr:
        return self.tensors["pages"].shape[0] > 0

    def lookup(self, sequence: Sequence, j: Index) -> ir.TensorLoad:
        return at(self.tensors["table"], sequence.b, j // self.page)

    def outer_of(self, name: str, sequence: Sequence, j: Index) -> Expr:
        return clamp(self.lookup(sequence, j), 0, self.tensors["pages"].shape[0] - 1)

    def row_of(self, sequence: Sequence, j: Index) -> Expr:
        return j % self.page

    def if_writable(self, sequence: Sequence, j: Index, store: tirx.Stmt) -> tirx.Stmt:
        page = self.lookup(sequence, j)
        return when(tirx.all(page >= 0, i64(page) < self.tensors["pages"].shape[0]), store)


class Fp8Pages(PagedKeys):
    """Pages of e4m3, with a scale for each head's keys and one for its values."""

    item_bytes = 1

    def value(self, element: Expr) -> Expr:
        return _e4m3.decoded(tirx.reinterpret("uint8", element))

    def scale(self, name: str, head: Index) -> Expr:
        return at(self.tensors[f"{name}_scale"], head)

    def stored(self, name: str, head: Index, value: Expr) -> Expr:
        byte = _e4m3.encoded(tirx.Div(f32(value), self.scale(name, head)))
        return tirx.reinterpret(str(self.tensors["pages"].dtype), byte)


class LatentPages(PagedKeys):
    """`pages[id, page, dim]`, which all heads share. A key's first columns are its value."""

    names, heads = "k", 1

    def element(self, name: str, outer: Index, head: Index, row: Index, column: Index) -> Expr:
        return at(self.tensors["pages"], outer, row, column)


@dataclass(frozen=True, eq=False)
class CachePages(PagedKeys):
    """TVM's cache has all ids in one list, in which a sequence's `first_key` is its first entry.

    While it `rotates`, each entry's keys lie in a page of their own, in `key_pages`.
    """

    rotates: Expr = None

    def element(self, name: str, outer: Index, head: Index, row: Index, column: Index) -> Expr:
        if name == "k" and "key_pages" in self.tensors:
            return at(self.tensors["key_pages"], outer, 0, head, row, column)
        return super().element(name, outer, head, row, column)

    def outer_of(self, name: str, sequence: Sequence, j: Index) -> Expr:
        page = super().outer_of(name, sequence, j)
        if name == "k" and "key_pages" in self.tensors:
            return tirx.Select(self.rotates, self.entry_of(sequence, j), page)
        return page

    def keys_of(self, b: Expr, capacity: Expr, keep: Keep) -> tuple[Expr, Expr]:
        tensors = self.tensors
        first, pages = span(tensors["table_offsets"], b, tensors["table"].shape[0], keep)
        last = clamp(at(tensors["last_lengths"], b), 0, self.page)
        return first, keep(tirx.max((pages - 1) * self.page + last, 0))

    def entry_of(self, sequence: Sequence, j: Index) -> Expr:
        last = i32(self.tensors["table"].shape[0]) - 1
        return tirx.min(sequence.first_key + self._slot(sequence, j) // self.slots, last)

    def lookup(self, sequence: Sequence, j: Index) -> ir.TensorLoad:
        return at(self.tensors["table"], self.entry_of(sequence, j))

    def _slot(self, sequence: Sequence, j: Index) -> Index:
        return j


class LatentCachePages(LatentPages, CachePages):
    pass


class SlidingPages(CachePages):
    """A sequence's pages hold its sinks, then a gap, and then its window.

    The gap may never have been written, and it ends anywhere, so each key is looked up alone.
    `length_info` has the last page's length, where the window starts, and the number of sinks.
    """

    page = 1

    @property
    def capacity(self) -> Expr:
        return self.tensors["table"].shape[0] * self.slots

    def _gap(self, b: Expr) -> Expr:
        info = self.tensors["length_info"]
        return clamp(at(info, 1, b) - at(info, 2, b), 0, self.capacity)

    def _slot(self, sequence: Sequence, j: Index) -> Expr:
        sinks = at(self.tensors["length_info"], 2, sequence.b)
        return j + tirx.Select(j < sinks, 0, self._gap(sequence.b))

    def keys_of(self, b: Expr, capacity: Expr, keep: Keep) -> tuple[Expr, Expr]:
        tensors = self.tensors
        first, pages = span(tensors["table_offsets"], b, tensors["table"].shape[0], keep)
        last = clamp(at(tensors["length_info"], 0, b), 0, self.slots)
        return first, keep(tirx.max((pages - 1) * self.slots + last - self._gap(b), 0))

    def row_of(self, sequence: Sequence, j: Index) -> Expr:
        return self._slot(sequence, j) % self.slots


def key_source(tensors: Mapping[str, Buffer]) -> KeySource:
    if "pages" not in tensors:
        return (PackedKeys if "kv_offsets" in tensors else DenseKeys)(tensors)
    if len(tensors["pages"].shape) == 3:
        return (LatentCachePages if "table_offsets" in tensors else LatentPages)(tensors)
    if "table_offsets" in tensors:
        return (SlidingPages if "length_info" in tensors else CachePages)(tensors)
    return (Fp8Pages if "k_scale" in tensors else PagedKeys)(tensors)
