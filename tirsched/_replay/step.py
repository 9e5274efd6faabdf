"""A decoding step that replays as a CUDA graph, for as long as the paged cache allows."""

from typing import Any

import tvm
from tvm import relax

from tirsched._replay import driver
from tirsched._replay.calls import POSITIONS, Call, traced


class StepGraph:
    """The function `name` of `executable`, called again and again with the same `arguments`.

    Change those tensors in place between calls. Each call overwrites the last one's result, and
    returns before the GPU has finished. With a paged cache, call it between `begin_forward` and
    `end_forward`; it waits until the step before has done with the cache's tables.
    """

    def __init__(
        self,
        executable: tvm.runtime.Executable | tvm.runtime.Module,
        device: tvm.runtime.Device,
        name: str,
        *arguments: Any,
    ) -> None:
        library = executable.jit() if isinstance(executable, tvm.runtime.Executable) else executable
        if not relax.VirtualMachine(library, device).module.implements_function(name):
            raise ValueError(f"name must be a function of the executable, got {name!r}")
        self._function = library, device, name, arguments
        self._again: _Again | None = None
        self._result: Any = None

    def __call__(self) -> Any:
        if self._again is not None:
            self._again.run()
            return self._result
        device = self._function[1]
        device.sync()  # the cache overwrites its tables, whoever still reads them
        self._result, calls = traced(*self._function)
        self._again = _Replayed(calls, device) if device.type == "cuda" else _Again(calls)
        return self._result

    @property
    def replays(self) -> int:
        """How many calls were launches of a graph."""
        return self._again.replays if self._again else 0


class _Again:
    def __init__(self, calls: list[Call]) -> None:
        self.calls, self.replays = calls, 0

    def run(self) -> None:
        for call in self.calls:
            call.run()


class _Replayed(_Again):
    """The graph ends with the cache's last use. What follows hides the next step's host work."""

    def __init__(self, calls: list[Call], device: tvm.runtime.Device) -> None:
        super().__init__(calls)
        self._of_cache = [call for call in calls if call.uses_cache and call.name != POSITIONS]
        last = max((at for at, call in enumerate(calls) if call.uses_cache), default=None)
        # Positions are a view of the tables, which any later kernel may read.
        whole = last is None or any(call.name == POSITIONS for call in calls)
        cut = len(calls) if whole or last is None else last + 1
        self._body, self._tail = _Again(calls[:cut]), _Again(calls[cut:])
        self._caches = [*{call.arguments[0]: None for call in calls if call.uses_cache}]
        self._send_tables = tvm.get_global_func(POSITIONS)  # which it does first
        self._graph, self._released = driver.Graph(device), driver.Event(device)
        self._released.record()
        self._samples = self._one_of_each_kind()
        self._captured: object = None
        self._capture(self._layout())

    def run(self) -> None:
        if self._caches:
            self._released.wait()
        for cache in self._caches:
            self._send_tables(cache)
        layout = self._layout()
        if is_valid := layout is not None and layout == self._captured:
            self._graph.launch()
            self.replays += 1
        else:
            self._body.run()
        self._released.record()
        self._tail.run()
        if not is_valid:
            self._capture(layout)  # while the GPU is busy

    def _capture(self, layout: object) -> None:
        self._captured = None
        if layout is not None:
            self._graph.capture(self._body.run)
            self._captured = layout

    def _one_of_each_kind(self) -> list[Call]:
        """Layers that launch the same kernels of one cache read the same tables."""
        kinds: dict[object, Call] = {}
        for at, call in enumerate(self._of_cache):
            launches = self._graph.launches_of(call.run)
            kernels = at if launches is None else (*(kernel for kernel, *_ in launches),)
            kinds.setdefault((call.name, call.arguments[0], kernels), call)
        return [*kinds.values()]

    def _layout(self) -> object:
        """The cache's launches. They hold its tables' sizes and places, which a new page changes.

        It is `None` if they allocate, which a graph does too slowly.
        """
        found = []
        for call in self._samples:
            if (launches := self._graph.launches_of(call.run)) is None:
                return None
            found.append(launches)
        return found
