"""Arithmetic on pairs of 16-bit floats that share a 32-bit register."""

import math

import numpy as np
from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.expr import cast, dtype_of, rewrite, u32
from tirsched.schedules.tiles import launch
from tirsched.tir_kernels import _e4m3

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


def raised_field(dtype: str, word: Expr, mask: int) -> Expr:
    """Each half's bits in `mask`, placed in the mantissa of `NIBBLE_POWER`, and so added to it."""
    power = constant(dtype, NIBBLE_POWER[dtype])
    return code.computed("lop3.b32", "uint32", word, u32(mask * 0x10001), power, _AND_OR)


def field_pair(dtype: str, word: Expr, bits: int, number: int, zero: int) -> Expr:
    """`field - zero`, exactly, for each half's field of that `number`.

    That needs no conversion. A mantissa with room for several fields also saves shifts.
    """
    power = NIBBLE_POWER[dtype]
    position = number % (int(math.log2(power)) // bits)
    shifted, weight = word >> u32((number - position) * bits), 2.0 ** (-bits * position)
    raised = raised_field(dtype, shifted, 2**bits - 1 << bits * position)
    return fma(dtype, raised, constant(dtype, weight), constant(dtype, -(power * weight + zero)))


def nibble_pairs(dtype: str, word: Expr, zero: int) -> list[Expr]:
    """For the nibbles (0,4), (1,5), (2,6) and (3,7) of `word`."""
    return [field_pair(dtype, word, 4, nibble, zero) for nibble in range(4)]


def from_e4m3(dtype: str, word: Expr, low: int, high: int) -> Expr:
    """The pair for two of `word`'s bytes. Both 16-bit types hold every e4m3 exactly."""
    if launch.arch() >= 89:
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


def to_e4m3(values: list[Expr]) -> Expr:
    """Four float32 values in a word. What is too large becomes the largest, as in CUDA's cast."""
    if launch.arch() < 89:
        parts = [u32(_e4m3.encoded(code.kept(v))) << u32(8 * at) for at, v in enumerate(values)]
        return code.variable("bytes", parts[0] | parts[1] | parts[2] | parts[3])
    name = "cvt.rn.satfinite.e4m3x2.f32"
    low, high = (u32(code.computed(name, "uint16", *values[at : at + 2][::-1])) for at in (0, 2))
    return code.variable("bytes", low | high << u32(16))
