"""The contraction rule."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import ClassVar

from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from tirsched.schedules.analysis.contraction.match import match_contraction
from tirsched.schedules.contraction.schedule import Scheduler
from tirsched.schedules.contraction.tiling import estimate_us, sizes_of, tilings
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core.calibration import CONTRACTION
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.driver import stream_scratch, with_host_code
from tirsched.schedules.core.fp8 import NATIVE_ARCH, has_fp8
from tirsched.schedules.core.rule import holding, sparing_the_model
from tirsched.schedules.core.sampling import Sampler
from tirsched.schedules.core.targets import gpu_for
from tirsched.tir_kernels._options import HALF_DTYPES


class Contraction(dlight.ScheduleRule):
    """Convolutions, einsums and the other sums of products. Its schedule has its real trace."""

    dtypes: ClassVar[Sequence[str]] = (*HALF_DTYPES, "int8")

    def is_target_available(self, target: Target) -> bool:
        return gpu_for(target) is not None

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        with sparing_the_model(self, func), suppress(Declined):
            return _with_stream_scratch(next(self.schedules(func, target)))
        return None

    def schedules(self, func: tirx.PrimFunc, target: Target) -> Iterator[s_tir.Schedule]:
        """One for each tiling, the default first. Raises `Declined` if the rule does not apply."""
        if (gpu := gpu_for(target)) is None or not isinstance(func, tirx.PrimFunc):
            raise Declined("the rules need a PrimFunc, and sm_80 or newer")
        contraction = match_contraction(func)
        require(gpu.arch >= NATIVE_ARCH or not has_fp8(func), "its fp8 needs sm_89 or newer")
        require(
            contraction.dtype in self.dtypes,
            "float32 products get tensor cores only with tf32=True",
        )
        sizes, ranked = sizes_of(contraction), tilings(contraction, gpu)
        require(
            min(sizes[1:]) >= CONTRACTION.least_reuse,
            "it has too few rows, columns or terms for tensor cores",
        )
        stock_us = max(2 * math.prod(sizes) / CONTRACTION.stock_flops_per_us, CONTRACTION.least_us)
        require(
            estimate_us(contraction, ranked[0], gpu) <= stock_us,
            "it has too few outputs to fill the GPU",
        )
        for tiling in ranked:
            sch = s_tir.Schedule(contraction.func, error_render_level="fast")
            try:
                Scheduler(sch, contraction, tiling, Sampler(sch)).run()
            except s_tir.ScheduleError as error:
                raise Declined(
                    f"a primitive does not apply: {str(error).strip().splitlines()[-1]}"
                ) from error
            yield sch


class Tf32Contraction(Contraction):
    """It goes before the template rules, which would keep float32 exact."""

    dtypes = ("float32",)


def _with_stream_scratch(sch: s_tir.Schedule) -> s_tir.Schedule:
    """A packed operand would lie in TVM's pool, which is not safe for streams and graphs."""
    func = sch.mod["main"]
    root = func.body.block
    if not (packed := [one for one in root.alloc_buffers if one.scope() == "global"]):
        return sch
    with code.recording() as body, ExitStack() as scratch:
        for buffer in packed:
            scratch.enter_context(stream_scratch(buffer))
        body.append(root.body)
    others = [one for one in root.alloc_buffers if one.scope() != "global"]
    return holding(sch, blocks.with_body(func, with_host_code(blocks.sequence(body)), others))
