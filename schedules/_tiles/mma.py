"""The warp-level tensor-core instruction, which every GPU since Ampere has."""

from collections.abc import Sequence

from tvm.tirx import Expr

from tirsched.schedules._tiles import code
from tirsched.schedules._tiles.halves import PTX_TYPE


def mma(dtype: str, c: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> None:
    """`c[16,8] += a[16,16] b[8,16]^T`, from four, four and two registers of each lane."""
    kind = PTX_TYPE[dtype]
    code.ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32", *c, *a, *b, *c)
