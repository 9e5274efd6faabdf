"""The CUDA driver's graphs and events."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

import tvm
import tvm_ffi

# In the driver's enumerations:
_KERNEL_NODE, _NON_BLOCKING, _NO_TIMING, _RELAXED = 0, 1, 2, 2
Launch = tuple[int, tuple[int, ...], bytes]  # a kernel, its grid, and its arguments


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("grid", c_uint * 7),  # with the block, and its shared memory
        ("arguments", ctypes.POINTER(c_void_p)),
        ("rest", c_void_p * 3),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name} failed: {(text.value or b'').decode()}")


def _current(device: tvm.runtime.Device) -> c_void_p:
    return c_void_p(tvm_ffi.get_raw_stream(device))


class Event:
    def __init__(self, device: tvm.runtime.Device) -> None:
        self._device, self._handle = device, c_void_p()
        _call("cuEventCreate", byref(self._handle), _NO_TIMING)
        weakref.finalize(self, _library().cuEventDestroy_v2, self._handle)

    def record(self) -> None:
        _call("cuEventRecord", self._handle, _current(self._device))

    def wait(self) -> None:
        _call("cuEventSynchronize", self._handle)


class Graph:
    """What it captures does not run."""

    def __init__(self, device: tvm.runtime.Device) -> None:
        self._device, self._stream, self._executable = device, c_void_p(), c_void_p()
        self._argument_sizes = functools.cache(_argument_sizes)
        _call("cuStreamCreate", byref(self._stream), _NON_BLOCKING)
        weakref.finalize(self, _library().cuStreamDestroy_v2, self._stream)
        weakref.finalize(self, _discard, self._executable)

    @contextmanager
    def _captured(self, work: Callable[[], object]) -> Iterator[c_void_p]:
        graph = c_void_p()
        _call("cuStreamBeginCapture_v2", self._stream, _RELAXED)
        try:
            with tvm_ffi.use_raw_stream(self._device, self._stream.value or 0):
                work()
        finally:
            _call("cuStreamEndCapture", self._stream, byref(graph))
        try:
            yield graph
        finally:
            _call("cuGraphDestroy", graph)

    def launches_of(self, work: Callable[[], object]) -> list[Launch] | None:
        """`None` if `work` does more than launch kernels, such as allocate."""
        with self._captured(work) as graph:
            count, kind, launches = c_size_t(), c_int(), []
            _call("cuGraphGetNodes", graph, None, byref(count))
            nodes = (c_void_p * count.value)()
            if count.value:
                _call("cuGraphGetNodes", graph, nodes, byref(count))
            for node in map(c_void_p, nodes):
                _call("cuGraphNodeGetType", node, byref(kind))
                if kind.value != _KERNEL_NODE:
                    return None
                _call("cuGraphKernelNodeGetParams_v2", node, byref(found := _KernelNode()))
                sizes = self._argument_sizes(found.kernel)
                values = map(ctypes.string_at, found.arguments[: len(sizes)], sizes)
                launches.append((found.kernel, (*found.grid,), b"".join(values)))
            return launches

    def capture(self, work: Callable[[], object]) -> None:
        """In place of the last. Launches of that one which are under way stay as they were."""
        with self._captured(work) as graph:
            reasons = (c_void_p * 3)()
            if self._executable and not _library().cuGraphExecUpdate_v2(
                self._executable, graph, reasons
            ):
                return
            _discard(self._executable)
            _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_uint64(0))

    def launch(self) -> None:
        _call("cuGraphLaunch", self._executable, _current(self._device))


def _discard(executable: c_void_p) -> None:
    if executable:
        _library().cuGraphExecDestroy(executable)
        executable.value = None


def _argument_sizes(kernel: int) -> list[int]:
    sizes, offset, size = list[int](), c_size_t(), c_size_t()
    _call("cuFuncGetParamInfo", c_void_p(kernel), c_size_t(0), byref(offset), byref(size))
    ask = _library().cuFuncGetParamInfo  # which fails past the last
    while not ask(c_void_p(kernel), c_size_t(len(sizes)), byref(offset), byref(size)):
        sizes.append(size.value)
    return sizes
