"""Makes floating-point functions as accurate as PyTorch's.

TVM always compiles CUDA with `--use_fast_math`, which swaps `pow`, `sin`, `log`, `tanh`, `exp`,
division and others for approximations: `pow` is NaN for a negative base, `sin` drifts with the
angle, and a quotient is 0 for a huge divisor. The flag leaves alone what is called by its name in
libdevice, CUDA's library of accurate functions, and the intrinsics that name their rounding.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.tirx import Expr

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core import quick
from tirsched.tir_kernels._options import HALF_DTYPES

_APPROXIMATED = ("cos", "exp", "exp10", "log", "log10", "log2", "pow", "sin", "tan", "tanh")
# LLVM's backend builds these from `exp`, `log` or series, which lose digits near 0 or overflow.
_FORMULAS = ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan", "tanh")
_OTHERS = ("atan2", "erf", "exp2", "fmod", "hypot", "log1p", "rsqrt", "sigmoid", "sqrt")
_ROUNDINGS = ("ceil", "floor", "nearbyint", "round", "trunc")
_FUNCTIONS = {*_APPROXIMATED, *_FORMULAS, *_OTHERS, *_ROUNDINGS}
_QUOTIENTS = (tirx.Div, tirx.FloorDiv, tirx.FloorMod)
_SMOOTH = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max)
_BIT_CASTS = {
    ("int32", "float32"): "__int_as_float",
    ("float32", "int32"): "__float_as_int",
    ("int64", "float64"): "__longlong_as_double",
    ("float64", "int64"): "__double_as_longlong",
}
_OR_NAN = """__device__ __forceinline__ float EXTREME_or_nan(float a, float b) {
  asm("EXTREME.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
"""
_ONE = tirx.const(1, "float32")


def accurate(root: Any, rounded: bool = False) -> Any:
    """`root`, an expression or statement for the GPU, with its functions made accurate.

    A value on its way to 16 bits gets a quick `exp`, `tanh`, `erf` and division, whose errors are
    far below that rounding. `rounded` says that `root` itself is such a value.
    """
    root = ex.rewrite(_in_float32(root), tirx.FloatImm, _printable)
    root = ex.rewrite(_quick(root) if rounded else root, tirx.Cast, _quick_if_narrowing)
    root = ex.rewrite(root, tirx.Select, _in_one_instruction)
    return ex.rewrite(root, (tirx.Div, ir.Call), _exact)


def accurate_kernels(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`accurate` for what a scheduled function runs on the GPU. The rest runs on the host."""
    kinds = tirx.For, tirx.AttrStmt
    kernels = {one: ex.rewrite(accurate(one), ir.Call, _by_bits) for one in kernels_in(func)}
    return func.with_body(ex.replace(func.body, kinds, kernels)) if kernels else func


def kernels_in(func: tirx.PrimFunc) -> list[tirx.Stmt]:
    def is_launch(stmt: tirx.Stmt) -> bool:
        if isinstance(stmt, tirx.For):
            return stmt.thread_binding is not None
        return bool(stmt.attr_key == "thread_extent")

    return ex.outermost(func.body, (tirx.For, tirx.AttrStmt), is_launch)


def accurate_on_cpu(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def from_libm(call: ir.Call) -> Expr:
        plain = ex.function_name(call) in _FORMULAS and ex.dtype_of(call) in ("float32", "float64")
        return libm(ex.function_name(call), *call.args) if plain else call

    return func.with_body(ex.rewrite(_in_float32(func.body), ir.Call, from_libm))


def libm(name: str, *values: Expr) -> Expr:
    """A function of C's math library, which CUDA has too."""
    dtype = ex.dtype_of(values[0])
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *values)


def _with_arguments(call: ir.Call, *values: Expr) -> Expr:
    return tirx.call_intrin(ex.dtype_of(values[0]), call.op.name, *values)


def _in_float32(root: Any) -> Any:
    """16-bit functions and quotients are worked out in float32 and then rounded, as in PyTorch.

    CUDA's 16-bit forms take over twice the instructions, and some have no bfloat16 form.
    """

    def widened(node: Expr) -> Expr:
        if isinstance(node, ir.Call) and ex.function_name(node) not in _FUNCTIONS:
            return node
        dtype = ex.dtype_of(node)
        if dtype not in (*HALF_DTYPES, "float32"):
            return node
        if isinstance(node, ir.Call):
            return ex.cast(
                dtype, _with_arguments(node, *(ex.cast("float32", a) for a in node.args))
            )
        a, b = ex.cast("float32", node.a), ex.cast("float32", node.b)
        value = tirx.Div(a, b) if isinstance(node, tirx.Div) else tirx.floor(tirx.Div(a, b))
        return ex.cast(dtype, a - value * b if isinstance(node, tirx.FloorMod) else value)

    return ex.rewrite(root, (*_QUOTIENTS, ir.Call), widened)


def _printable(constant: tirx.FloatImm) -> Expr:
    """TVM prints a bfloat16 NaN or infinity as no valid CUDA."""
    if ex.dtype_of(constant) != "bfloat16" or math.isfinite(constant.value):
        return constant
    bits = 0x7FC0 if math.isnan(constant.value) else 0x7F80 | 0x8000 * (constant.value < 0)
    return tirx.reinterpret("bfloat16", tirx.const(bits, "uint16"))


def _keeps_nan(select: tirx.Select) -> bool:
    """Whether it is a maximum or minimum that passes NaN on, as PyTorch's and its `clamp` do."""
    value = select.false_value
    if not isinstance(value, tirx.Max | tirx.Min) or ex.dtype_of(value) != "float32":
        return False
    tests = [tirx.isnan(side) for side in (value.a, value.b) if not _is_number(side)]
    parts = [select.condition, select.true_value]
    return bool(tests) and ex.same(parts, [tirx.any(*tests), tirx.Add(value.a, value.b)])


def _in_one_instruction(select: tirx.Select, each: Callable[[Expr], Expr] = lambda x: x) -> Expr:
    if not _keeps_nan(select):
        return select
    value = select.false_value
    name = type(value).__name__.lower()
    source = _OR_NAN.replace("EXTREME", name)
    return _with_source(f"{name}_or_nan", source, each(value.a), each(value.b))


def _by_bits(call: ir.Call) -> Expr:
    """TVM reinterprets through an address, which a value that folds to a constant lacks."""
    if ex.function_name(call) != "reinterpret":
        return call
    name = _BIT_CASTS.get((ex.dtype_of(call.args[0]), ex.dtype_of(call)))
    return tirx.call_pure_extern(ex.dtype_of(call), name, *call.args) if name else call


def _quick_if_narrowing(cast: tirx.Cast) -> Expr:
    dtype = ex.dtype_of(cast)
    return tirx.Cast(dtype, _quick(cast.value)) if dtype in HALF_DTYPES else cast


def _quick(value: Expr) -> Expr:
    """Goes down through what passes a small error on as a small one; `floor` or `sin` do not."""
    if ex.dtype_of(value) != "float32":
        return value
    if (
        isinstance(value, tirx.Add)
        and ex.function_name(value.a) == "erf"
        and _constant(value.b) == 1
    ):
        return _with_source("quick_erfc", quick.ERFC, -_quick(value.a.args[0]))
    if isinstance(value, _SMOOTH):
        return type(value)(_quick(value.a), _quick(value.b))
    if isinstance(value, tirx.Div):
        operands = _quick(value.a), _quick(value.b)
        return _with_source("divide_full_range", quick.FULL_RANGE, *operands)
    if isinstance(value, tirx.Select) and _keeps_nan(value):
        return _in_one_instruction(value, _quick)
    if isinstance(value, tirx.Select):
        return tirx.Select(value.condition, _quick(value.true_value), _quick(value.false_value))
    if ex.function_name(value) == "tanh":
        return _with_source("quick_tanh", quick.TANH, _quick(value.args[0]))
    if ex.function_name(value) == "exp":
        return tirx.exp2(value.args[0] * math.log2(math.e))
    if (
        ex.function_name(value) == "sigmoid"
    ):  # a divisor too large for `__fdividef` leaves under 2^-126
        divisor = _ONE + tirx.exp2(value.args[0] * -math.log2(math.e))
        return tirx.call_pure_extern("float32", "__fdividef", _ONE, divisor)
    return tirx.rsqrt(_quick(value.args[0])) if ex.function_name(value) == "rsqrt" else value


def _exact(node: Expr) -> Expr:
    known = isinstance(node, tirx.Div) or ex.function_name(node) in _FUNCTIONS
    if not known or ex.dtype_of(node) != "float32":
        return node
    if isinstance(node, tirx.Div):
        return _divide(node.a, node.b)
    name, x = ex.function_name(node), node.args[0]
    if name == "pow" and (by_products := _POWERS.get(_constant(node.args[1]))):
        return by_products(x)
    if name == "sigmoid":
        return _divide(_ONE, _ONE + _libdevice("exp", -x))
    if name == "sqrt":
        return _root(x)
    return _libdevice(name, *node.args) if name in _APPROXIMATED else node


def _is_number(value: Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and not math.isnan(value.value)


def _constant(value: Expr) -> float | None:
    value = ex.simplify(value)
    return float(value.value) if isinstance(value, tirx.FloatImm) else None


def _divide(a: Expr, b: Expr) -> Expr:
    return tirx.call_pure_extern("float32", "__fdiv_rn", a, b)


def _root(x: Expr) -> Expr:
    return tirx.call_pure_extern("float32", "__fsqrt_rn", x)


def _libdevice(name: str, *values: Expr) -> Expr:
    parameters = ", ".join(["float"] * len(values))
    declaration = f'extern "C" __device__ float __nv_{name}f({parameters});\n'
    return _with_source(f"__nv_{name}f", declaration, *values)


def _with_source(name: str, source: str, *values: Expr) -> Expr:
    return T.cuda.func_call(name, *values, source_code=source, return_type="float32")


# The exponents that PyTorch treats apart too.
_POWERS: dict[float | None, Callable[[Expr], Expr]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: _root,
    -0.5: tirx.rsqrt,
    -1: lambda x: _divide(_ONE, x),
    -2: lambda x: _divide(_ONE, x * x),
}
