"""Arithmetic on pairs of 16-bit floats that share a 32-bit register."""

import numpy as np
from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.expr import cast, dtype_of, rewrite, u32

PTX_TYPE = {"float16": "f16", "bfloat16": "bf16"}
NIBBLE_POWER = {"float16": 1024.0, "bfloat16": 128.0}  # where the mantissa's last bit is 1
_AND_OR = 0xEA  # lop3's truth table for (a & b) | c
_BFLOAT16_BITS = """__device__ __forceinline__ unsigned short bfloat16_bits(float value) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value), "f"(0.0f));
  return pair >> 16;
}
"""


def constant(dtype: str, low: float, high: float | None = None) -> Expr:
    """Values that the type must hold exactly; the same in both halves, if one is given."""

    def bits(value: float) -> int:
        if dtype == "float16":
            return int(np.float16(value).view(np.uint16))
        return int(np.float32(value).view(np.uint32)) >> 16

    return u32(bits(low) | bits(low if high is None else high) << 16)


def unpack(dtype: str, word: Expr, half: Expr | int) -> Expr:
    """The low (0) or high (1) half of `word`."""
    return tirx.reinterpret(dtype, cast("uint16", word >> u32(half * 16)))


def widen(dtype: str, word: Expr) -> list[Expr]:
    """Both halves in float32. The compiler cannot see through it, so it hoists none from a loop."""
    if dtype == "bfloat16":
        return [tirx.reinterpret("float32", permute(word, u32(0), to)) for to in (0x1044, 0x3244)]
    word = permute(word, word, 0x3210)
    return [cast("float32", unpack(dtype, word, half)) for half in (0, 1)]


def pack(dtype: str, low: Expr, high: Expr) -> Expr:
    """Two float32 values, rounded."""
    return code.computed(f"cvt.rn.{PTX_TYPE[dtype]}x2.f32", "uint32", high, low)


def with_quick_rounding(value: Expr) -> Expr:
    """The instruction that rounds one value to bfloat16 is four times slower than that for a pair.

    The outermost rounding is left for `join`.
    """

    def rounded(node: tirx.Cast) -> Expr:
        if (dtype_of(node), dtype_of(node.value)) != ("bfloat16", "float32"):
            return node
        bits = T.cuda.func_call(
            "bfloat16_bits", node.value, source_code=_BFLOAT16_BITS, return_type="uint16"
        )
        return tirx.reinterpret("bfloat16", bits)

    if isinstance(value, tirx.Cast):
        return tirx.Cast(dtype_of(value), rewrite(value.value, tirx.Cast, rounded))
    return rewrite(value, tirx.Cast, rounded)


def join(low: Expr, high: Expr) -> Expr:
    """Two 16-bit values. A pair that is being rounded from float32 takes one instruction."""
    sources = [v.value if isinstance(v, tirx.Cast) else v for v in (low, high)]
    if all(dtype_of(source) == "float32" for source in sources):
        return pack(dtype_of(low), *sources)
    bits = [u32(tirx.reinterpret("uint16", value)) for value in (low, high)]
    return code.variable("pair", bits[0] | bits[1] << u32(16))


def fma(dtype: str, a: Expr, b: Expr, c: Expr) -> Expr:
    return code.computed(f"fma.rn.{PTX_TYPE[dtype]}x2", "uint32", a, b, c)


def permute(a: Expr, b: Expr, selector: Expr | int) -> Expr:
    return code.computed("prmt.b32", "uint32", a, b, u32(selector))


def nibble_pairs(dtype: str, word: Expr, zero: int) -> list[Expr]:
    """`nibble - zero`, exactly, for the nibbles (0,4), (1,5), (2,6) and (3,7) of `word`.

    A nibble placed in the mantissa of a power of two is that power plus the nibble, so no
    conversion is needed. float16's mantissa has room for two positions, which saves shifts.
    """
    power, positions = NIBBLE_POWER[dtype], 2 if dtype == "float16" else 1
    pairs = []
    for nibble in range(4):
        position = nibble % positions
        shifted, weight = word >> u32((nibble - position) * 4), 16.0**-position
        mask = u32(0x000F000F << 4 * position)
        raised = code.computed("lop3.b32", "uint32", shifted, mask, constant(dtype, power), _AND_OR)
        offset = constant(dtype, -(power * weight + zero))
        pairs.append(fma(dtype, raised, constant(dtype, weight), offset))
    return pairs


def from_e4m3(dtype: str, word: Expr, low: int, high: int, arch: int) -> Expr:
    """The pair for two of `word`'s bytes. Both 16-bit types hold every e4m3 exactly."""
    if arch >= 89:
        adjacent = high == low + 1 and low % 2 == 0
        two = word >> u32(8 * low) if adjacent else permute(word, word, low | high << 4)
        pair = code.computed("cvt.rn.f16x2.e4m3x2", "uint32", cast("uint16", two))
    else:  # a byte's fields, moved into float16's, give its value over 256
        tops = permute(word, u32(0), 0x0404 | low << 4 | high << 12)
        size = code.variable("size", tops >> u32(1) & u32(0x3F803F80))
        nan = size + u32(0x00800080) & u32(0x40004000)  # all ones carry into the exponent's top
        small = code.variable("small", tops & u32(0x80008000) | size | nan)
        pair = fma("float16", small, constant("float16", 256), constant("float16", -0.0))
    if dtype == "float16":
        return pair
    wide = [code.variable("wide", cast("float32", unpack("float16", pair, h))) for h in (0, 1)]
    return permute(tirx.reinterpret("uint32", wide[0]), tirx.reinterpret("uint32", wide[1]), 0x7632)
