"""The kernels that `calibrate` times. Their lengths are symbolic, so each serves many sizes."""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tvm
from tvm.ir.transform import PassContext
from tvm.target import Target

from tirsched._build.functions import NEEDLESS_PASSES
from tirsched._logs.reader import untuned
from tirsched._plan import Plan, plan
from tirsched._workload import Workload, workload_of
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Case, unlike
from tirsched.tir_kernels._spec import KERNELS

_WEIGHTS = ((1536, 896), (3584, 3584), (2560, 10240), (18944, 3584))
_MORE_WEIGHTS = ((768, 3072), (1280, 1280), (8192, 2048), (128, 4096))
_SHORT_SUMS = ((1024, 64), (640, 192), (2304, 256))
_SMALL_MATRICES = ((96, 128), (320, 64))
_HEADS = ((16, 16, 64), (32, 32, 96), (32, 8, 128), (8, 4, 256))  # of queries and keys, and size
_MORE_HEADS = ((16, 2, 64), (32, 32, 128))
_CACHES: tuple[dict[str, Any], ...] = (
    {},
    {"cache_dtype": "float8_e4m3fn"},
    {"window": 1024},
    {"dim": 64},
    {"q_len": 6, "heads": 28, "kv_heads": 4},
)
_MOST_CACHED = 1 << 26  # elements of a decoding step's keys; more only take longer


class Probe(NamedTuple):
    kernel: str
    arguments: dict[str, Any]  # with `None` for the lengths that each of `sizes` gives
    sizes: Sequence[dict[str, int]] = ({},)


class Point(NamedTuple):
    """A probe at one of its sizes."""

    workload: Workload
    case: Case[Any]
    shapes: list[list[int]]  # of the parameters; a workspace has 0 elements


class Kernel(NamedTuple):
    name: str
    arguments: tuple[tuple[str, Any], ...]
    branch: int
    config: Any


class Group(NamedTuple):
    """Each of the kernels is timed at each of the points."""

    points: list[Point]
    kernels: list[Kernel]


def probes() -> Iterator[Probe]:
    draws = random.Random(0)

    def counts(least: int, most: int, count: int) -> list[int]:
        """Ragged, evenly spread over the doublings, and in no order."""
        step = math.log(most / least) / count
        spread = [round(least * math.exp(step * (at + draws.random()))) for at in range(count)]
        return draws.sample(spread, count)

    for (n, k), rows, packed_rows in zip(_WEIGHTS, (1, 4, 2, 1), (1, 1, 4, 8), strict=True):
        yield Probe("gemv", {"m": rows, "n": n, "k": k})
        yield Probe("gemv_q4", {"m": packed_rows, "n": n, "k": k})
        yield Probe("gemm_int4", {"m": 48 * packed_rows, "n": n, "k": k})
    for (n, k), rows, packed_rows in zip(_MORE_WEIGHTS, (8, 1, 4, 2), (2, 8, 1, 4), strict=True):
        yield Probe("gemv", {"m": rows, "n": n, "k": k})
        yield Probe("gemv_q4", {"m": packed_rows, "n": n, "k": k})
    for n, k in (*_WEIGHTS, *_MORE_WEIGHTS, *_SHORT_SUMS):
        yield Probe("gemm", {"m": None, "n": n, "k": k}, [{"m": m} for m in counts(24, 4096, 12)])
    for n, k in _SMALL_MATRICES:
        batches = zip(counts(8, 256, 8), counts(24, 512, 8), strict=True)
        sizes = [{"batch": batch, "m": m} for batch, m in batches]
        yield Probe("gemm", {"batch": None, "m": None, "n": n, "k": k}, sizes)
    for heads, kv_heads, dim in (*_HEADS, *_MORE_HEADS):
        given = dict.fromkeys(("batch", "q_len", "kv_len"))
        given |= {"heads": heads, "kv_heads": kv_heads, "dim": dim}
        steps = [
            {"batch": batch, "kv_len": min(keys, _MOST_CACHED // (batch * kv_heads * dim))}
            for batch, keys in zip(counts(2, 64, 20), counts(128, 8192, 20), strict=True)
        ]
        yield Probe("attention", given | {"q_len": 1}, steps)
        if (heads, kv_heads, dim) in _MORE_HEADS:
            continue
        for causal in (True, False):
            sizes = [
                {"batch": max(tokens // length, 1), "q_len": length, "kv_len": length}
                for length, tokens in zip(counts(33, 2048, 12), counts(1024, 8192, 12), strict=True)
            ]
            chunks = zip(counts(1, 8, 8), counts(9, 512, 8), counts(512, 8192, 8), strict=True)
            sizes += [{"batch": b, "q_len": q, "kv_len": k} for b, q, k in chunks if not causal]
            yield Probe("attention", given | {"causal": causal}, sizes)
    for cache in _CACHES:
        given = {"batch": None, "q_len": 1, "kv_len": None, "heads": 32, "kv_heads": 8, "dim": 128}
        sizes = [
            {"batch": batch, "kv_len": max(tokens // batch, 256)}
            for batch, tokens in zip(counts(1, 96, 16), counts(4096, 65536, 16), strict=True)
        ]
        yield Probe("paged_attention", given | cache, sizes)


def groups_of(probe: Probe, target: Target, trials: int) -> Iterator[Group]:
    """One for each branch of the probe's function that some size takes."""
    arguments = tuple(probe.arguments.items())
    whole = _plan(probe.kernel, arguments, str(target))
    points: dict[int, list[Point]] = {}
    for sizes in probe.sizes:
        workload = workload_of(probe.kernel, probe.arguments | sizes)
        shapes = [[ex.static(n) or 0 for n in one.shape] for one in workload.func().params]
        branch, _ = whole.kernel_for(shapes)
        case = whole.choices[branch].branch.case.at(whole.sizes_of(shapes))
        points.setdefault(branch, []).append(Point(workload, case, shapes))
    for branch, own in points.items():
        case = whole.choices[branch].branch.case
        ranked = [[*filter(case.fits, point.case.candidates())] for point in own]
        configs = _shortlist(ranked, trials + len(own) // 2)
        yield Group(own, [Kernel(probe.kernel, arguments, branch, one) for one in configs])


def _shortlist(ranked: list[list[Any]], count: int) -> list[Any]:
    """Each point's favourite, and then, in turns, its next one that differs enough from all."""
    chosen = [*dict.fromkeys(own[0] for own in ranked)]
    for others in itertools.islice(itertools.cycle([unlike(r, chosen) for r in ranked]), count):
        chosen += itertools.islice(others, len(chosen) < count)
    return chosen


@functools.cache
def _plan(name: str, arguments: tuple[tuple[str, Any], ...], target: str) -> Plan:
    return plan(KERNELS[name].make(**dict(arguments)), Target(target), untuned())


def library_of(kernel: Kernel, target: Target) -> tvm.runtime.Executable:
    part = _plan(kernel.name, kernel.arguments, str(target)).only(kernel.branch, kernel.config)
    with PassContext(disabled_pass=NEEDLESS_PASSES):
        return part.build()
