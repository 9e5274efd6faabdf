"""Calls from a function's host code to the CUDA driver.

They are in LLVM's language, since TensorIR cannot call through a pointer. TVM hides the driver's
symbols, and an exported library may count on nothing else.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex

_KEPT_BYTES = 128 << 20  # beyond the largest request; by default the pool keeps nothing
_RELEASE_THRESHOLD = 4  # that attribute's number
_RANK = 5  # the most axes that a tensor map can have
_UINT16, _FETCH_256_BYTES = 1, 3  # in the driver's enumerations


def _with_driver(text: str) -> ir.StringImm:
    """`call ptr @find.NAME()` in `text` gives the driver's function, which is looked up once."""
    finders = (
        f"""
@.{name} = private constant [{len(name) + 1} x i8] c"{name}\\00"
@found.{name} = private global ptr null
define ptr @find.{name}() {{
  %known = load atomic ptr, ptr @found.{name} monotonic, align 8
  %missing = icmp eq ptr %known, null
  br i1 %missing, label %find, label %done
find:
  %library = call ptr @dlopen(ptr @.library, i32 1)
  %function = call ptr @dlsym(ptr %library, ptr @.{name})
  store atomic ptr %function, ptr @found.{name} monotonic, align 8
  ret ptr %function
done:
  ret ptr %known
}}"""
        for name in sorted(set(re.findall(r"@find\.(\w+)", text)))
    )
    start = """@.library = private constant [13 x i8] c"libcuda.so.1\\00"
declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)"""
    return ir.StringImm("\n".join([start, *finders, text]))


def _array(name: str, kind: str) -> str:
    """Of the arguments `%NAME0` and so on."""
    return f"  %{name} = alloca [{_RANK} x {kind}]\n" + "".join(
        f"  %{name}.{at} = getelementptr {kind}, ptr %{name}, i32 {at}\n"
        f"  store {kind} %{name}{at}, ptr %{name}.{at}\n"
        for at in range(_RANK)
    )


_ARRAYS = {"shape": "i64", "strides": "i64", "box": "i32"}
_NUMBERS = ", ".join(f"{kind} %{name}{at}" for name, kind in _ARRAYS.items() for at in range(_RANK))
_ENCODING = _with_driver(f"""
@.steps = private constant [{_RANK} x i32] [{", ".join(["i32 1"] * _RANK)}]
define i32 @tirsched_encode(ptr %map, ptr %data, i32 %rank, i32 %swizzle, {_NUMBERS}) {{
{"".join(_array(*pair) for pair in _ARRAYS.items())}
  %encode = call ptr @find.cuTensorMapEncodeTiled()
  %status = call i32 %encode(ptr %map, i32 {_UINT16}, i32 %rank, ptr %data, ptr %shape,
    ptr %strides, ptr %box, ptr @.steps, i32 0, i32 %swizzle, i32 {_FETCH_256_BYTES}, i32 0)
  ret i32 %status
}}
""")
_ALLOCATING = _with_driver(f"""
declare ptr @TVMFFIEnvGetStream(i32, i32)

define i32 @tirsched_device() {{
  %place = alloca i32
  store i32 0, ptr %place
  %get = call ptr @find.cuCtxGetDevice()
  call i32 %get(ptr %place)
  %device = load i32, ptr %place
  ret i32 %device
}}

define ptr @tirsched_allocate(i64 %bytes) {{
  %place = alloca i64
  %none = icmp eq i64 %bytes, 0
  br i1 %none, label %nothing, label %some
nothing:
  ret ptr null
some:
  %device = call i32 @tirsched_device()
  %stream = call ptr @TVMFFIEnvGetStream(i32 2, i32 %device)
  %ask = call ptr @find.cuStreamIsCapturing()
  store i32 0, ptr %place
  call i32 %ask(ptr %stream, ptr %place)
  %capture = load i32, ptr %place
  ; A graph owns its memory, and the pool's calls would spoil its capture.
  %eager = icmp eq i32 %capture, 0
  br i1 %eager, label %keep, label %allocate
keep:
  %get_pool = call ptr @find.cuDeviceGetMemPool()
  store ptr null, ptr %place
  call i32 %get_pool(ptr %place, i32 %device)
  %pool = load ptr, ptr %place
  %get = call ptr @find.cuMemPoolGetAttribute()
  call i32 %get(ptr %pool, i32 {_RELEASE_THRESHOLD}, ptr %place)
  %threshold = load i64, ptr %place
  %kept = add i64 %bytes, {_KEPT_BYTES}
  %low = icmp ult i64 %threshold, %kept
  br i1 %low, label %raise, label %allocate
raise:
  store i64 %kept, ptr %place
  %set = call ptr @find.cuMemPoolSetAttribute()
  call i32 %set(ptr %pool, i32 {_RELEASE_THRESHOLD}, ptr %place)
  br label %allocate
allocate:
  %alloc = call ptr @find.cuMemAllocAsync()
  store ptr null, ptr %place
  call i32 %alloc(ptr %place, i64 %bytes, ptr %stream)
  %memory = load ptr, ptr %place
  ret ptr %memory
}}

define ptr @tirsched_either(ptr %scratch, ptr %other) {{
  %none = icmp eq ptr %scratch, null
  %memory = select i1 %none, ptr %other, ptr %scratch
  ret ptr %memory
}}

define i32 @tirsched_free(ptr %memory) {{
  %none = icmp eq ptr %memory, null
  br i1 %none, label %nothing, label %some
nothing:
  ret i32 0
some:
  %device = call i32 @tirsched_device()
  %stream = call ptr @TVMFFIEnvGetStream(i32 2, i32 %device)
  %free = call ptr @find.cuMemFreeAsync()
  %status = call i32 %free(ptr %memory, ptr %stream)
  ret i32 %status
}}
""")


def _require(holds: Expr, message: str) -> None:
    code.emit(tirx.AssertStmt(holds, ir.StringImm("RuntimeError"), [ir.StringImm(message)]))


def encode_tensor_map(
    handle: Expr, tensor: Buffer, swizzle: int, *arrays: Sequence[Expr | int]
) -> None:
    """Of 16-bit items. `arrays` are the shape, the outer strides and the box, innermost first.

    TVM's packed function for this takes LLVM longer to build than a whole stock kernel does.
    """
    numbers = [
        ex.cast(f"int{kind[1:]}", number)
        for array, kind in zip(arrays, _ARRAYS.values(), strict=True)
        for number in [*array, *[0] * _RANK][:_RANK]
    ]
    data = tensor.data if ex.static(tensor.elem_offset) == 0 else tensor.access_ptr("r")
    first = handle, data, len(arrays[0]), swizzle
    status = tirx.call_extern("int32", "tirsched_encode", *first, *numbers)
    _require(status == 0, f"the CUDA driver refuses a tensor map of {tensor.name}")


def with_host_code(body: tirx.Stmt) -> tirx.Stmt:
    """With the definitions of what `body` calls."""
    called = {name.value for name in ex.find(body, ir.StringImm)}
    for name, text in (("tirsched_encode", _ENCODING), ("tirsched_allocate", _ALLOCATING)):
        body = tirx.AttrStmt(0, "pragma_import_llvm", text, body) if name in called else body
    return body


@contextmanager
def stream_scratch(buffer: Buffer) -> Iterator[None]:
    """`buffer` exists for the kernels that are launched inside.

    TVM's own pool ignores streams, and frees blocks that a CUDA graph still uses. The driver's
    allocator is ordered by stream, and a captured graph owns what it allocates.
    """
    size = math.prod(buffer.shape, start=ex.i64(ex.item_bytes(buffer.dtype)))
    memory = tirx.Var("scratch", buffer.data.ty)
    code.emit(tirx.Bind(memory, tirx.call_extern(memory.ty, "tirsched_allocate", size)))
    exists = tirx.Not(tirx.call_intrin("bool", "tirx.isnullptr", memory))
    _require(tirx.any(size < 1, exists), "the GPU has no room left for scratch memory")
    code.emit(tirx.DeclBuffer(buffer, data=memory))
    yield
    code.emit(tirx.call_extern("int32", "tirsched_free", memory))


@contextmanager
def scratch_or(tensor: Buffer, wanted: Expr, rows: Expr | None = None) -> Iterator[Buffer]:
    """Scratch like `tensor`, but with `rows`, if the host finds it `wanted`; else `tensor`."""
    (own, *inner), dtype = tensor.shape, str(tensor.dtype)
    count = tirx.Select(wanted, own if rows is None else rows, ex.i64(0))
    scratch = tirx.decl_buffer([code.on_host("rows", count), *inner], dtype, "scratch", layout=None)
    with stream_scratch(scratch):
        used = scratch.shape[0] > 0
        shape = [code.on_host("rows", tirx.Select(used, scratch.shape[0], own)), *inner]
        start = code.on_host(
            "start", ex.simplify(tirx.Select(used, *map(ex.i64, (0, tensor.elem_offset))))
        )
        either = tirx.decl_buffer(shape, dtype, tensor.name, elem_offset=start, layout=None)
        memory = tirx.Var("either", tensor.data.ty)
        chosen = tirx.call_extern(memory.ty, "tirsched_either", scratch.data, tensor.data)
        code.emit(tirx.Bind(memory, chosen))
        code.emit(tirx.DeclBuffer(either, data=memory))
        yield either
