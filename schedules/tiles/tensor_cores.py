"""The operand types that tensor cores take, and how their instructions name them."""

from typing import NamedTuple

from tirsched.schedules.core import expr as ex

INSTRUCTION_BYTES = 32  # of each operand's row, in one instruction


class OperandType(NamedTuple):
    ptx: str
    accumulator: str

    @property
    def suffix(self) -> str:
        return f"{'s32' if self.accumulator == 'int32' else 'f32'}.{self.ptx}.{self.ptx}"


OPERAND_TYPES = {
    "float16": OperandType("f16", "float32"),
    "bfloat16": OperandType("bf16", "float32"),
    "float32": OperandType("tf32", "float32"),  # only the first 10 bits of the fraction are read
    "int8": OperandType("s8", "int32"),
    "float8_e4m3fn": OperandType("e4m3", "float32"),
}


def instruction_depth(dtype: str) -> int:
    return INSTRUCTION_BYTES // ex.item_bytes(dtype)
