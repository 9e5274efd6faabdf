"""Scratch memory for a function whose signature has no room for a workspace.

TVM's own pool ignores streams, and frees blocks that a CUDA graph still uses. The CUDA driver's
allocator is ordered by stream, and a captured graph owns what it allocates.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import ir, tirx
from tvm.tirx import Buffer

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex

_DRIVER = ("cuCtxGetDevice", "cuDeviceGetMemPool", "cuMemPoolGetAttribute", "cuMemPoolSetAttribute")
_NAMES = ("libcuda.so.1", *_DRIVER, "cuMemAllocAsync", "cuMemFreeAsync")
_KEPT_BYTES = 128 << 20  # by default the pool gives everything back at each synchronisation
_RELEASE_THRESHOLD = 4  # that attribute's number
# In LLVM's language, since TensorIR cannot call through a pointer. TVM hides the driver's symbols,
# and an exported library may count on nothing else.
_HOST_CODE = (
    "".join(
        f'@.{name} = private constant [{len(name) + 1} x i8] c"{name}\\00"\n' for name in _NAMES
    )
    + f"""
declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)
declare ptr @TVMFFIEnvGetStream(i32, i32)

define ptr @tirsched_driver(ptr %name) {{
  %library = call ptr @dlopen(ptr @.libcuda.so.1, i32 1)
  %function = call ptr @dlsym(ptr %library, ptr %name)
  ret ptr %function
}}

define i32 @tirsched_device() {{
  %place = alloca i32
  store i32 0, ptr %place
  %get = call ptr @tirsched_driver(ptr @.cuCtxGetDevice)
  call i32 %get(ptr %place)
  %device = load i32, ptr %place
  ret i32 %device
}}

define ptr @tirsched_allocate(i64 %bytes) {{
  %place = alloca i64
  %device = call i32 @tirsched_device()
  %get_pool = call ptr @tirsched_driver(ptr @.cuDeviceGetMemPool)
  store ptr null, ptr %place
  call i32 %get_pool(ptr %place, i32 %device)
  %pool = load ptr, ptr %place
  %get = call ptr @tirsched_driver(ptr @.cuMemPoolGetAttribute)
  call i32 %get(ptr %pool, i32 {_RELEASE_THRESHOLD}, ptr %place)
  %threshold = load i64, ptr %place
  %low = icmp ult i64 %threshold, {_KEPT_BYTES}
  br i1 %low, label %raise, label %allocate
raise:
  store i64 {_KEPT_BYTES}, ptr %place
  %set = call ptr @tirsched_driver(ptr @.cuMemPoolSetAttribute)
  call i32 %set(ptr %pool, i32 {_RELEASE_THRESHOLD}, ptr %place)
  br label %allocate
allocate:
  %stream = call ptr @TVMFFIEnvGetStream(i32 2, i32 %device)
  %alloc = call ptr @tirsched_driver(ptr @.cuMemAllocAsync)
  store ptr null, ptr %place
  call i32 %alloc(ptr %place, i64 %bytes, ptr %stream)
  %memory = load ptr, ptr %place
  ret ptr %memory
}}

define i32 @tirsched_free(ptr %memory) {{
  %device = call i32 @tirsched_device()
  %stream = call ptr @TVMFFIEnvGetStream(i32 2, i32 %device)
  %free = call ptr @tirsched_driver(ptr @.cuMemFreeAsync)
  %status = call i32 %free(ptr %memory, ptr %stream)
  ret i32 %status
}}
"""
)


@contextmanager
def stream_scratch(buffer: Buffer) -> Iterator[None]:
    """`buffer`, of a static size, exists for the kernels that are launched inside."""
    size = int(buffer.shape[0]) * ex.item_bytes(buffer.dtype)
    memory = tirx.Var("scratch", buffer.data.ty)
    with code.attribute("pragma_import_llvm", ir.StringImm(_HOST_CODE)):
        code.emit(tirx.Bind(memory, tirx.call_extern(memory.ty, "tirsched_allocate", ex.i64(size))))
        exists = tirx.Not(tirx.call_intrin("bool", "tirx.isnullptr", memory))
        message = ir.StringImm(f"the GPU has no {size} bytes left for scratch memory")
        code.emit(tirx.AssertStmt(exists, ir.StringImm("RuntimeError"), [message]))
        code.emit(tirx.DeclBuffer(buffer, data=memory))
        yield
        code.emit(tirx.call_extern("int32", "tirsched_free", memory))
