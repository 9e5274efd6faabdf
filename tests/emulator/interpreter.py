"""Turns lowered TensorIR into Python closures over a `Warp`, whose values have 32 lanes.

A statement's closure returns `None`, or a generator if it may have to wait.
"""

import math
import operator

import numpy as np
import pytest
import tvm

from emulator import functions, ptx
from emulator.machine import (
    LANES,
    PEER_STRIDE,
    POISON,
    SHARED_START,
    Memory,
    Pointer,
    Warp,
    each_lane,
    run_grid,
)


def _truncated(a, b):
    dtype = np.asarray(a).dtype
    if dtype.kind in "iu":
        return np.sign(a) * np.sign(b) * (abs(a) // abs(b))
    return functions.divide(a, b).astype(dtype) if dtype == np.float32 else a / b


def _floored(a, b):
    assert np.ndim(b) or b, "division by zero"
    return a // b


_BINARY = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _truncated,
    "Mod": np.fmod, "FloorDiv": _floored, "FloorMod": operator.mod, "Min": np.fmin, "Max": np.fmax,
    "EQ": operator.eq, "NE": operator.ne, "LT": operator.lt, "LE": operator.le, "GT": operator.gt,
    "GE": operator.ge, "And": operator.and_, "Or": operator.or_, "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_, "BitwiseXor": operator.xor, "LShift": operator.lshift,
    "RShift": operator.rshift,
}  # fmt: skip


def _dtype(node):
    return np.dtype(str(node.ty.dtype))


def _in_float64(function, arguments, dtype):
    return lambda warp: function(*(a(warp).astype(np.float64) for a in arguments)).astype(dtype)


def _masked(warp, mask, work):
    outer, warp.mask = warp.mask, mask
    result = work(warp)
    warp.mask = outer
    return result


class Compiler:
    def __init__(self, most_shared):
        self.launch, self.most_shared = {}, most_shared

    def expression(self, node):
        kind = type(node).__name__
        if kind in _BINARY:
            function, a, b = _BINARY[kind], self.expression(node.a), self.expression(node.b)
            return lambda warp: function(a(warp), b(warp))
        return getattr(self, f"_{kind}")(node)

    def statement(self, node):
        return getattr(self, f"_{type(node).__name__}")(node)

    def _IntImm(self, node):
        value = _dtype(node).type(node.value)
        return lambda warp: value

    _FloatImm = _IntImm

    def _StringImm(self, node):
        return lambda warp: str(node.value)

    def _Var(self, node):
        key = hash(node)
        return lambda warp: warp.values[key]

    def _Not(self, node):
        a = self.expression(node.a)
        return lambda warp: ~a(warp)

    _BitwiseNot = _Not

    def _Cast(self, node):
        value, dtype = self.expression(node.value), _dtype(node)
        return lambda warp: value(warp).astype(dtype)

    def _Select(self, node):
        parts = [self.expression(p) for p in (node.condition, node.true_value, node.false_value)]
        return lambda warp: np.where(*(part(warp) for part in parts))

    def _TensorLoad(self, node):
        key, dtype, index = hash(node.source), _dtype(node), self.expression(node.indices[0])
        if node.source.scope() == "local":
            if isinstance(node.indices[0], tvm.tirx.IntImm):
                return lambda warp: warp.values[key][index(warp)].copy()
            return lambda warp: warp.values[key][index(warp), LANES]

        def load(warp):
            result = np.zeros(32, dtype)
            offsets = each_lane(index(warp))[warp.mask].astype(np.int64) * dtype.itemsize
            result[warp.mask] = warp.values[key].read(offsets, dtype)[:, 0]
            return result

        return load

    def _Call(self, node):
        name = node.op.name.split(".")[-1]
        if name == "address_of" and isinstance(node.args[0], tvm.ir.TensorLoad):
            (load,) = node.args
            key, index, size = (
                hash(load.source),
                self.expression(load.indices[0]),
                _dtype(load).itemsize,
            )
            return lambda warp: Pointer(
                warp.values[key], each_lane(index(warp)).astype(np.int64) * size
            )
        if name == "tvm_access_ptr":
            kind, data, offset = node.args[:3]
            memory, first, size = (
                self.expression(data),
                self.expression(offset),
                _dtype(kind).itemsize,
            )
            return lambda warp: Pointer(
                memory(warp), each_lane(first(warp)).astype(np.int64) * size
            )
        if name in ("func_call", "call_pure_extern", "call_extern"):
            return self._by_name(node)
        if name == "tvm_stack_alloca":
            is_map = node.args[0].value == "tensormap"
            return lambda warp: {} if is_map else Memory(np.full(8, POISON, np.uint8))
        if name == "isnullptr":
            return lambda warp: np.False_
        if name == "elect_sync":
            return lambda warp: (LANES == 0).astype(np.uint32)
        arguments = [self.expression(argument) for argument in node.args]
        first = arguments[0]
        if name in ("address_of", "buffer_data") or isinstance(node.ty, tvm.ir.PointerType):
            return first
        if name == "reinterpret":
            wanted = _dtype(node)
            return lambda warp: np.asarray(first(warp)).view(wanted)
        if name == "cvta_generic_to_shared":
            return lambda warp: (
                first(warp).offset + SHARED_START + warp.cta.rank * PEER_STRIDE
            ).astype(np.uint32)
        if name == "if_then_else":

            def branch(warp):
                taken = first(warp)
                sides = (
                    _masked(warp, warp.mask & lanes, side)
                    for lanes, side in zip((taken, ~taken), arguments[1:], strict=True)
                )
                return np.where(taken, *sides)

            return branch
        return _in_float64(functions.BUILT_IN[name], arguments, _dtype(node))

    def _by_name(self, node):
        if node.args[0].value == "either":
            first, *sides = map(self.expression, list(node.args)[1:4])
            return lambda warp: sides[1 - np.unique(each_lane(first(warp))[warp.mask]).item()](warp)
        name = str(node.args[0].value)
        arguments = [self.expression(a) for a in node.args if not isinstance(a, tvm.ir.StringImm)]
        if name in ("release_shared", "pin"):
            return lambda warp: None
        if name == "misaligned_tile":
            return lambda warp: pytest.fail("a shared tile is misaligned")
        if name == "labs":  # only ever for a tensor's address
            return lambda warp: np.int64(arguments[0](warp).data.ctypes.data)
        if name == "llabs":  # only ever of a variable on the host
            return lambda warp: abs(arguments[0](warp))[0]
        if name == "tirsched_encode":
            return lambda warp: ptx.encode_tensor_map(*(one(warp) for one in arguments))
        if name == "tirsched_allocate":
            return lambda warp: Memory(np.full(arguments[0](warp), POISON, np.uint8))
        if name == "tirsched_either":
            return lambda warp: arguments[not arguments[0](warp).data.size](warp)
        if name == "tirsched_free":
            return lambda warp: arguments[0](warp).data.fill(POISON)
        return _in_float64(functions.BY_NAME[name], arguments, _dtype(node))

    def _Let(self, node):
        bind, body = self._Bind(node), self.expression(node.body)
        return lambda warp: bind(warp) or body(warp)

    def _Evaluate(self, node):
        call = node.value
        name = call.op.name if isinstance(call, tvm.ir.Call) else ""
        if name.endswith("tvm_storage_sync"):
            return lambda warp: ptx.Instruction(warp, name, []).bar_sync()
        if not name.startswith("tirx.ptx."):
            value = self.expression(call)
            return lambda warp: (value(warp), None)[1]
        *words, marker = [str(a.value) for a in call.args if isinstance(a, tvm.ir.StringImm)]
        nodes = [a for a in call.args if not isinstance(a, tvm.ir.StringImm)]
        guard = self.expression(nodes.pop()) if "pred" in marker.split(",") else None
        operands = [ptx.Operand(self.expression(a), self._place(a)) for a in nodes]
        method = ptx.find(name.removeprefix("tirx.ptx."))

        def run(warp):
            return method(ptx.Instruction(warp, words, operands))

        return run if guard is None else lambda warp: _masked(warp, warp.mask & guard(warp), run)

    def _place(self, node):
        if isinstance(node, tvm.ir.TensorLoad) and node.source.scope() == "local":
            key, index = hash(node.source), self.expression(node.indices[0])
            return lambda warp: warp.values[key][index(warp)]
        return None

    def _BufferStore(self, node):
        key, index, value = (
            hash(node.buffer),
            self.expression(node.indices[0]),
            self.expression(node.value),
        )
        dtype, local = np.dtype(str(node.buffer.dtype)), node.buffer.scope() == "local"

        def store(warp):
            at, values = index(warp), value(warp)
            if local and not np.ndim(at):
                return np.copyto(warp.values[key][at], values, where=warp.mask)
            at, values = (each_lane(v)[warp.mask] for v in (at, values))
            if local:
                warp.values[key][at, LANES[warp.mask]] = values
            else:
                warp.values[key].write(
                    at.astype(np.int64) * dtype.itemsize, values.astype(dtype)[:, None]
                )

        return store

    def _AssertStmt(self, node):
        condition = self.expression(node.condition)

        def check(warp):
            if not condition(warp):
                raise ValueError("".join(str(part.value) for part in node.message_parts))

        return check

    def _Bind(self, node):
        key, value = hash(node.var), self.expression(node.value)
        return lambda warp: warp.values.__setitem__(key, value(warp))

    def _DeclBuffer(self, node):
        key, data = hash(node.buffer), self.expression(node.data)
        return lambda warp: warp.values.__setitem__(key, data(warp))

    def _AllocBuffer(self, node):
        key, scope, dtype = hash(node.buffer), node.buffer.scope(), np.dtype(str(node.buffer.dtype))
        launch, declared = self.launch, int(node.buffer.shape[0])

        def allocate(warp):
            size = launch.get("arena", declared) if scope == "shared.dyn" else declared
            if scope == "local":
                warp.values[key] = np.full((size, 32 * dtype.itemsize), POISON, np.uint8).view(
                    dtype
                )
                return
            if scope == "global":
                warp.values[key] = Memory(np.full(size * dtype.itemsize, POISON, np.uint8))
                return
            if key not in warp.cta.allocations:
                assert size * dtype.itemsize <= self.most_shared, "too much shared memory"
                warp.cta.allocations[key] = Memory(np.full(size * dtype.itemsize, POISON, np.uint8))
            warp.values[key] = warp.cta.arena = warp.cta.allocations[key]

        return allocate

    def _SeqStmt(self, node):
        steps = [self.statement(item) for item in node.seq]

        def run(warp):
            for step in steps:
                if waiting := step(warp):
                    yield from waiting

        return run

    def _IfThenElse(self, node):
        condition = self.expression(node.condition)
        sides = [
            self.statement(side) for side in (node.then_case, node.else_case) if side is not None
        ]

        def run(warp):
            outer, taken = warp.mask, condition(warp)
            for lanes, side in zip((outer & taken, outer & ~taken), sides, strict=False):
                if lanes.any():
                    warp.mask = lanes
                    yield from side(warp) or ()
            warp.mask = outer

        return run

    def _While(self, node):
        condition, body = self.expression(node.condition), self.statement(node.body)

        def run(warp):
            outer = warp.mask
            while (lanes := warp.mask & condition(warp)).any():
                warp.mask = lanes
                yield from body(warp) or ()
            warp.mask = outer

        return run

    def _For(self, node):
        key, kind, body = hash(node.loop_var), _dtype(node.loop_var).type, self.statement(node.body)
        first, extent = self.expression(node.min), self.expression(node.extent)

        def run(warp):
            outer, start, count = warp.mask, first(warp), np.broadcast_to(extent(warp), 32)
            for turn in range(count[outer].max()):
                warp.values[key], warp.mask = start + kind(turn), outer & (turn < count)
                yield from body(warp) or ()
            warp.mask = outer

        return run

    def _AttrStmt(self, node):
        if node.attr_key == "tirx.dyn_smem_bytes":
            self.launch["arena"] = int(node.value)
        if node.attr_key == "async_commit_queue_scope":
            copies = self.statement(node.body)

            def commit(warp):
                yield from copies(warp) or ()
                warp.commit("copy")

            return commit
        if node.attr_key == "async_wait_queue_scope":
            pending, rest = self.expression(node.body.value), self.statement(node.body.body)
            return lambda warp: warp.drain("copy", int(pending(warp))) or rest(warp)
        if node.attr_key != "thread_extent":
            return self.statement(node.body)
        outermost, tag = not self.launch, node.node.thread_tag
        self.launch[tag] = self.expression(node.value)
        key, dtype, body = hash(node.node.var), _dtype(node.node.var), self.statement(node.body)

        def bind(warp):
            warp.values[key] = np.asarray(warp.values.get(tag, 0)).astype(dtype)
            return body(warp)

        if not outermost:
            return bind
        extents, self.launch = self.launch, {}
        # TVM may bind part of the grid's size under the cluster's, and inlines it on the host.
        inner = getattr(node.body, "seq", ()) if tag == "clusterCtaIdx.x" else ()
        shared_terms = [self.statement(s) for s in inner if isinstance(s, tvm.tirx.Bind)]

        def launch(host):
            for term in shared_terms:
                term(host)

            def start(cta, index, block):
                warp = Warp(cta, index, host.values)
                warp.values |= {
                    "blockIdx.x": block % grid[0],
                    "blockIdx.y": block // grid[0] % grid[1],
                    "blockIdx.z": block // (grid[0] * grid[1]),
                    "threadIdx.x": warp.threads % x,
                    "threadIdx.y": warp.threads // x % y,
                    "threadIdx.z": warp.threads // (x * y),
                }
                yield from bind(warp) or ()
                assert not any(map(any, warp.groups.values())), (
                    "asynchronous work was never awaited"
                )
                cta.running -= 1

            tags = "clusterCtaIdx.x", *(f"{of}Idx.{n}" for of in ("thread", "block") for n in "xyz")
            cluster, x, y, z, *grid = (int(extents.get(t, lambda _: 1)(host)) for t in tags)
            run_grid(math.prod(grid), cluster, x * y * z, start)

        return launch
