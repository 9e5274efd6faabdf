"""Cold-cache timing: CUDA graphs that rotate over more input than L2 holds."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from tirsched._measure.checker import Call
from tirsched._measure.references.subject import Subject

_LEAST_READ_BYTES = 200e6  # four L2 caches
_MOST_BYTES = 4 * 10**9
_MAX_COPIES = 2000  # an input under 100 KB stays cached: launches, not memory, then set its time
_GRAPH_SECONDS = 1e-3  # long enough to hide the launch of the graph itself
_REPLAYS = 5
_HEAVY_SECONDS = 150e-6  # such kernels lower the clocks, which then need a pause between runs


class Rotation:
    """Copies of a workload's tensors, one for each call of a graph as far as memory allows.

    Streaming loads do not displace what L2 already holds. Over only four caches' worth of copies,
    a GEMV therefore finds up to a tenth of its weights there.
    """

    def __init__(self, subject: Subject, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._tensors, self._sets = [*inputs, *outputs], list[list[Tensor]]()
        least = math.ceil(_LEAST_READ_BYTES / subject.bytes_read(inputs))
        self._least = max(min(least, _MAX_COPIES), 2)
        room = min(_MOST_BYTES, torch.cuda.mem_get_info()[0] // 4)
        size = sum(tensor.nbytes for tensor in self._tensors)
        self._most = max(min(room // size, _MAX_COPIES), self._least)

    def capture(self, call: Call) -> "Replay":
        short = self._replay(call, self._least)
        calls = min(round(_GRAPH_SECONDS / short.seconds(1)), 16 * self._least)
        return self._replay(call, calls) if calls > self._least else short

    def seconds(self, call: Call) -> list[float]:
        """Behind a copy of itself; and with a kernel before it, with which no launch overlaps."""
        counter = torch.zeros(1, device="cuda")

        def behind_another(*tensors: Tensor) -> None:
            counter.add_(1)
            call(*tensors)

        return [_quickly(self.capture(one)) for one in (call, behind_another)]

    def _replay(self, call: Call, calls: int) -> "Replay":
        copies = min(calls, self._most)
        while len(self._sets) < copies:
            self._sets.append([tensor.clone() for tensor in self._tensors])
        for tensors in self._sets[:copies]:  # lazy set-up must not be captured
            call(*tensors)
        return Replay(call, self._sets[:copies] * round(calls / copies))


class Replay:
    def __init__(self, call: Call, sets: Sequence[Sequence[Tensor]]) -> None:
        self.calls, self.graph = len(sets), torch.cuda.CUDAGraph()
        self._used = call, sets  # a graph keeps neither its kernels loaded nor its tensors alive
        torch.cuda.synchronize()
        # `torch.cuda.graph` collects garbage first, which takes longer than a whole trial.
        with torch.cuda.stream(torch.cuda.Stream()):
            self.graph.capture_begin()
            for tensors in sets:
                call(*tensors)
            self.graph.capture_end()

    def replay(self) -> None:
        self.graph.replay()

    def seconds(self, replays: int) -> float:
        """The median time of one call."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        self.replay()
        marks[0].record()
        for mark in marks[1:]:
            self.replay()
            mark.record()
        torch.cuda.synchronize()
        spans = (start.elapsed_time(end) for start, end in itertools.pairwise(marks))
        return statistics.median(spans) / 1e3 / self.calls


def _quickly(replay: Replay) -> float:
    seconds = replay.seconds(_REPLAYS)
    return compare([replay], rounds=3, pause=0.05)[0] if seconds > _HEAVY_SECONDS else seconds


def compare(replays: Sequence[Replay], rounds: int = 7, pause: float = 0.1) -> list[float]:
    """Each one's median seconds, taken in turns after a pause for the clocks to recover."""
    times: list[list[float]] = [[] for _ in replays]
    for _ in range(rounds):
        for replay, samples in zip(replays, times, strict=True):
            time.sleep(pause)
            samples.append(replay.seconds(3))
    return [statistics.median(samples) for samples in times]
