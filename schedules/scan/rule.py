"""The rule for Mamba-2's scan and the gated delta rule."""

from dataclasses import dataclass

from tvm import tirx

from tirsched.schedules.analysis.recurrence import match_recurrence
from tirsched.schedules.analysis.scan import SCANS, match_scan
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Branch, Case, StandIn
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.labels import Label
from tirsched.schedules.core.rule import TemplateRule
from tirsched.schedules.scan import (
    chunks,
    delta,
    delta_step,
    fused_cp_async,
    fused_tma,
    model,
    rows,
    scheduler,
    segments,
    step,
)
from tirsched.schedules.scan.model import Config
from tirsched.schedules.scan.problem import (
    Carrying,
    Chunks,
    Delta,
    DeltaStep,
    Fused,
    Problem,
    Rows,
    Step,
)
from tirsched.schedules.tiles.fill import emit_fill
from tirsched.tir_kernels._integers import ceil_div, power_of_two
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._options import MAX_SIZE
from tirsched.tir_kernels._scan.delta import GATED_DELTA_STEP
from tirsched.tir_kernels._scan.meaning import Scan


@dataclass(frozen=True)
class ScanCase(Case[Config]):
    label: Label
    scan: Scan
    problem: Problem
    gpu: Gpu
    family = "Scan"
    config_types = (Fused, Rows, Chunks, Step, Delta, DeltaStep)

    def candidates(self) -> list[Config]:
        return model.candidates(self.problem, self.gpu)

    def fits(self, config: Config) -> bool:
        return model.fits(self.problem, config, self.gpu)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        message = f"batch is too large: it makes over {MAX_SIZE} CTAs"
        return [host_check(ex.simplify(self._ctas(config) <= MAX_SIZE), message)]

    def _ctas(self, config: Config) -> tirx.Expr:
        scan = self.scan
        if isinstance(config, Carrying):
            return ex.simplify(
                scan.batch * (scan.heads * segments.pieces(scan.dim, scan.state, config))
            )
        if isinstance(config, DeltaStep):
            return delta_step.ctas(scan, config)
        if isinstance(config, Step):
            return step.ctas(self.scan, config)
        return scheduler.ctas(self.scan, self.problem, config.partition(self.problem))

    def launches(self, config: Config) -> int:
        return 3 if getattr(config, "splits", 1) > 1 else 1

    def emit(self, config: Config) -> None:
        scan = self.scan
        if scan.zeroed:
            emit_fill(self.gpu, {scan["out"]: 0}, scan["offsets"])
        with code.on_host_if(ex.simplify(tirx.all(scan.batch > 0, self._ctas(config) > 0))):
            self._emit(config)

    def stand_in(self) -> StandIn:
        kernel, arguments = self.label
        return kernel, {name: value for name, value in arguments.items() if name != "dt_limit"}

    def _emit(self, config: Config) -> None:
        scan, problem, gpu = self.scan, self.problem, self.gpu
        if isinstance(config, Carrying):
            form = delta if scan.is_delta else fused_tma if config.tma else fused_cp_async
            with segments.passes(scan, config, gpu) as each:
                form.emit(each, problem, gpu)
        elif isinstance(config, DeltaStep):
            delta_step.emit(scan, config, gpu)
        elif isinstance(config, Rows):
            rows.emit(scan, problem, config, gpu, model.occupancy(problem, config, gpu).ctas_per_sm)
        elif isinstance(config, Chunks):
            chunks.emit(scan, problem, config, gpu)
        else:
            step.emit(scan, config, gpu)

    def explain(self, config: Config) -> dict[str, str]:
        form = "Hopper: cp.async and wgmma" if self.gpu.hopper else "Ampere: cp.async and mma.sync"
        if isinstance(config, Carrying):
            tile = f"inner chunks of {config.tokens} tokens, with the state in registers"
            form = "Hopper: TMA and wgmma" if config.tma else form
        elif isinstance(config, Rows | Chunks):
            tokens, columns, heads = config.partition(self.problem)
            tile = f"{tokens} tokens x {columns} columns, for {heads} heads in turn"
        else:
            count = config.repeat if isinstance(config, Step) else config.rows
            form, tile = "one pass over the state", f"{count} rows for each thread"
        stages = {} if isinstance(config, Step | DeltaStep) else {"stages": str(config.stages)}
        use = model.occupancy(self.problem, config, self.gpu)
        return {"form": form, "tile": tile, **stages, **use.explain()}


class Scans(TemplateRule):
    """The scans of `tir_kernels`, and those that are written as their recurrence."""

    only_rule_for = tuple(spec.name for spec in SCANS)

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        label, scan = match_scan(func) or _described(match_recurrence(func))
        branches = [Branch(ex.all_of([]), _case(label, scan, gpu))]
        if label.kernel == "gated_delta" and ex.static(scan.batch) is None:
            # Once the batch fills the GPU, it pays to solve a chunk once for more columns.
            few = gpu.sms // (scan.heads * ceil_div(scan.dim, Fused.columns))
            large = Label(label.kernel, label.arguments | {"batch": 4 * few + 4})
            branches.insert(0, Branch(scan.batch > few, _case(large, scan, gpu)))
        if not delta_step.takes_one_token_of(scan) or ex.static(scan.capacity) not in (None, 1):
            return branches
        step_label = Label("gated_delta_step", GATED_DELTA_STEP.known(label.arguments))
        one = Branch(ex.simplify(ex.i64(scan.capacity) == 1), _case(step_label, scan, gpu))
        return [one] if ex.static(scan.capacity) else [one, *branches]


def _described(scan: Scan) -> tuple[Label, Scan]:
    """With the kernel that the tuner measures in its place."""
    sizes = {"batch": ex.static(scan.batch), "seq": ex.static(scan.capacity), "heads": scan.heads}
    delta_sizes = {"key_heads": scan.groups, "dim": scan.state, "v_dim": scan.dim}
    own = (
        delta_sizes
        if scan.is_delta
        else {"groups": scan.groups, "state": scan.state, "dim": scan.dim}
    )
    return Label(
        "gated_delta" if scan.is_delta else "ssd", sizes | own | {"dtype": scan.dtype}
    ), scan


def _case(label: Label, scan: Scan, gpu: Gpu) -> ScanCase:
    kernel, arguments = label
    problem = Problem(
        kernel,
        power_of_two(arguments["batch"]),
        power_of_two(arguments.get("seq")),
        scan.heads,
        scan.dim,
        scan.groups,
        scan.state,
        scan.dtype,
        scan.chunk if kernel == "chunk_scan" else 0,
        "z" in scan,
    )
    return ScanCase(label, scan, problem, gpu)
