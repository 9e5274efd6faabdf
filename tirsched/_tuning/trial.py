"""One trial, in the process that holds the GPU: a check, and times beside the incumbent's."""

import functools

import tvm
from tvm.target import Target

from tirsched._measure.checker import Call, Checker, WrongResult
from tirsched._measure.function import Agreement, Function
from tirsched._measure.subjects import subject_for
from tirsched._measure.timing import Rotation
from tirsched._plan import plan
from tirsched._tuning.specimen import Specimen, outputs_of
from tirsched._workload import parse_workload
from tirsched.schedules.core.choice import pinned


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
        self._rotation = Rotation(self.checker.subject, self.checker.inputs, self.checker.outputs())
        self._before = self._rotation.seconds(call)

    def seconds(self, call: Call) -> float:
        """The incumbent's time, scaled by the setting in which `call` does worse beside it."""
        pairs = zip(self._rotation.seconds(call), self._before, strict=True)
        return self._before[0] * max(own / before for own, before in pairs)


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
