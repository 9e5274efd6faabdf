"""Cold-cache timing: CUDA graphs that rotate over more input than L2 holds."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence

import torch

from tirsched._measure.subject import Call, Checker, Subject

ROTATED_BYTES = 200e6  # four L2 caches
_MAX_COPIES = 2000  # an input under 100 KB stays cached: launches, not memory, then set its time
_GRAPH_SECONDS = 1e-3  # long enough to hide the launch of the graph itself


class Rotation:
    """Copies of a workload's tensors."""

    def __init__(self, subject: Subject, checker: Checker) -> None:
        copies = min(math.ceil(ROTATED_BYTES / subject.bytes_read(checker.inputs)), _MAX_COPIES)
        self.sets = [
            [*(tensor.clone() for tensor in checker.inputs), *checker.outputs()]
            for _ in range(max(copies, 2))
        ]

    def capture(self, call: Call) -> "Replay":
        for tensors in self.sets:  # lazy set-up must not be captured
            call(*tensors)
        once = Replay(call, self.sets)
        rounds = min(round(_GRAPH_SECONDS / (once.seconds(1) * len(self.sets))), 16)
        return Replay(call, self.sets * rounds) if rounds > 1 else once


class Replay:
    def __init__(self, call: Call, sets: Sequence[Sequence[torch.Tensor]]) -> None:
        self.calls, self.graph = len(sets), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # `torch.cuda.graph` collects garbage first, which takes longer than a whole trial.
        with torch.cuda.stream(torch.cuda.Stream()):
            self.graph.capture_begin()
            for tensors in sets:
                call(*tensors)
            self.graph.capture_end()

    def seconds(self, replays: int) -> float:
        """The median time of one call."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        self.graph.replay()
        marks[0].record()
        for mark in marks[1:]:
            self.graph.replay()
            mark.record()
        torch.cuda.synchronize()
        spans = (start.elapsed_time(end) for start, end in itertools.pairwise(marks))
        return statistics.median(spans) / 1e3 / self.calls


def compare(replays: Sequence[Replay], rounds: int = 7, pause: float = 0.1) -> list[float]:
    """Each one's median seconds, taken in turns after a pause for the clocks to recover."""
    times: list[list[float]] = [[] for _ in replays]
    for _ in range(rounds):
        for replay, samples in zip(replays, times, strict=True):
            time.sleep(pause)
            samples.append(replay.seconds(3))
    return [statistics.median(samples) for samples in times]
