"""An asynchronous copy of 16 bytes from global to shared memory."""

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import expr as ex
from tirsched.schedules.tiles import cp_async
from tirsched.schedules.tiles.intrinsics.definition import Matched, define, shared_address
from tirsched.schedules.tiles.intrinsics.product import PIECE_BYTES, SHARED


def async_copy(dtype: str) -> str:
    count = PIECE_BYTES // ex.item_bytes(dtype)

    def meaning(source: Buffer, target: Buffer, i: Expr) -> tirx.BufferStore:
        return tirx.BufferStore(target, source[i], [i])

    def emit(source: Buffer, target: Buffer) -> None:
        cp_async.start_piece(shared_address(target, "w"), source[0], PIECE_BYTES)

    sides = [
        Matched(name, (count,), dtype, scope, (1,), count)
        for name, scope in (("source", "global"), ("target", SHARED))
    ]
    return define(f"tirsched_async_copy_{dtype}", sides, {"i": count}, meaning, emit)
