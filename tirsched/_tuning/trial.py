"""One trial, in the process that holds the GPU: a check, and times beside the incumbent's."""

import functools

import torch
import tvm
from tvm.target import Target

from tirsched._measure.checker import Call, Checker, WrongResult
from tirsched._measure.function import Agreement, Function
from tirsched._measure.subjects import subject_for
from tirsched._measure.timing import Replay, Rotation, compare
from tirsched._plan import plan
from tirsched._tuning.specimen import Specimen, outputs_of
from tirsched._workload import parse_workload
from tirsched.schedules.core.choice import pinned

_REPLAYS = 5
_HEAVY_SECONDS = 150e-6  # such kernels lower the clocks, which then need a pause between runs


@functools.cache  # each round comes back to each task
def _incumbent(specimen: Specimen) -> tvm.runtime.Module:
    lookup = pinned({specimen.problem: specimen.incumbent})
    return plan(specimen.func(), Target(specimen.target), lookup).build().jit()


class _Bench:
    def __init__(self, specimen: Specimen) -> None:
        func, call = specimen.func(), _incumbent(specimen)["main"]
        if specimen.is_workload:
            self.checker = Checker(subject_for(parse_workload(specimen.source)))
        else:
            self.checker = Agreement(Function(func.params, len(outputs_of(func)), call))
        self._rotation = Rotation(self.checker.subject, self.checker)
        self._counter = torch.zeros(1, device="cuda")
        self._before = self._times(call)

    def seconds(self, call: Call) -> float:
        """The incumbent's time, scaled by the setting in which `call` does worse beside it."""
        pairs = zip(self._times(call), self._before, strict=True)
        return self._before[0] * max(own / before for own, before in pairs)

    def _times(self, call: Call) -> list[float]:
        """Behind a copy of itself, and behind a kernel with which no launch overlaps."""

        def behind_another(*tensors: torch.Tensor) -> None:
            self._counter.add_(1)
            call(*tensors)

        return [_seconds(self._rotation.capture(one)) for one in (call, behind_another)]


def _seconds(replay: Replay) -> float:
    seconds = replay.seconds(_REPLAYS)
    return compare([replay], rounds=3, pause=0.05)[0] if seconds > _HEAVY_SECONDS else seconds


@functools.lru_cache(maxsize=1)
def bench_for(specimen: str) -> _Bench:
    return _Bench(Specimen.of(specimen))


def run(specimen: str, path: str) -> tuple[float | None, str | None]:
    bench, library = bench_for(specimen), tvm.runtime.load_module(path)
    try:
        bench.checker.check(library["main"])
    except WrongResult as error:
        bench_for.cache_clear()  # a wrong kernel may have written over the inputs
        return None, str(error)
    return bench.seconds(library["main"]), None
