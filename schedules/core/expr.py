"""Small queries and rewrites on TensorIR expressions."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad
from tvm.tirx import Buffer, Expr, Var

_PURE = (0, 1)  # the effect kinds of annotations and of pure functions
_INDEX_TYPES = ("int32", "int64")
Kinds = type | tuple[type, ...]


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype)


def cast(dtype: str, value: Expr | int) -> Expr:
    if isinstance(value, int | tirx.IntImm):
        return tirx.const(int(value), dtype)
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def i64(value: Expr | int) -> Expr:
    return cast("int64", value)


def i32(value: Expr | int) -> Expr:
    return cast("int32", value)


def u32(value: Expr | int) -> Expr:
    return cast("uint32", value)


def widened(index: Expr) -> Expr:
    """`index` computed in int64 throughout, so that the simplifier sees through it."""
    if isinstance(index, int) or dtype_of(index) not in _INDEX_TYPES:  # others wrap around
        return i64(index)
    if isinstance(index, tirx.Cast) and dtype_of(index.value) in _INDEX_TYPES:
        return widened(index.value)
    if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul | tirx.FloorDiv | tirx.FloorMod):
        return type(index)(widened(index.a), widened(index.b))
    return i64(index)


def static(value: Expr | int) -> int | None:
    return int(value) if isinstance(value, int | tirx.IntImm) else None


def item_bytes(dtype: object) -> int:
    return tvm.DataType(str(dtype)).bits // 8


def simplify(expr: Expr) -> Expr:
    return tvm.sym.Analyzer().simplify(expr)


def same(a: Any, b: Any) -> bool:
    return tvm_ffi.structural_equal(a, b)


def are_equal(a: Expr | int, b: Expr | int) -> bool:
    """For integers, however they are written."""
    return static(simplify(widened(a) - widened(b))) == 0


def find(root: Any, kind: Kinds) -> list[Any]:
    """Every node of `kind` under `root`, children first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append), order="post")
    return found


def outermost(root: Any, kind: Kinds, wanted: Callable[[Any], object]) -> list[Any]:
    """The `wanted` nodes of `kind` that lie under no other such node."""
    found: list[Any] = []

    def collect(node: Any) -> tvm_ffi.WalkResult | None:
        if not wanted(node):
            return None
        found.append(node)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(root, (kind, collect), order="pre")
    return found


def rewrite(root: Any, kind: Kinds, change: Callable[[Any], Any], order: str = "post") -> Any:
    """`root` with `change(node)` in place of each node of `kind`; "post" takes children first.

    An exception is raised only afterwards: unwinding through TVM's C++ corrupts the heap.
    """
    errors: list[BaseException] = []

    def guarded(node: Any) -> Any:
        try:
            return node if errors else change(node)
        except BaseException as error:
            errors.append(error)
            return node

    result = tvm_ffi.structural_map(root, (kind, guarded), order=order)
    if errors:
        raise errors[0]
    return result


def replace(root: Any, kind: Kinds, nodes: Mapping[Any, Any]) -> Any:
    """`root` with the very nodes that are keys of `nodes` replaced."""
    return rewrite(root, kind, lambda node: nodes.get(node, node), order="pre")


def loads(root: Any) -> list[TensorLoad]:
    return find(root, TensorLoad)


def used(root: Any, variables: Iterable[Var]) -> list[Var]:
    """Those of `variables` that `root` depends on, in their given order."""
    present = set(find(root, Var))
    return [variable for variable in variables if variable in present]


def substitute(root: Any, values: Mapping[Var, Any]) -> Any:
    return tvm_ffi.structural_map(root, (Var, lambda variable: values.get(variable, variable)))


def replace_load(root: Any, load: TensorLoad, value: Expr) -> Any:
    return rewrite(root, TensorLoad, lambda other: value if same(other, load) else other)


def replace_equal(root: Any, values: Mapping[Expr, Expr]) -> Any:
    """`root` with every part that equals a key of `values` replaced, the outermost first."""

    def change(node: Expr) -> Expr:
        return next((new for old, new in values.items() if same(node, old)), node)

    return (
        rewrite(root, tuple({type(old) for old in values}), change, order="pre") if values else root
    )


def without_widening(expr: Expr) -> Expr:
    """`expr` less any casts from a float type to float32, which change no value."""
    while (
        isinstance(expr, tirx.Cast)
        and dtype_of(expr) == "float32"
        and dtype_of(expr.value) in ("float16", "bfloat16", "float32")
    ):
        expr = expr.value
    return expr


def is_conditional(root: Any) -> bool:
    """Whether `root` has a branch that may protect a load from running."""
    return any(call.op.same_as(_IF_THEN_ELSE) for call in find(root, tvm.ir.Call))


def branch_parts(node: Expr) -> list[Expr]:
    """The condition and both values of a select or an `if_then_else`; none for another node."""
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    return (
        list(node.args) if isinstance(node, tvm.ir.Call) and node.op.same_as(_IF_THEN_ELSE) else []
    )


def all_of(conditions: Iterable[Expr | bool]) -> Expr:
    result = tirx.const(True, "bool")
    for condition in conditions:
        result = tirx.all(result, condition)
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """The reverse of `all_of`."""
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [] if static(condition) else [condition]


def negated(condition: Expr) -> Expr:
    """With the negation moved inward, as far as a NaN cannot tell."""
    if isinstance(condition, tirx.Not):
        return condition.a
    if isinstance(condition, tirx.And | tirx.Or):
        other = tirx.Or if isinstance(condition, tirx.And) else tirx.And
        return other(negated(condition.a), negated(condition.b))
    opposite = _OPPOSITES.get(type(condition))
    whole = opposite and "float" not in dtype_of(condition.a)
    return opposite(condition.a, condition.b) if opposite and whole else tirx.Not(condition)


def function_name(node: Expr) -> str:
    """Of a call of one of TVM's built-in functions; "" for any other node."""
    is_builtin = isinstance(node, tvm.ir.Call) and isinstance(node.op, tvm.ir.Op)
    return str(node.op.name).partition(".")[2] if is_builtin else ""


def without_lets(root: Any) -> Any:
    return rewrite(root, tirx.Let, lambda let: substitute(let.body, {let.var: let.value}))


def scalars(root: Any) -> list[Var]:
    """The variables under `root` that are no tensors."""
    return [one for one in dict.fromkeys(find(root, Var)) if isinstance(one.ty, tvm.ir.PrimType)]


_OPPOSITES = {tirx.LT: tirx.GE, tirx.LE: tirx.GT, tirx.EQ: tirx.NE}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}
_IF_THEN_ELSE = tirx.if_then_else(Var("c", "bool"), 0, 1).op


def buffers_of(root: object) -> list[Buffer]:
    return list(dict.fromkeys(load.source for load in loads(root)))


def is_pure(root: Any) -> bool:
    """Whether all that it calls are built-in functions without effects."""
    return all(
        isinstance(call.op, tvm.ir.Op)
        and call.op.get_attr("TCallEffectKind") in _PURE
        and isinstance(call.ty, tvm.ir.PrimType)
        for call in find(root, tvm.ir.Call)
    )


def moving_index(load: TensorLoad) -> list[Expr]:
    """Without the entries for axes of one element."""
    pairs = zip(load.indices, load.source.shape, strict=True)
    return [at for at, size in pairs if static(size) != 1]
