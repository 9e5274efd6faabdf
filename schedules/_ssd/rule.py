"""The rule for Mamba-2's scan."""

import dataclasses
from dataclasses import dataclass

from tvm import s_tir, tirx

from tirsched.schedules import _blocks as blocks
from tirsched.schedules import _expr as ex
from tirsched.schedules._hardware import Gpu, power_of_two
from tirsched.schedules._identify import arguments_of
from tirsched.schedules._product.stages import Declined
from tirsched.schedules._rule import Branch, Case, Rule
from tirsched.schedules._ssd import chunks, fused, layout, model, piped, rows, share, step
from tirsched.schedules._ssd.model import Config
from tirsched.schedules._ssd.problem import Chunks, Fused, Problem, Rows, Step
from tirsched.schedules._tiles import code
from tirsched.schedules._tiles.fill import emit_fill
from tirsched.tir_kernels import chunk_scan, ssd, ssd_step
from tirsched.tir_kernels._arguments import MAX_SIZE
from tirsched.tir_kernels._loops import require as host_check
from tirsched.tir_kernels._ssd_meaning import Scan
from tirsched.tir_kernels._ssd_tensors import describe


@dataclass(frozen=True)
class ScanCase(Case[Config]):
    func: tirx.PrimFunc
    scan: Scan
    problem: Problem
    gpu: Gpu
    config_types = (Fused, Rows, Chunks, Step)

    def candidates(self) -> list[Config]:
        return model.candidates(self.problem, self.gpu)

    def fits(self, config: Config) -> bool:
        return model.fits(self.problem, config, self.gpu)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        message = f"batch is too large: it makes over {MAX_SIZE} CTAs"
        return [host_check(ex.simplify(self._ctas(config) <= MAX_SIZE), message)]

    def _ctas(self, config: Config) -> tirx.Expr:
        if isinstance(config, Fused):
            return layout.ctas(self.scan)
        if isinstance(config, Step):
            return step.ctas(self.scan, config)
        return share.ctas(self.scan, self.problem, config.cut(self.problem))

    def schedule(self, config: Config) -> s_tir.Schedule:
        scan = self.scan
        with code.recording() as body:
            if scan.zeroed:
                emit_fill(self.gpu, {scan["out"]: 0}, scan["offsets"])
            with code.on_host_if(ex.simplify(tirx.all(scan.batch > 0, self._ctas(config) > 0))):
                self._emit(config)
        return s_tir.Schedule(blocks.with_body(self.func, blocks.sequence(body)))

    def _emit(self, config: Config) -> None:
        scan, problem, gpu = self.scan, self.problem, self.gpu
        if isinstance(config, Fused):
            (piped if config.own_loaders else fused).emit(scan, problem, config, gpu)
        elif isinstance(config, Rows):
            rows.emit(scan, problem, config, gpu, model.occupancy(problem, config, gpu).ctas_per_sm)
        elif isinstance(config, Chunks):
            chunks.emit(scan, problem, config, gpu)
        else:
            step.emit(scan, config, gpu)

    def explain(self, config: Config) -> dict[str, str]:
        form = "Hopper: cp.async and wgmma" if self.gpu.hopper else "Ampere: cp.async and mma.sync"
        if isinstance(config, Fused):
            tile = f"inner chunks of {config.tokens} tokens, with the state in registers"
            form = "Hopper: TMA and wgmma" if config.own_loaders else form
        elif isinstance(config, Rows | Chunks):
            tokens, columns, heads = config.cut(self.problem)
            tile = f"{tokens} tokens x {columns} columns, for {heads} heads in turn"
        else:
            form, tile = "one pass over the state", f"{config.repeat} rows for each thread"
        stages = {} if isinstance(config, Step) else {"stages": str(config.stages)}
        use = model.occupancy(self.problem, config, self.gpu)
        return {"form": form, "tile": tile, **stages, **use.explain()}


class Mamba2(Rule):
    """`tir_kernels.ssd`, `chunk_scan` and `ssd_step`."""

    only_rule_for = ("ssd", "chunk_scan", "ssd_step")

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        for kernel in (ssd, chunk_scan, ssd_step):
            if arguments := arguments_of(func, kernel):
                break
        else:
            raise Declined
        scan = _over(describe(kernel.__name__, arguments), func)
        problem = Problem(
            kernel.__name__,
            power_of_two(arguments["batch"]),
            power_of_two(arguments.get("seq")),
            scan.heads,
            scan.dim,
            scan.groups,
            scan.state,
            scan.dtype,
            scan.chunk if kernel is chunk_scan else 0,
            "z" in scan,
        )
        return [Branch(ex.all_of([]), ScanCase(func, scan, problem, gpu))]


def _over(scan: Scan, func: tirx.PrimFunc) -> Scan:
    """`scan` with `func`'s own tensors and symbolic sizes."""
    pairs = list(zip(scan.tensors.values(), func.params, strict=True))
    sizes = {
        ours: theirs
        for declared, own in pairs
        for ours, theirs in zip(declared.shape, own.shape, strict=True)
        if isinstance(ours, tirx.Var)
    }
    return dataclasses.replace(
        scan,
        tensors=dict(zip(scan.tensors, func.params, strict=True)),
        batch=ex.substitute(scan.batch, sizes),
        capacity=None if scan.capacity is None else ex.substitute(scan.capacity, sizes),
    )
